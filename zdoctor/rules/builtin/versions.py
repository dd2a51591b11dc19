"""Rules for code and packages whose versions do not match."""

from collections.abc import Iterator

from zdoctor.facts import removals
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known
from zdoctor.rules.base import Violation, rule, version_at_least

# Each row: a framework, its first version with the requirement, the engine that the requirement
# applies to (None for any), and the minimum version of the other package.
_MINIMUM_VERSIONS = (
    ("lightning", "lightning 2.6.6", "deepspeed", "deepspeed 0.16"),
    ("transformers", "transformers 5.27.1", None, "torch 2.6"),
    ("transformers", "transformers 5.27.1", None, "accelerate 1.1"),
)
_REMOVED_HOOKS = {
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
}


@rule("error", "releases")
def removed_import(setup: Setup) -> Iterator[Violation]:
    """The script imports a module or class that was removed from its package.

    An import inside `try`, or under a condition, is not reported.
    """
    for action in setup.did("import"):
        dotted = action.details["dotted"]
        version, advice = removals.IMPORTS[dotted]
        since = f"{dotted.partition('.')[0]} {version}"
        if not action.guards and "try" not in action.within and version_at_least(setup, since):
            yield Violation(
                f"{action.name} no longer exists as of {since}. The script fails at start-up.",
                f"{advice}.",
                [(action.at, "used here")],
                since=since,
            )


@rule("error", "releases", since="lightning 2.0")
def removed_hook(setup: Setup) -> Iterator[Violation]:
    """The module overrides a `*_epoch_end` hook that was removed in Lightning 2."""
    for old, new in _REMOVED_HOOKS.items():
        is_run = old.startswith("training") or "validation_step" in setup.hooks
        if setup.framework == "lightning" and old in setup.hooks and is_run:
            yield Violation(
                f"{old} was removed in Lightning 2.0, which raises a NotImplementedError when fit "
                "starts.",
                f"use {new}, and keep the steps' outputs in an attribute.",
                [(setup.hooks[old], "the hook")],
            )


@rule("error", "releases")
def incompatible_releases(setup: Setup) -> Iterator[Violation]:
    """Two packages have versions that do not work together.

    Lightning 2.6.6 on torch 2.6 or later needs DeepSpeed 0.16. Transformers 5.27.1 needs torch 2.6
    and Accelerate 1.1. A version that is only assumed is never reported.
    """
    for framework, dependent, engine, minimum in _MINIMUM_VERSIONS:
        names = dependent.split()[0], minimum.split()[0]
        found = [setup.releases.get(name) for name in names]
        if setup.framework != framework or any(
            each is None or each.source == "assumed" for each in found
        ):
            continue
        if engine and not (
            isinstance(setup.engine, Known)
            and setup.engine.value == engine
            and version_at_least(setup, "torch 2.6")
        ):
            continue
        if version_at_least(setup, dependent) and not version_at_least(setup, minimum):
            one, other = (f"{name} {setup.releases[name].version}" for name in names)
            yield Violation(
                f"{one} does not work with {other}. The job fails at start-up.",
                f"upgrade to {minimum} or later.",
                [(setup.at, "used here")],
            )
