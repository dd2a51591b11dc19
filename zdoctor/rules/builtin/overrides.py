"""Rules for settings that are silently overridden by others."""

from collections.abc import Iterator

from zdoctor.model.setup import IgnoredArgument, Setup
from zdoctor.model.values import Known, Unknown
from zdoctor.rules.autofix.base import set_in_config
from zdoctor.rules.base import Violation, label, rule

_DECIDES_SHARDING = ("stage", "offload_optimizer", "offload_parameters")


@rule("error", "lightning", fixes="unsafe")
def strategy_arguments_ignored(setup: Setup) -> Iterator[Violation | Unknown]:
    """`DeepSpeedStrategy` ignores its arguments when it is given a config.

    A config from `config=` or `PL_DEEPSPEED_CONFIG_PATH` replaces the one that Lightning would
    build from the arguments or from a name such as `deepspeed_stage_3`. The two are not merged. The
    finding is an error if the ZeRO stage or the offloading differs from what was requested. An
    argument that agrees with the config is not reported.
    """
    for argument in setup.ignored_arguments:
        asked, used = argument.value, argument.used
        if unknowns := [each for each in (used, asked) if isinstance(each, Unknown)]:
            yield unknowns[0]
        elif isinstance(asked, Known) and not (isinstance(used, Known) and _agree(asked, used)):
            yield _violation(argument, asked.value, setup)


def _agree(asked: Known[object], used: Known[object]) -> bool:
    return asked.value == used.value or str(asked.value).lower() == str(used.value).lower()


def _violation(argument: IgnoredArgument, asked: object, setup: Setup) -> Violation:
    used = argument.used
    is_stated = isinstance(used, Known) and used.at is not None
    outcome = "with DeepSpeed's default"
    if isinstance(used, Known):
        outcome = f"with {argument.name}={used.value!r}"
    # A stage at its default value counts as intended only if the config does not set one.
    is_intended = not (argument.is_default and is_stated)
    # A flag such as offload_optimizer corresponds to a whole section, so it cannot be copied.
    can_copy = is_intended and argument.name not in _DECIDES_SHARDING[1:]
    can_copy &= isinstance(asked, str | int | float)
    return Violation(
        f"The strategy's {argument.name}={asked!r} has no effect, because the strategy is also "
        "given a DeepSpeed config, and the two are not merged. The config wins, so the job "
        f"silently runs {outcome}.",
        f"set {argument.key} in the DeepSpeed config, and remove the argument.",
        [
            (argument.at, "ignored"),
            *label(argument.value, "ignored"),
            (setup.config_given_at, "the config is given here"),
            *label(used, "used instead"),
        ],
        "error" if is_intended and argument.name in _DECIDES_SHARDING else "warning",
        autofix=set_in_config(setup, argument.key, asked) if can_copy else None,
    )
