"""A training job as it would really run, whatever files it came from. Rules see only this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from zdoctor.model.values import ABSENT, Location, Value

Engine = Literal["deepspeed", "fsdp", "other"]
# What parses a file: DeepSpeed refuses a repeated key, and the others keep the last.
Reader = Literal["deepspeed", "json", "yaml", "unknown"]


class Release(NamedTuple):
    version: str
    source: Literal["target", "installed", "requirements", "assumed"]


class Optimizer(NamedTuple):
    name: str
    lr: Value[float]
    # The other arguments that were stated; None stands for a value that is not known.
    options: dict[str, object]


class Schedule(NamedTuple):
    name: str
    # The argument that sets the highest rate, and that rate. Absent if the optimizer's is kept.
    peak_key: str
    peak: Value[float]


class Unpicklable(NamedTuple):
    """`what`, made at `at`, is reached by `path` from `holder`, and put there at `held_at`."""

    holder: str
    path: str
    what: str
    at: Location | None
    held_at: Location | None
    holder_at: Location | None


class SavedModule(NamedTuple):
    """An `nn.Module` that is both a hyperparameter and a part of the model."""

    argument: str
    saved_at: Location | None
    made_at: Location | None
    trainable: Value[bool]


class IgnoredArgument(NamedTuple):
    name: str
    value: Value[object]
    at: Location | None
    # Where the config that wins would hold this setting, and what it holds there.
    key: str
    used: Value[object]
    is_default: bool


class StrayKey(NamedTuple):
    """A key that its consumer does not know."""

    name: str
    at: Location | None
    section: str
    consumer: str
    # "doubtful": refused by the consumer that we know, but the real one may be another.
    fate: Literal["refused", "ignored", "doubtful"]
    valid: tuple[str, ...]
    siblings: tuple[str, ...] = ()
    # The section in which this very key would be right, if it is not set there too.
    belongs_in: str | None = None


class RemovedKey(NamedTuple):
    name: str
    at: Location | None
    package: str
    removed_in: str
    advice: str


class DuplicateKey(NamedTuple):
    name: str
    first: Location | None
    last: Location | None
    differs: bool
    reader: Reader


class InvalidValue(NamedTuple):
    name: str
    at: Location | None
    found: str
    expected: str
    consumer: str


class FileFault(NamedTuple):
    at: Location
    message: str
    fix: str


@dataclass
class Setup:
    # Who owns the training loop. None for a config whose reader we have not seen.
    framework: Literal["lightning", "deepspeed", "zdoctor"] | None = None
    releases: dict[str, Release] = field(default_factory=dict)

    engine: Value[Engine] = ABSENT
    spawns: Value[bool] = ABSENT
    fsdp_wraps_layers: Value[bool] = ABSENT
    zero_stage: Value[int] = ABSENT
    offloads_optimizer: Value[bool] = ABSENT
    demands_cpu_optimizer: Value[bool] = ABSENT
    # Where a DeepSpeed config is handed over, and the arguments that lose to it.
    config_given_at: Location | None = None
    ignored_arguments: list[IgnoredArgument] = field(default_factory=list)

    data_parallel_size: Value[int] = ABSENT
    global_batch: Value[int] = ABSENT
    micro_batch: Value[int] = ABSENT
    accumulation: Value[int] = ABSENT
    accumulation_in_config: Value[object] = ABSENT

    # The precision that the framework was asked for, and what DeepSpeed's config ends up with.
    precision: Value[str] = ABSENT
    fp16: Value[bool] = ABSENT
    bf16: Value[bool] = ABSENT
    static_loss_scale: Value[float] = ABSENT
    initial_scale_power: Value[int] = ABSENT

    clip_value: Value[float] = ABSENT
    clip_algorithm: Value[str] = ABSENT

    # What the user's code builds, and what a config builds in its place.
    optimizer_count: Value[int] = ABSENT
    scheduler_count: Value[int] = ABSENT
    code_optimizer: Value[Optimizer] = ABSENT
    code_optimizer_runs_on_cpu: Value[bool] = ABSENT
    config_optimizer: Value[Optimizer] = ABSENT
    config_schedule: Value[Schedule] = ABSENT
    # The module's own optimizer, where LightningCLI puts `code_optimizer` in its place.
    replaced_optimizer: Value[Optimizer] = ABSENT

    # "weights" leaves out the callbacks' state. Absent if nothing is ever saved.
    checkpoints: Value[Literal["full", "weights"]] = ABSENT
    callback_state: list[Value[Unpicklable]] = field(default_factory=list)
    module_state: list[Value[Unpicklable]] = field(default_factory=list)
    saved_modules: list[Value[SavedModule]] = field(default_factory=list)
    sent_to_ranks: list[Value[Unpicklable]] = field(default_factory=list)

    stray_keys: list[StrayKey] = field(default_factory=list)
    removed_keys: list[RemovedKey] = field(default_factory=list)
    duplicate_keys: list[DuplicateKey] = field(default_factory=list)
    invalid_values: list[InvalidValue] = field(default_factory=list)
    unparsable_files: list[FileFault] = field(default_factory=list)
    missing_files: list[FileFault] = field(default_factory=list)
