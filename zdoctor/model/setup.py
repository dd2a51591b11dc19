"""A training job as it would really run, whatever files it came from. Rules see only this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from zdoctor.model.actions import Action, Kind
from zdoctor.model.launch import Launcher
from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Location, Value

Framework = Literal[
    "lightning", "fabric", "transformers", "accelerate", "espnet", "deepspeed", "torch", "zdoctor"
]
# "fsdp" is the first FSDP, and "model-parallel" Lightning's strategy of that name.
Engine = Literal["deepspeed", "fsdp", "fsdp2", "ddp", "model-parallel", "other"]
# What a frontend may find out about the user's code. Each is set at the place that shows it.
Trait = Literal[
    "pipeline",
    "moe",
    "plain-parameter-groups",
    "built-under-zero-init",
    "device-map",
    "loaded-before-arguments",
    "partly-frozen",
    "policy-list",
    "trainers-own-fsdp",
    "own-optimizers",
    "output-by-chance",
    "built-on-meta",
    "manual-optimization",
    "step-returns-none",
    "works-after-optimizer-step",
    "rebuilds-model",
    "state-from-prepare-data",
    "hyperparameter-object",
    "foreign-precision-plugin",
    "unguarded-main",
    "resumes-from-file",
    "resumes-from-ranks",
    "espnet-task",
]
# What parses a file: DeepSpeed and OmegaConf refuse a repeated key; the others keep the last.
Reader = Literal["deepspeed", "json", "yaml", "omegaconf", "unknown"]


class Release(NamedTuple):
    version: str
    source: Literal["target", "installed", "requirements", "assumed"]


class Optimizer(NamedTuple):
    name: str
    lr: Value[float]
    # The other arguments that were stated; None stands for a value that is not known.
    options: dict[str, object]
    is_torchs: bool = False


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


class Fill(NamedTuple):
    """A key of the DeepSpeed config that a wrapper fills from `argument` if it is "auto"."""

    key: str
    argument: str
    asked: Value[object]
    written: Value[object]


class Loader(NamedTuple):
    """The DataLoader that training draws from."""

    at: Location | None
    batch_size: Value[int]
    is_batched: Value[bool]
    # At the sampler, if it is a DistributedSampler that shuffles.
    reshuffles_by_epoch: Value[bool]
    is_iterable: bool
    # Whether all ranks get the same samples, unless the framework splits them. At the dataset.
    is_same_on_all_ranks: Value[bool]
    is_prepared: bool = False


class Named(NamedTuple):
    name: str
    at: Location | None
    # A second place that belongs to the story, such as where the thing is used.
    also_at: Location | None = None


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
    # The valid key that it stands for, where the spelling alone would not tell.
    meant: str | None = None


class RemovedKey(NamedTuple):
    name: str
    at: Location | None
    package: str
    removed_in: str
    advice: str
    # False where a class of the user's own may still take it.
    is_certain: bool = True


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
    framework: Framework | None = None
    # Where the job is made: the Trainer, the wrapper or the config.
    at: Location | None = None
    releases: dict[str, Release] = field(default_factory=dict)
    launcher: Launcher | None = None
    # What the framework's Trainer, or whatever stands for it, is given.
    arguments: Settings = field(default_factory=Settings)
    strategy_arguments: Settings = field(default_factory=Settings)
    # The DeepSpeed config as DeepSpeed gets it, and what a wrapper was to fill into it.
    deepspeed: Settings = field(default_factory=Settings)
    fills: list[Fill] = field(default_factory=list)
    # An Accelerate config file, as it is written.
    accelerate: Settings = field(default_factory=Settings)

    actions: list[Action] = field(default_factory=list)
    # Whether the user's Python matches a pattern anywhere outside comments, reached or not.
    mentions: Callable[[str], bool] = lambda pattern: False
    trains: bool = True

    engine: Value[Engine] = ABSENT
    spawns: Value[bool] = ABSENT
    fsdp_wraps_layers: Value[bool] = ABSENT
    # The FSDP options of Transformers or Accelerate, as written but without `fsdp_`.
    fsdp: Settings = field(default_factory=Settings)
    fsdp_sharding: Value[str] = ABSENT
    fsdp_state_dict: Value[str] = ABSENT
    keeps_parameters: Value[bool] = ABSENT
    finds_unused: Value[bool] = ABSENT
    zero_stage: Value[int] = ABSENT
    offloads_optimizer: Value[bool] = ABSENT
    demands_cpu_optimizer: Value[bool] = ABSENT
    # Where a DeepSpeed config is handed over, and the arguments that lose to it.
    config_given_at: Location | None = None
    ignored_arguments: list[IgnoredArgument] = field(default_factory=list)

    # The job's GPUs as the user states them, and whether it has more than one rank.
    gpus: Value[int] = ABSENT
    is_distributed: Value[bool] = ABSENT
    # Lightning's devices on each node.
    devices: Value[int] = ABSENT
    data_parallel_size: Value[int] = ABSENT
    loader: Value[Loader] = ABSENT
    # What the code or the trainer asks for. A DeepSpeed config may decide otherwise.
    asked_accumulation: Value[int] = ABSENT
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
    code_schedule: Value[str] = ABSENT
    config_optimizer: Value[Optimizer] = ABSENT
    config_schedule: Value[Schedule] = ABSENT
    # The module's own optimizer, where LightningCLI puts `code_optimizer` in its place.
    replaced_optimizer: Value[Optimizer] = ABSENT

    model_name: Value[str] = ABSENT
    # Whether the model repeats a block, which is what FSDP would shard one by one.
    model_has_blocks: Value[bool] = ABSENT
    traits: dict[Trait, Value[object]] = field(default_factory=dict)
    unused_layers: list[Value[Named]] = field(default_factory=list)
    missing_wrap_classes: list[Value[Named]] = field(default_factory=list)
    # A LightningModule's own methods, and the callbacks by their Lightning class.
    hooks: dict[str, Location | None] = field(default_factory=dict)
    callbacks: list[Named] = field(default_factory=list)
    monitored: list[Named] = field(default_factory=list)

    # "weights" leaves out the callbacks' state. Absent if nothing is ever saved.
    checkpoints: Value[Literal["full", "weights"]] = ABSENT
    callback_state: list[Value[Unpicklable]] = field(default_factory=list)
    module_state: list[Value[Unpicklable]] = field(default_factory=list)
    saved_modules: list[Value[SavedModule]] = field(default_factory=list)
    sent_to_ranks: list[Value[Unpicklable]] = field(default_factory=list)

    stray_keys: list[StrayKey] = field(default_factory=list)
    stray_strategies: list[StrayKey] = field(default_factory=list)
    stray_overrides: list[StrayKey] = field(default_factory=list)
    stray_flags: list[Named] = field(default_factory=list)
    removed_keys: list[RemovedKey] = field(default_factory=list)
    duplicate_keys: list[DuplicateKey] = field(default_factory=list)
    invalid_values: list[InvalidValue] = field(default_factory=list)
    unparsable_files: list[FileFault] = field(default_factory=list)
    missing_files: list[FileFault] = field(default_factory=list)
    unresolved: list[FileFault] = field(default_factory=list)

    def did(self, kind: Kind, *names: str) -> list[Action]:
        return [a for a in self.actions if a.kind == kind and (not names or a.name in names)]

    def trait(self, name: Trait) -> Value[object]:
        return self.traits.get(name, ABSENT)
