"""Settings that silently lose to others."""

from collections.abc import Iterator

from zdoctor.model.setup import IgnoredArgument, Setup
from zdoctor.model.values import Known, Unknown
from zdoctor.rules.autofix.base import in_config
from zdoctor.rules.base import Violation, label, rule

_DECIDES_SHARDING = ("stage", "offload_optimizer", "offload_parameters")


@rule("error", "lightning", fixes="unsafe")
def strategy_arguments_ignored(setup: Setup) -> Iterator[Violation | Unknown]:
    """`DeepSpeedStrategy` drops its arguments when it is given a config.

    The config, from `config=` or `PL_DEEPSPEED_CONFIG_PATH`, replaces the one that the arguments or
    a name such as `deepspeed_stage_3` would have made. The two are not merged. It is an error when
    the stage or the offload is not what was asked for. An argument that agrees with the config is
    not reported.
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
    # A stage left at its default is a wish only where the config names none.
    is_intended = not (argument.is_default and is_stated)
    # A switch such as offload_optimizer stands for a whole section.
    can_copy = is_intended and argument.name not in _DECIDES_SHARDING[1:]
    can_copy &= isinstance(asked, str | int | float)
    return Violation(
        f"{argument.name}={asked!r} has no effect, because the strategy is also given a DeepSpeed "
        f"config, and the two are not merged. The job runs {outcome}, and nothing fails.",
        f"set {argument.key} in the config and drop the argument.",
        [
            (argument.at, "ignored"),
            *label(argument.value, "ignored"),
            (setup.config_given_at, "the config is given here"),
            *label(used, "used instead"),
        ],
        "error" if is_intended and argument.name in _DECIDES_SHARDING else "warning",
        autofix=in_config(setup, argument.key, asked) if can_copy else None,
    )
