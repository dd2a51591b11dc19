"""Rules for keys that are misspelled, misplaced, removed or repeated, and for invalid values."""

from collections.abc import Iterator

from zdoctor.model.autofix import autofix, unite
from zdoctor.model.findings import Severity
from zdoctor.model.setup import Setup, UnknownKey
from zdoctor.model.spelling import nearest
from zdoctor.rules.autofix import keys, values
from zdoctor.rules.base import Violation, rule, version_at_least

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
    """A key is misspelled, in the wrong section, or unknown to the framework that reads it.

    This covers configs, keyword arguments and command-line flags. Accelerate rejects unknown keys
    at the top level and ignores them in its sections. DeepSpeed rejects unknown keys in `fp16`,
    `bf16`, `zero_optimization` and a few more sections, and silently ignores them elsewhere.

    An ignored key is an error if it is clearly meant for a setting that affects training, and a
    warning otherwise. If the job may use another version or a subclass that accepts more keys, only
    a near miss of a known key is an error.
    """
    for unknown in setup.stray_keys:
        guess = (
            None
            if unknown.belongs_in is not None
            else unknown.meant or nearest(unknown.name, unknown.valid)
        )
        if unknown.belongs_in is not None:
            destination = f"into {unknown.belongs_in}" if unknown.belongs_in else "to the top level"
            fix = f"move it {destination}."
        else:
            fix = f"did you mean {guess}?" if guess else "remove it."
        where = f" in {unknown.section}" if unknown.section else ""
        severity, effect = _effect(unknown, guess)
        names = {guess or unknown.name, unknown.belongs_in or unknown.section}
        only_affects_logs = bool(names & _LOGGING_KEYS) and not names & _NEED_A_PACKAGE
        yield Violation(
            f"{unknown.consumer} does not know {unknown.name}{where}. {effect}",
            fix,
            [(unknown.at, "the key")],
            severity,
            autofix=keys.unknown_key(unknown, guess, only_affects_logs),
        )


def _effect(unknown: UnknownKey, guess: str | None) -> tuple[Severity, str]:
    """Return the severity of an unknown key, and a sentence on what happens to it."""
    has_suggestion = guess is not None or unknown.belongs_in is not None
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
    """A key was removed from the framework, which now rejects it.

    The key is rejected whatever its value. Nothing is reported for versions before the removal, and
    the finding is a warning if the version is only assumed. For a recipe whose script was not
    checked, it is a warning or a note. If the exact version of a removal is not known, the rule
    uses the first version that is known not to have the key.
    """
    for key in setup.removed_keys:
        if version_at_least(setup, since := f"{key.package} {key.removed_in}"):
            caveat = "" if key.is_certain else ", unless the script defines a field with that name"
            yield Violation(
                f"{key.name} no longer exists as of {since}. Version "
                f"{setup.releases[key.package].version} rejects it at start-up{caveat}.",
                f"{key.advice}.",
                [(key.at, "the key")],
                "error" if key.is_certain else "warning" if setup.launcher else "note",
                since=since,
                autofix=keys.removed_key(key, setup),
            )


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
