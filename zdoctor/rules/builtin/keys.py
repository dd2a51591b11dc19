"""Rules for keys that are misspelled, misplaced, removed or repeated, and for invalid values."""

from collections.abc import Iterator

from zdoctor.facts import history
from zdoctor.model.autofix import autofix, unite
from zdoctor.model.findings import Severity
from zdoctor.model.setup import RemovedKey, Setup, UnknownKey
from zdoctor.model.spelling import nearest
from zdoctor.model.versions import Affected, KeyHistory
from zdoctor.rules.autofix import keys, values
from zdoctor.rules.base import Violation, rule

# These keys affect only what is logged, not what is trained.
_LOGGING_KEYS = {
    "comet",
    "comms_logger",
    "csv_monitor",
    "dump_state",
    "flops_profiler",
    "log_level",
    "memory_breakdown",
    "profile",
    "steps_per_print",
    "tensorboard",
    "timers",
    "wall_clock_breakdown",
    "wandb",
}
# Enabling one of these imports a package that may not be installed.
_NEED_A_PACKAGE = {"comet", "tensorboard", "wandb"}


@rule("error", "deepspeed", fixes="safe or unsafe")
def unknown_key(setup: Setup) -> Iterator[Violation]:
    """A key is misspelled, in the wrong section, or newer than the framework that reads it.

    This covers configs, keyword arguments and command-line flags. Accelerate rejects unknown keys
    at the top level and ignores them in its sections. DeepSpeed rejects unknown keys in `fp16`,
    `bf16`, `zero_optimization` and a few more sections, and silently ignores them elsewhere.

    An ignored key is an error if it is clearly meant for a setting that affects training, and a
    warning otherwise. If the job may use a subclass that accepts more keys, only a near miss of a
    known key is an error. Nothing is an error for a version that is newer than zdoctor's data.
    """
    # The keys of a section for which nothing better than removal can be advised are one finding.
    foreign: dict[object, list[UnknownKey]] = {}
    for unknown in dict.fromkeys(setup.stray_keys):
        if unknown.history and unknown.history.added_in:
            yield _too_new(unknown, unknown.history)
        elif unknown.belongs_in is not None:
            yield _unknown([unknown], None)
        elif (
            guess := unknown.meant or nearest(unknown.name, unknown.valid)
        ) or not unknown.section:
            yield _unknown([unknown], guess)
        else:
            place = unknown.at and unknown.at.path, unknown.section, unknown.siblings, unknown.fate
            foreign.setdefault(place, []).append(unknown)
    for group in foreign.values():
        yield _unknown(group, None)


def _unknown(group: list[UnknownKey], guess: str | None) -> Violation:
    unknown, past = group[0], group[0].history
    if unknown.belongs_in is not None:
        destination = f"into {unknown.belongs_in}" if unknown.belongs_in else "to the top level"
        fix = f"move it {destination}."
    else:
        fix = f"did you mean {guess}?" if guess else "remove them." if group[1:] else "remove it."
    where = f" in {unknown.section}" if unknown.section else ""
    severity, effect = _effect(unknown, guess)
    effect = effect.replace("It is", "Each is") if group[1:] else effect
    names = {guess or unknown.name, unknown.belongs_in or unknown.section}
    only_affects_logs = bool(names & _LOGGING_KEYS) and not names & _NEED_A_PACKAGE
    *others, last = dict.fromkeys(each.name for each in group)
    shown = f"{', '.join(others)} or {last}" if others else last
    since = affects = None
    # A misspelled or misplaced key is a fault in any version.
    if past and not guess and unknown.belongs_in is None:
        rejected_since = past.rejected_since if unknown.fate == "refused" else None
        since = rejected_since and f"{past.package} {rejected_since}"
        affects = Affected(past.package, rejected_since or history.first_read(past.package))
    return Violation(
        f"{unknown.consumer} does not know {shown}{where}. {effect}",
        fix,
        [(each.at, "the key") for each in group],
        severity,
        since,
        keys.unknown_key(unknown, guess, only_affects_logs),
        affects,
    )


def _too_new(unknown: UnknownKey, past: KeyHistory) -> Violation:
    where = f" in {unknown.section}" if unknown.section else ""
    effect = {
        "refused": "rejects it at start-up",
        "ignored": "silently ignores it, so the job runs without this setting",
        "doubtful": "rejects it at start-up, unless the script defines a field with that name",
    }[unknown.fate]
    return Violation(
        f"{unknown.consumer} does not know {unknown.name}{where} before {past.package} "
        f"{past.added_in}. Version {past.version} {effect}.",
        f"{f'use {unknown.meant}' if unknown.meant else 'remove it'}, or upgrade to "
        f"{past.package} {past.added_in} or later.",
        [(unknown.at, "the key")],
        "error" if unknown.fate == "refused" and not past.is_assumed else "warning",
        affects=Affected(past.package, fixed=past.added_in),
    )


