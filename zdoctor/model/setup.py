"""A training job as it would really run, whatever files it came from. Rules see only this."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from zdoctor.model.actions import Action, Kind
from zdoctor.model.launch import Launcher
from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Location, Value

if TYPE_CHECKING:
    from zdoctor.model.object_spec import Parts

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
    "has-buffers",
    "fp16-weights",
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
    "resumes",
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
    problem: str = "cannot be pickled"
    fix: str | None = None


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


class AutoValue(NamedTuple):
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
    # A batch sampler of the user's own, which has no sampler inside to be replaced.
    own_batches_at: Location | None = None


class NamedLocation(NamedTuple):
    name: str
    at: Location | None
    # A second place that belongs to the story, such as where the thing is used.
    also_at: Location | None = None


class UnknownKey(NamedTuple):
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


class Setup:
    def __init__(
        self,
        framework: Framework | None = None,
        at: Location | None = None,
        launcher: Launcher | None = None,
    ) -> None:
        # Who owns the training loop. None for a config whose reader we have not seen.
        self.framework = framework
        # Where the job is made: the Trainer, the wrapper or the config.
        self.at = at
        self.releases: dict[str, Release] = {}
        self.launcher = launcher
        # What the framework's Trainer, or whatever stands for it, is given.
        self.arguments: Settings = Settings()
        self.strategy_arguments: Settings = Settings()
        # The DeepSpeed config as DeepSpeed gets it, and what a wrapper was to fill into it.
        self.deepspeed: Settings = Settings()
        self.fills: list[AutoValue] = []
        # An Accelerate config file, as it is written.
        self.accelerate: Settings = Settings()

        self.actions: list[Action] = []
        # Whether the user's Python matches a pattern anywhere outside comments, reached or not.
        self.mentions: Callable[[str], bool] = lambda pattern: False
        self.trains: bool = True

        self.engine: Value[Engine] = ABSENT
        self.spawns: Value[bool] = ABSENT
        self.fsdp_wraps_layers: Value[bool] = ABSENT
        # The FSDP options of Transformers or Accelerate, as written but without `fsdp_`.
        self.fsdp: Settings = Settings()
        self.fsdp_sharding: Value[str] = ABSENT
        self.fsdp_state_dict: Value[str] = ABSENT
        self.keeps_parameters: Value[bool] = ABSENT
        self.finds_unused: Value[bool] = ABSENT
        self.zero_stage: Value[int] = ABSENT
        self.offloads_optimizer: Value[bool] = ABSENT
        self.demands_cpu_optimizer: Value[bool] = ABSENT
        # Where a DeepSpeed config is handed over, and the arguments that lose to it.
        self.config_given_at: Location | None = None
        self.ignored_arguments: list[IgnoredArgument] = []

        # The job's GPUs as the user states them, and whether it has more than one rank.
        self.gpus: Value[int] = ABSENT
        self.is_distributed: Value[bool] = ABSENT
        # Lightning's devices on each node.
        self.devices: Value[int] = ABSENT
        self.data_parallel_size: Value[int] = ABSENT
        self.loader: Value[Loader] = ABSENT
        # What the code or the trainer asks for. A DeepSpeed config may decide otherwise.
        self.asked_accumulation: Value[int] = ABSENT
        self.global_batch: Value[int] = ABSENT
        self.micro_batch: Value[int] = ABSENT
        self.accumulation: Value[int] = ABSENT
        self.accumulation_in_config: Value[object] = ABSENT

        # The precision that the framework was asked for, and what DeepSpeed's config ends up with.
        self.precision: Value[str] = ABSENT
        self.fp16: Value[bool] = ABSENT
        self.bf16: Value[bool] = ABSENT
        self.static_loss_scale: Value[float] = ABSENT
        self.initial_scale_power: Value[int] = ABSENT

        self.clip_value: Value[float] = ABSENT
        self.clip_algorithm: Value[str] = ABSENT

        # What the user's code builds, and what a config builds in its place.
        self.optimizer_count: Value[int] = ABSENT
        self.scheduler_count: Value[int] = ABSENT
        self.code_optimizer: Value[Optimizer] = ABSENT
        self.code_optimizer_runs_on_cpu: Value[bool] = ABSENT
        self.code_schedule: Value[str] = ABSENT
        self.config_optimizer: Value[Optimizer] = ABSENT
        self.config_schedule: Value[Schedule] = ABSENT
        # The module's own optimizer, where LightningCLI puts `code_optimizer` in its place.
        self.replaced_optimizer: Value[Optimizer] = ABSENT

        self.model_name: Value[str] = ABSENT
        # Whether the model repeats a block, which is what FSDP would shard one by one.
        self.model_has_blocks: Value[bool] = ABSENT
        self.traits: dict[Trait, Value[object]] = {}
        self.unused_layers: list[Value[NamedLocation]] = []
        self.missing_wrap_classes: list[Value[NamedLocation]] = []
        # A LightningModule's own methods, and the callbacks by their Lightning class.
        self.hooks: dict[str, Location | None] = {}
        self.callbacks: list[NamedLocation] = []
        self.monitored: list[NamedLocation] = []
        # For a probe, which alone pays for writing them down.
        self.parts: Callable[[], Parts] | None = None

        # "weights" leaves out the callbacks' state. Absent if nothing is ever saved.
        self.checkpoints: Value[Literal["full", "weights"]] = ABSENT
        self.callback_state: list[Value[Unpicklable]] = []
        self.module_state: list[Value[Unpicklable]] = []
        self.saved_modules: list[Value[SavedModule]] = []
        self.sent_to_ranks: list[Value[Unpicklable]] = []

        self.stray_keys: list[UnknownKey] = []
        self.stray_strategies: list[UnknownKey] = []
        self.stray_overrides: list[UnknownKey] = []
        self.stray_flags: list[NamedLocation] = []
        self.removed_keys: list[RemovedKey] = []
        self.duplicate_keys: list[DuplicateKey] = []
        self.invalid_values: list[InvalidValue] = []
        self.unparsable_files: list[FileFault] = []
        self.missing_files: list[FileFault] = []
        self.unresolved: list[FileFault] = []

    def did(self, kind: Kind, *names: str) -> list[Action]:
        return [a for a in self.actions if a.kind == kind and (not names or a.name in names)]

    def trait(self, name: Trait) -> Value[object]:
        return self.traits.get(name, ABSENT)
