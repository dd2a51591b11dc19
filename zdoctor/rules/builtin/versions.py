"""Rules for code and packages whose versions do not match."""

from collections.abc import Iterator

from zdoctor.facts import removals
from zdoctor.model.actions import Action
from zdoctor.model.findings import SEVERITIES, Finding
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known
from zdoctor.model.versions import Affected, BrokenPin
from zdoctor.rules.base import Violation, rule, version_at_least

# Each row: a framework, its first version with the requirement, the engine that the requirement
# applies to (None for any), and the minimum version of the other package. The highest comes first.
_MINIMUM_VERSIONS = (
    ("lightning", "lightning 2.6", "deepspeed", "deepspeed 0.16"),
    ("transformers", "transformers 5.20", None, "torch 2.6"),
    ("transformers", "transformers 5.15", None, "torch 2.5"),
    ("transformers", "transformers 5.1", None, "torch 2.4"),
    ("transformers", "transformers 5.0", None, "torch 2.2"),
    ("transformers", "transformers 4.52", None, "torch 2.1"),
    ("transformers", "transformers 5.0", None, "accelerate 1.1"),
    ("transformers", "transformers 4.45", None, "accelerate 0.26"),
    ("transformers", "transformers 4.37", None, "accelerate 0.21"),
)
_REMOVED_HOOKS = {
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
}


def _certain_imports(setup: Setup) -> Iterator[Action]:
    return (each for each in setup.did("import") if not each.guards and "try" not in each.within)


def _when(action: Action) -> str:
    return "at this call" if action.details.get("is_call") else "at start-up"


@rule("error", "releases")
def removed_import(setup: Setup) -> Iterator[Violation]:
    """The script imports a module, class or function that was removed from its package.

    The methods of the trainers, Fabric and Accelerator count too. An import inside `try`, or under
    a condition, is not reported.
    """
    for action in _certain_imports(setup):
        gap, release = action.details["gap"], action.details["release"]
        if gap.removed_in:
            since = f"{gap.package} {gap.removed_in}"
            yield Violation(
                f"{action.name} no longer exists as of {since}. The script fails {_when(action)}.",
                f"{removals.import_advice(action.details['dotted'], gap, release.version)}.",
                [(action.at, "used here")],
                since=since,
                affects=Affected(gap.package, gap.removed_in, gap.added_in),
            )


@rule("error", "releases")
def import_too_new(setup: Setup) -> Iterator[Violation]:
    """The script imports a name that only later versions of its package have.

    An import inside `try`, or under a condition, is not reported.
    """
    for action in _certain_imports(setup):
        gap, release = action.details["gap"], action.details["release"]
        if not gap.removed_in:
            yield Violation(
                f"{action.name} does not exist before {gap.package} {gap.added_in}. On version "
                f"{release.version}, the script fails {_when(action)}.",
                f"upgrade to {gap.package} {gap.added_in} or later.",
                [(action.at, "used here")],
                "warning" if release.source == "assumed" else "error",
                affects=Affected(gap.package, fixed=gap.added_in),
            )


class PinnedProject(Setup):
    """A broken pin, and the findings of other rules that the pinned version would not have."""

    def __init__(self, pin: BrokenPin, findings: list[Finding]) -> None:
        super().__init__(at=pin.at)
        self.pin, self.findings = pin, findings


@rule("error", "releases")
def installed_version_breaks_pin(setup: Setup) -> Iterator[Violation]:
    """The project pins a package to other versions than the installed one, on which the job fails.

    The faults that the pinned version does not have are the related locations of this one finding,
    which is as severe as the worst of them. A broken pin without such faults is not reported.
    Ignore this rule to get each fault as a finding of its own, with its fix.
    """
    if not isinstance(setup, PinnedProject):
        return
    pin, findings = setup.pin, setup.findings
    count = len({(each.at.path, each.at.line) for each in findings})
    target = f" To check the job for the pin, pass --target {pin.package}=={pin.version}."
    yield Violation(
        f"{pin.package} is pinned to {pin.requirement.removeprefix('==')}, but {pin.installed} is "
        f"installed, which does not work with {count} line{'s' * (count > 1)} of the project.",
        f"install the pinned version, or update the lines and the pin.{target * bool(pin.version)}",
        [
            (pin.at, "the pin"),
            *((f.at, f"{f.message.partition('. ')[0]} [{f.rule}]") for f in findings),
        ],
        min((each.severity for each in findings), key=SEVERITIES.index),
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

    Lightning 2.6 on torch 2.6 or later needs DeepSpeed 0.16. Each release of Transformers needs a
    recent enough torch and Accelerate, such as torch 2.6 from 5.20 on. A version that is only
    assumed is never reported.
    """
    reported = set()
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
        is_broken = version_at_least(setup, dependent) and not version_at_least(setup, minimum)
        if is_broken and names not in reported:
            reported.add(names)
            one, other = (f"{name} {setup.releases[name].version}" for name in names)
            yield Violation(
                f"{one} does not work with {other}. The job fails at start-up.",
                f"upgrade to {minimum} or later.",
                [(setup.at, "used here")],
            )
