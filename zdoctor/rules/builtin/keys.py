"""Keys that are misspelled, misplaced, removed or repeated, and values of the wrong kind."""

from collections.abc import Iterator

from zdoctor.model.autofix import autofix, unite
from zdoctor.model.findings import Severity
from zdoctor.model.setup import Setup, UnknownKey
from zdoctor.model.spelling import nearest
from zdoctor.rules.autofix import keys, values
from zdoctor.rules.base import Violation, released, rule

# Losing one of these changes what is logged, not what is trained.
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
# Switched on, these import a package that the job may lack.
_NEED_A_PACKAGE = {"comet", "tensorboard", "wandb"}


@rule("error", "deepspeed", fixes="safe or unsafe")
def unknown_key(setup: Setup) -> Iterator[Violation]:
    """A key is misspelled, in the wrong section, or unknown to its consumer.

    It covers configs, keyword arguments and flags. Accelerate refuses unknown keys at the top level
    and ignores them in its sections. DeepSpeed refuses unknown keys in `fp16`, `bf16`,
    `zero_optimization` and a few more sections, and silently ignores them elsewhere.

    An ignored key is an error when it is plainly meant for a
    setting that changes training, and otherwise a warning. Where the real consumer may be another
    release or a subclass, only a near miss of a known key is an error.
    """
    for unknown in setup.stray_keys:
        guess = (
            None
            if unknown.belongs_in is not None
            else unknown.meant or nearest(unknown.name, unknown.valid)
        )
        if unknown.belongs_in is not None:
            fix = f"move it {f'into {unknown.belongs_in}' if unknown.belongs_in else 'to the top level'}."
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
    has_suggestion = guess is not None or unknown.belongs_in is not None
    if unknown.fate == "ignored":
        is_lost = has_suggestion and guess not in unknown.siblings
        affects_training = is_lost and not {guess, unknown.section} & _LOGGING_KEYS
        effect = "It is ignored without a word, so the job runs without this setting."
        return "error" if affects_training else "warning", effect
    if unknown.fate == "refused" or has_suggestion:
        return "error", "It is refused at start-up."
    return (
        "warning",
        "It is refused at start-up, unless the job uses a release or class that has it.",
    )


@rule("error", "deepspeed", fixes="safe or unsafe")
def removed_key(setup: Setup) -> Iterator[Violation]:
    """A key was removed from the framework, which now refuses it.

    It is refused whatever its value. Nothing is reported for a release from before the removal,
    and it is a warning when the release is only assumed. For a recipe whose script we have not
    seen, it is a warning or a note. Where the exact release of a removal is not known, the first in
    which the key was seen to be gone is taken.
    """
    for key in setup.removed_keys:
        if released(setup, since := f"{key.package} {key.removed_in}"):
            caveat = "" if key.is_certain else ", unless the script has a field of that name"
            yield Violation(
                f"{key.name} is gone as of {since}. Version "
                f"{setup.releases[key.package].version} refuses it at start-up{caveat}.",
                f"{key.advice}.",
                [(key.at, "the key")],
                "error" if key.is_certain else "warning" if setup.launcher else "note",
                since=since,
                autofix=keys.removed_key(key, setup),
            )


@rule("error", "deepspeed", fixes="safe or unsafe")
def duplicate_key(setup: Setup) -> Iterator[Violation]:
    """A key appears twice in one section.

    DeepSpeed refuses a file like that when it opens it itself. Lightning, Hugging Face and ESPnet
    keep the last value without a word, which is an error when the two differ. In YAML it is a
    warning, except to Hydra, which refuses the file.
    """
    for key in setup.duplicate_keys:
        last_wins = "the last one silently wins" + (" and the first is lost" * key.differs)
        effect = {
            "deepspeed": "DeepSpeed refuses the file as it initialises",
            "omegaconf": "Hydra refuses the file",
            "unknown": f"DeepSpeed refuses the file; under Lightning or Hugging Face {last_wins}",
        }.get(key.reader, f"When it is read, {last_wins}")
        description = f"keep one {key.name}{', with the last value of each setting' * key.differs}"
        is_harmless = key.reader == "yaml" or (key.reader == "json" and not key.differs)
        yield Violation(
            f"{key.name} is set twice. {effect}.",
            "keep one, merging the two if they are sections.",
            [(key.last, "the last"), (key.first, "the first")],
            "warning" if is_harmless else "error",
            autofix=autofix(description, unite(key.last, key.name), safe=not key.differs),
        )


@rule("error", "deepspeed", fixes="safe or unsafe")
def invalid_value(setup: Setup) -> Iterator[Violation]:
    """A value is of a kind that its consumer refuses.

    In a DeepSpeed config this covers the batch and bucket sizes, the stage, the precision switches
    and the main sections; an unfilled template placeholder ends up here too. It also covers the
    names of precisions and distributed types, and every key of zdoctor's own trainer config.
    """
    for value in setup.invalid_values:
        yield Violation(
            f"{value.name} is {value.found}. {value.consumer} refuses that at start-up.",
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
            f"The config has no {dotted} to override. Hydra refuses the command line.",
            f"did you mean {guess}?" if guess else f"write +{dotted}= to add it.",
            [(unknown.at, "the override")],
        )


@rule("error", "hydra")
def value_cannot_be_resolved(setup: Setup) -> Iterator[Violation]:
    """An instantiated config has a `${...}` that names no key, or a `???` that nothing fills."""
    for fault in setup.unresolved:
        yield Violation(
            f"{fault.message}. Hydra raises as it builds the object.",
            f"{fault.fix}.",
            [(fault.at, "here")],
        )
