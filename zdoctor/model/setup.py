"""`Setup`, the description of a training job that rules receive, and its parts.

`make generate` writes docs/setup-reference.md from the docstrings and comments here.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from zdoctor.model.actions import Action, Call, Code, Kind
from zdoctor.model.launch import Gpu, Launcher
from zdoctor.model.settings import Settings
from zdoctor.model.spec import DataSpec, LoopSpec, ModelSpec, SaveSpec
from zdoctor.model.values import ABSENT, Location, Value
from zdoctor.model.versions import KeyHistory

if TYPE_CHECKING:
    from zdoctor.model.object_spec import Parts

Framework = Literal[
    "lightning", "fabric", "transformers", "accelerate", "espnet", "deepspeed", "torch", "zdoctor"
]
# "fsdp" is FSDP1, and "model-parallel" is Lightning's ModelParallelStrategy.
Engine = Literal["deepspeed", "fsdp", "fsdp2", "ddp", "model-parallel", "other"]
# Facts about the user's code. Each is located at the line that shows it.
Trait = Literal[
    # The model is a DeepSpeed PipelineModule.
    "pipeline",
    # The model has DeepSpeed MoE layers.
    "moe",
    # The optimizer's parameters are not split into MoE groups.
    "plain-parameter-groups",
    # The model is built under `deepspeed.zero.Init`.
    "built-under-zero-init",
    # The model is loaded with a `device_map`, which is the value.
    "device-map",
    # The pretrained model is loaded before the TrainingArguments exist.
    "loaded-before-arguments",
    # Some parameters are frozen and others train.
    "partly-frozen",
    # The model has BatchNorm layers.
    "has-buffers",
    # The pretrained model is loaded in float16.
    "fp16-weights",
    # FSDP's wrap policy is a collection of classes that is not a set.
    "policy-list",
    # FSDP is turned on by the `fsdp` training argument.
    "trainers-own-fsdp",
    # The Transformers Trainer gets `optimizers=`. The value is true for an optimizer, and false for
    # a scheduler alone.
    "own-optimizers",
    # `output_dir` differs between ranks, as when it comes from the clock.
    "output-by-chance",
    # The model is built on the meta device.
    "built-on-meta",
    # The LightningModule sets `automatic_optimization` to False.
    "manual-optimization",
    # `training_step` returns None on some paths.
    "step-returns-none",
    # The `optimizer_step` hook does more than step the optimizer.
    "works-after-optimizer-step",
    # A hook creates a submodule again when it is called a second time.
    "rebuilds-model",
    # `prepare_data` sets an attribute that other code reads. The value is its name, and whether it
    # is otherwise missing.
    "state-from-prepare-data",
    # The name of a hyperparameter that `torch.load` rejects under `weights_only`.
    "hyperparameter-object",
    # The name of a Lightning precision plugin other than FSDPPrecision.
    "foreign-precision-plugin",
    # The script spawns ranks and has no `__main__` guard.
    "unguarded-main",
    # The Transformers Trainer is given `resume_from_checkpoint`.
    "resumes",
    # Lightning's `ckpt_path`, if it is a single file.
    "resumes-from-file",
    # The number of ranks that wrote the DeepSpeed checkpoint that a Trainer resumes from.
    "resumes-from-ranks",
    # The ESPnet task, such as "asr".
    "espnet-task",
]
# The parser of a file. DeepSpeed and OmegaConf reject a duplicate key, and the rest keep the last.
Reader = Literal["deepspeed", "json", "yaml", "omegaconf", "unknown"]


class Release(NamedTuple):
    """The version of a package, and where that version was found."""

    version: str
    source: Literal["target", "installed", "requirements", "assumed"]


class Optimizer(NamedTuple):
    """An optimizer, from the code or from a DeepSpeed config."""

    name: str
    lr: Value[float]
    # The other arguments that are passed. None stands for an unknown value.
    options: dict[str, object]
    # True for a class from `torch.optim`.
    is_torchs: bool = False
    # The package that its class or base class comes from, such as "bitsandbytes", if that is known.
    package: str = ""


class Schedule(NamedTuple):
    """The learning rate scheduler of a DeepSpeed config."""

    name: str
    # The parameter that sets the peak learning rate.
    peak_key: str
    # Absent if the scheduler keeps the optimizer's learning rate.
    peak: Value[float]


class Unpicklable(NamedTuple):
    """A value that cannot be saved or sent to another process."""

    # What is being saved, such as a callback's `state_dict()`.
    holder: str
    # The attributes and keys that lead from the holder to the value.
    path: str
    # A description of the value, such as "a lambda".
    what: str
    # Where the value is created.
    at: Location | None
    # Where it is stored in the holder.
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
    """An argument that has no effect, because a DeepSpeed config overrides it."""

    name: str
    value: Value[object]
    at: Location | None
    # The DeepSpeed config's key for this setting.
    key: str
    # The value that takes effect instead.
    used: Value[object]
    is_default: bool


class AutoValue(NamedTuple):
    """A key of the DeepSpeed config that a framework fills from `argument` if it is "auto"."""

    key: str
    argument: str
    # The argument's value.
    asked: Value[object]
    # The value in the config.
    written: Value[object]


class Loader(NamedTuple):
    """The training DataLoader."""

    at: Location | None
    batch_size: Value[int]
    is_batched: Value[bool]
    # True for a DistributedSampler that shuffles. Located at the sampler.
    reshuffles_by_epoch: Value[bool]
    is_iterable: bool
    # Whether all ranks get the same samples, unless the framework splits them.
    is_same_on_all_ranks: Value[bool]
    # True if it goes through `accelerator.prepare` or Fabric's `setup_dataloaders`.
    is_prepared: bool = False
    # A custom batch sampler that has no inner sampler for the framework to replace.
    own_batches_at: Location | None = None


class NamedLocation(NamedTuple):
    """A name, and where it appears."""

    name: str
    at: Location | None
    # A related location, such as where the name is used.
    also_at: Location | None = None


class UnknownKey(NamedTuple):
    """A key that its consumer does not know."""

    name: str
    at: Location | None
    section: str
    consumer: str
    # What the consumer does with it. "doubtful" means that the known consumer rejects it, but the
    # job may use another version or a subclass.
    fate: Literal["refused", "ignored", "doubtful"]
    valid: tuple[str, ...]
    siblings: tuple[str, ...] = ()
    # The section where this key would be valid, unless it is already set there.
    belongs_in: str | None = None
    # The valid key that was meant, if similar spelling would not find it.
    meant: str | None = None
    # The version that does not know the key, if the consumer's keys are known by version.
    history: KeyHistory | None = None


class RemovedKey(NamedTuple):
    """A key or argument that the package removed in version `removed_in`."""

    name: str
    at: Location | None
    package: str
    removed_in: str
    advice: str
    # False if a class of the user's may still accept it.
    is_certain: bool = True
    # The version that the job uses, and what that version does with the key.
    history: KeyHistory | None = None


class DuplicateKey(NamedTuple):
    """A key that appears twice in one section."""

    name: str
    first: Location | None
    last: Location | None
    # True if the two values differ.
    differs: bool
    reader: Reader


class InvalidValue(NamedTuple):
    """A value that its consumer rejects."""

    name: str
    at: Location | None
    found: str
    expected: str
    consumer: str


class FileFault(NamedTuple):
    """A file that is missing or cannot be read as its consumer reads it."""

    at: Location
    message: str
    fix: str


class Setup:
    """A training job as it would really run, whichever files it came from."""

    def __init__(
        self,
        framework: Framework | None = None,
        at: Location | None = None,
        launcher: Launcher | None = None,
    ) -> None:
        # --- The job
        # The framework that owns the training loop. None for a config whose script was not seen.
        self.framework: Framework | None = framework
        # Where the job is created: the Trainer, the wrapper or the config.
        self.at: Location | None = at
        # The version of each package that the job is checked for.
        self.releases: dict[str, Release] = {}
        # The command that starts the job, if a shell script was read.
        self.launcher: Launcher | None = launcher
        # False if the job only evaluates or runs inference, as far as can be seen.
        self.trains: bool = True
        # False for a config or a command whose training script was not read.
        self.has_script: bool = False

        # --- Settings by key
        # The arguments of the Trainer, Fabric or Accelerator, or ESPnet's training config.
        self.arguments: Settings = Settings()
        # The Transformers or TRL class that the trainer is or extends, such as "trl.SFTTrainer".
        self.trainer_class: Value[str] = ABSENT
        # The arguments of that class's constructor. Its training arguments are in `arguments`.
        self.trainer_arguments: Settings = Settings()
        # The arguments of the Lightning strategy, or of the DDP or FSDP wrapper.
        self.strategy_arguments: Settings = Settings()
        # The DeepSpeed config, as DeepSpeed receives it.
        self.deepspeed: Settings = Settings()
        # The keys of the DeepSpeed config that Transformers or Accelerate fills in if they are
        # "auto".
        self.fills: list[AutoValue] = []
        # The Accelerate config file, as it is written.
        self.accelerate: Settings = Settings()

        # --- The code
        # The calls that matter to distributed training, in order. `did` filters them.
        self.actions: list[Action] = []
        # Everything else that the code does. `calls` and `uses` query it.
        self.code: Code = Code()
        # The length and the accumulation of a hand-written training loop.
        self.loop: LoopSpec = LoopSpec()
        # Whether a regex matches the user's Python outside comments, in code that runs or not.
        # Prefer `uses`, which a string, a variable's name or dead code cannot mislead.
        self.mentions: Callable[[str], bool] = lambda pattern: False
        # Facts about the code that have no attribute of their own. `trait` looks one up.
        self.traits: dict[Trait, Value[object]] = {}

        # --- The engine
        # What distributes the model.
        self.engine: Value[Engine] = ABSENT
        # Whether Lightning spawns the ranks, which pickles the module and the Trainer.
        self.spawns: Value[bool] = ABSENT
        # Whether FSDP has a wrap policy, and so shards layer by layer.
        self.fsdp_wraps_layers: Value[bool] = ABSENT
        # The FSDP options of Transformers or Accelerate, without their `fsdp_` prefix.
        self.fsdp: Settings = Settings()
        # FSDP's sharding strategy, such as "FULL_SHARD".
        self.fsdp_sharding: Value[str] = ABSENT
        # The kind of state dict that FSDP saves, such as "full" or "sharded".
        self.fsdp_state_dict: Value[str] = ABSENT
        # Whether FSDP keeps the original parameters (`use_orig_params`).
        self.keeps_parameters: Value[bool] = ABSENT
        # Whether DDP has `find_unused_parameters` on.
        self.finds_unused: Value[bool] = ABSENT
        # The ZeRO stage.
        self.zero_stage: Value[int] = ABSENT
        # Whether ZeRO offloads the optimizer.
        self.offloads_optimizer: Value[bool] = ABSENT
        # DeepSpeed's `zero_force_ds_cpu_optimizer`.
        self.demands_cpu_optimizer: Value[bool] = ABSENT
        # Where the DeepSpeed config is passed to the framework.
        self.config_given_at: Location | None = None
        # The arguments that have no effect because a DeepSpeed config is passed.
        self.ignored_arguments: list[IgnoredArgument] = []

        # --- Ranks and batches
        # The job's total number of GPUs, from `--gpus`.
        self.gpus: Value[int] = ABSENT
        # The kind of GPU, from `--gpu` or `--gpu-memory`.
        self.gpu: Value[Gpu] = ABSENT
        # The number of nodes, from `--nodes` or the launcher.
        self.nodes: Value[int] = launcher.nodes if launcher else ABSENT
        # Whether the job has more than one rank.
        self.is_distributed: Value[bool] = ABSENT
        # Lightning's number of devices on each node.
        self.devices: Value[int] = ABSENT
        # The number of ranks that the global batch is split over.
        self.data_parallel_size: Value[int] = ABSENT
        # The datasets, collator and tokenizer of a Transformers Trainer.
        self.data: DataSpec = DataSpec()
        # The training DataLoader.
        self.loader: Value[Loader] = ABSENT
        # The accumulation steps that the code or the Trainer asks for. A DeepSpeed config may
        # override them.
        self.asked_accumulation: Value[int] = ABSENT
        # The global batch size that a config states, such as `train_batch_size`.
        self.global_batch: Value[int] = ABSENT
        # The batch size of one rank in one forward pass.
        self.micro_batch: Value[int] = ABSENT
        # The gradient accumulation steps that take effect.
        self.accumulation: Value[int] = ABSENT
        # Under Lightning, `gradient_accumulation_steps` in the DeepSpeed config. It is "reused" if
        # an earlier strategy wrote that key into the same dict.
        self.accumulation_in_config: Value[object] = ABSENT

        # --- Precision and clipping
        # The precision that the framework is asked for.
        self.precision: Value[str] = ABSENT
        # Whether the DeepSpeed config ends up with fp16 enabled.
        self.fp16: Value[bool] = ABSENT
        # Whether the DeepSpeed config ends up with bf16 enabled.
        self.bf16: Value[bool] = ABSENT
        # DeepSpeed's `fp16.loss_scale`. 0 means a dynamic scale.
        self.static_loss_scale: Value[float] = ABSENT
        # DeepSpeed's `fp16.initial_scale_power`.
        self.initial_scale_power: Value[int] = ABSENT
        # The threshold of gradient clipping that the code or the Trainer asks for.
        self.clip_value: Value[float] = ABSENT
        # How it asks to clip: "norm" or "value".
        self.clip_algorithm: Value[str] = ABSENT

        # --- Optimizer and schedule
        # The number of optimizers that the code builds.
        self.optimizer_count: Value[int] = ABSENT
        # The number of learning rate schedulers that the code builds.
        self.scheduler_count: Value[int] = ABSENT
        # The optimizer that the code builds.
        self.code_optimizer: Value[Optimizer] = ABSENT
        # Whether that optimizer is one of DeepSpeed's CPU optimizers.
        self.code_optimizer_runs_on_cpu: Value[bool] = ABSENT
        # The name of the scheduler that the code builds.
        self.code_schedule: Value[str] = ABSENT
        # How often Lightning steps that scheduler: every "step" or every "epoch".
        self.scheduler_interval: Value[str] = ABSENT
        # The scheduler's options that `configure_optimizers` returns beside `lr_scheduler`.
        self.misplaced_scheduler_options: Settings = Settings()
        # The optimizer in the DeepSpeed config.
        self.config_optimizer: Value[Optimizer] = ABSENT
        # The scheduler in the DeepSpeed config.
        self.config_schedule: Value[Schedule] = ABSENT
        # The module's own optimizer, if LightningCLI replaces it with `code_optimizer`.
        self.replaced_optimizer: Value[Optimizer] = ABSENT

        # --- The model
        # The pretrained Transformers model, with its dtype, quantization and adapter.
        self.model: ModelSpec = ModelSpec()
        # Whether the model repeats a block that FSDP could shard by itself.
        self.model_has_blocks: Value[bool] = ABSENT
        # Trainable layers that the forward pass never calls.
        self.unused_layers: list[Value[NamedLocation]] = []
        # Classes that FSDP's wrap policy names and that the model does not contain.
        self.missing_wrap_classes: list[Value[NamedLocation]] = []
        # The methods that the user's LightningModule defines, by name.
        self.hooks: dict[str, Location | None] = {}
        # The Trainer's callbacks, by their Lightning base class.
        self.callbacks: list[NamedLocation] = []
        # The metrics that callbacks monitor.
        self.monitored: list[NamedLocation] = []
        # Returns the Trainer's callbacks and strategy as specs. It is a function because only a
        # probe needs them.
        self.parts: Callable[[], Parts] | None = None

        # --- Checkpoints
        # When and where the job saves checkpoints.
        self.saving: SaveSpec = SaveSpec()
        # What checkpoints hold. "weights" leaves out the callbacks' state, and it is absent if
        # nothing is ever saved.
        self.checkpoints: Value[Literal["full", "weights"]] = ABSENT
        # Values in the callbacks' state that cannot be saved.
        self.callback_state: list[Value[Unpicklable]] = []
        # Values that cannot be saved in what the module or the datamodule adds to a checkpoint.
        self.module_state: list[Value[Unpicklable]] = []
        # Modules that `save_hyperparameters()` captures.
        self.saved_modules: list[Value[SavedModule]] = []
        # Values that cannot be pickled for the spawned ranks.
        self.sent_to_ranks: list[Value[Unpicklable]] = []

        # --- Faults in the files
        # Config keys, arguments and flags that their consumer does not know.
        self.stray_keys: list[UnknownKey] = []
        # Strategy names that Lightning does not know.
        self.stray_strategies: list[UnknownKey] = []
        # Hydra overrides of keys that the config does not have.
        self.stray_overrides: list[UnknownKey] = []
        # Flags that the launcher adds and the script's parser does not accept.
        self.stray_flags: list[NamedLocation] = []
        # Keys and arguments that the package has removed.
        self.removed_keys: list[RemovedKey] = []
        # Keys that appear twice in one section.
        self.duplicate_keys: list[DuplicateKey] = []
        # Values of the wrong type or outside the allowed range.
        self.invalid_values: list[InvalidValue] = []
        # Files that their consumer cannot parse.
        self.unparsable_files: list[FileFault] = []
        # Files that the job refers to and that do not exist.
        self.missing_files: list[FileFault] = []
        # Hydra or OmegaConf values that cannot be resolved.
        self.unresolved: list[FileFault] = []

    @property
    def model_name(self) -> Value[str]:
        """The same as `model.name`."""
        return self.model.name

    @model_name.setter
    def model_name(self, name: Value[str]) -> None:
        self.model = self.model._replace(name=name)

    def did(self, kind: Kind, *names: str) -> list[Action]:
        """Return the actions of this kind, optionally only those with one of these names."""
        return [a for a in self.actions if a.kind == kind and (not names or a.name in names)]

    def calls(self, *names: str) -> list[Call]:
        """Return the calls with one of these names that the job reaches, in the whole program.

        A name matches the end of a dotted name, whatever alias it was imported under: "seed" and
        "random.seed" both match `numpy.random.seed`. `*` stands for any text, as in "peft.*".
        """
        return self.code.calls(names)

    def uses(self, *names: str, after: Call | None = None) -> Value[str]:
        """Return one of these names that the job calls, reads or sets, optionally `after` a call.

        Names match as in `calls`. "name=" matches a keyword argument, attribute or key that is set
        or deleted, and "name=False" one that is set to False or None. The result is absent if the
        job uses none of them. It is unknown if the only use is in code that may run but was not
        interpreted, such as an exception handler or a function that is passed to a library.
        """
        return self.code.uses(names, after.order if after else 0)

    def trait(self, name: Trait) -> Value[object]:
        """Return a trait, which is absent if the code does not show it."""
        return self.traits.get(name, ABSENT)