def _effect(unknown: UnknownKey, guess: str | None) -> tuple[Severity, str]:
    """Return the severity of an unknown key, and a sentence on what happens to it."""
    has_suggestion = guess is not None or unknown.belongs_in is not None
    if (past := unknown.history) and past.is_newer:
        outcome = "silently ignored" if unknown.fate == "ignored" else "rejected at start-up"
        unseen = f"{past.package} {past.version}, which is newer than zdoctor's data"
        return "warning", f"It is {outcome}, unless it is new in {unseen}."
    if unknown.fate == "ignored":
        is_lost = has_suggestion and guess not in unknown.siblings
        affects_training = is_lost and not {guess, unknown.section} & _LOGGING_KEYS
        effect = "It is silently ignored, so the job runs without this setting."
        return "error" if affects_training else "warning", effect
    if unknown.fate == "refused" or has_suggestion:
        return "error", "It is rejected at start-up."
    return (
        "warning",
        "It is rejected at start-up, unless the job uses a version or class that accepts it.",
    )


@rule("error", "deepspeed", fixes="safe or unsafe")
def removed_key(setup: Setup) -> Iterator[Violation]:
    """A key or argument was removed from the framework, which now rejects or ignores it.

    The key is rejected whatever its value. Nothing is reported for versions before the removal. The
    finding is a warning if the key is ignored, or if the version is only assumed. For a recipe
    whose script was not checked, it is a warning or a note.
    """
    for key in setup.removed_keys:
        since = f"{key.package} {key.removed_in}"
        past = key.history or KeyHistory(key.package, setup.releases[key.package].version)
        severity, effect = _effect_of_removal(key, past, setup)
        yield Violation(
            f"{key.name} no longer exists as of {since}. Version {past.version} {effect}.",
            f"{key.advice}.",
            [(key.at, "the key")],
            severity,
            since=since,
            autofix=keys.removed_key(key, setup),
        )


def _effect_of_removal(key: RemovedKey, past: KeyHistory, setup: Setup) -> tuple[Severity, str]:
    if past.is_ignored:
        return "warning", "silently ignores it"
    if key.is_certain:
        return "warning" if past.is_assumed else "error", "rejects it at start-up"
    effect = "rejects it at start-up, unless the script defines a field with that name"
    return "warning" if setup.launcher else "note", effect


@rule("error", "deepspeed", fixes="safe or unsafe")
def duplicate_key(setup: Setup) -> Iterator[Violation]:
    """A key appears twice in one section.

    DeepSpeed rejects such a file when it opens the file itself. Lightning, Hugging Face and ESPnet
    silently keep the last value, which is an error if the two values differ. In YAML a duplicate is
    a warning, except under Hydra, which rejects the file.
    """
    for key in setup.duplicate_keys:
        last_wins = "the last one silently wins" + (" and the first is lost" * key.differs)
        effect = {
            "deepspeed": "DeepSpeed rejects the file at initialization",
            "omegaconf": "Hydra rejects the file",
            "unknown": f"DeepSpeed rejects the file; under Lightning or Hugging Face {last_wins}",
        }.get(key.reader, f"When the file is read, {last_wins}")
        description = f"keep one {key.name}{', with the last value of each setting' * key.differs}"
        is_harmless = key.reader == "yaml" or (key.reader == "json" and not key.differs)
        yield Violation(
            f"{key.name} is set twice. {effect}.",
            "keep one, merging the two if they are sections.",
            [(key.last, "the last occurrence"), (key.first, "the first occurrence")],
            "warning" if is_harmless else "error",
            autofix=autofix(description, unite(key.last, key.name), safe=not key.differs),
        )


@rule("error", "deepspeed", fixes="safe or unsafe")
def invalid_value(setup: Setup) -> Iterator[Violation]:
    """A setting has a type or value that the framework rejects.

    In a DeepSpeed config this covers the batch and bucket sizes, the ZeRO stage, the precision
    switches and the main sections. A template placeholder that was never filled in is reported too.
    The rule also covers the names of precisions and distributed types, and every key of zdoctor's
    own trainer config.
    """
    for value in setup.invalid_values:
        yield Violation(
            f"{value.name} is {value.found}. {value.consumer} rejects this value at start-up.",
            f"make it {value.expected}.",
            [(value.at, "the value")],
            autofix=values.invalid_value(value, setup),
        )


@rule("error", "hydra")
def override_of_unknown_key(setup: Setup) -> Iterator[Violation]:
    """A Hydra override names a key that the config does not have, without a `+` to add it."""
    for unknown in setup.stray_overrides:
        dotted, guess = (
            f"{unknown.section}.{unknown.name}".lstrip("."),
            nearest(unknown.name, unknown.valid),
        )
        yield Violation(
            f"The config has no key {dotted} to override. Hydra rejects the command line.",
            f"did you mean {guess}?" if guess else f"write +{dotted}= to add it.",
            [(unknown.at, "the override")],
        )


@rule("error", "hydra")
def value_cannot_be_resolved(setup: Setup) -> Iterator[Violation]:
    """A Hydra config has a `${...}` that names no key, or a `???` that is never given a value.

    It is reported only for a config that the script instantiates.
    """
    for fault in setup.unresolved:
        yield Violation(
            f"{fault.message}. Hydra raises an error when it instantiates the object.",
            f"{fault.fix}.",
            [(fault.at, "here")],
        )
