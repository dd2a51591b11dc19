"""The reference trainer's config. docs/train.md and docs/models-and-data.md list the keys."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from zdoctor.model.errors import UsageError

# The versions of the config format, which are the values of the key `zdoctor`. They have the same
# keys. The defaults below are those of format 1.
FORMATS = (1, 2)
FORMAT = FORMATS[-1]
STRATEGIES = ("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3")
PRECISIONS = ("fp32", "bf16", "fp16")
# The first fp16 loss scale is 2 to this power.
# It is low enough that no step of a healthy run overflows, so fp16 stays comparable with fp32.
INITIAL_SCALE_POWER = 12
# Plain torch in one process: the reference that a probe compares each strategy with.
UNSHARDED = "unsharded"
# The placeholder for an import path whose object was passed directly to `zdoctor.Trainer`.
OBJECT = "<object>"
_MIN_BUCKET_ELEMENTS = 5_000_000
_DEFAULT_BUCKET_ELEMENTS = 500_000_000


def _setting(default: Any, **limits: Any) -> Any:
    """Declare a field with the limits that the config's validator and JSON schema enforce.

    `least` is an inclusive minimum, `below` an exclusive maximum and `choices` the valid values.
    `form` names a kind of value, such as "path" or "import".
    """
    return field(default=default, metadata=limits)


def _import_path() -> Any:
    return _setting(None, form="import")


def _arguments() -> Any:
    return field(default_factory=dict, metadata={"form": "mapping"})


@dataclass(frozen=True)
class LoraSettings:
    """The `model.lora` section. With a rank of 0 there is no adapter, and the section is false."""

    rank: int = _setting(0, least=1)
    # 0 stands for twice the rank.
    alpha: float = _setting(0.0, least=0)
    dropout: float = _setting(0.0, least=0, below=1)
    # None stands for every linear layer but the output layer.
    targets: list[str] | None = _setting(None, form="names")
    modules_to_save: list[str] | None = _setting(None, form="names")

    def __bool__(self) -> bool:
        return self.rank > 0


@dataclass(frozen=True)
class ModelSettings:
    """The `model` section: the built-in GPT's size, a pretrained model or a factory."""

    layers: int = _setting(2, least=1)
    width: int = _setting(64, least=1)
    heads: int = _setting(4, least=1)
    # 0 until it is derived from the model and the data.
    context: int = _setting(32, least=1)
    pretrained: str | None = _setting(None, form="name")
    factory: str | None = _import_path()
    arguments: dict[str, Any] = _arguments()
    loss: str | None = _import_path()
    weight: str | None = _import_path()
    predict: str | None = _import_path()
    blocks: list[str] | None = _setting(None, form="names")
    lora: LoraSettings = LoraSettings()
    frozen_dtype: str = _setting("fp32", choices=("fp32", "bf16"))

    @property
    def is_built_in(self) -> bool:
        return not (self.pretrained or self.factory)


@dataclass(frozen=True)
class DataSettings:
    """The `data` section: the training data and the batch sizes."""

    path: str | None = _setting(None, form="path")
    global_batch: int = _setting(16, least=1)
    micro_batch: int = _setting(4, least=1)
    factory: str | None = _import_path()
    arguments: dict[str, Any] = _arguments()
    collate: str | None = _import_path()
    tokenizer: str | None = _setting(None, form="name")
    field: str = _setting("text", form="name")
    shuffle: bool = True
    epochs: int = _setting(0, least=0)
    per_rank: bool = False
    subset: str | None = _setting(None, form="name")
    split: str = _setting("train", form="name")
    packing: bool = False
    workers: int = _setting(0, least=0, below=1024)
    chat: bool = False


@dataclass(frozen=True)
class ValidationSettings:
    """The `validation` section: the validation data and how often to evaluate on it."""

    path: str | None = _setting(None, form="path")
    factory: str | None = _import_path()
    arguments: dict[str, Any] = _arguments()
    every: int = _setting(0, least=0)
    samples: int = _setting(0, least=0)
    split: str | None = _setting(None, form="name")

    @property
    def has_data(self) -> bool:
        return bool(self.path or self.factory or self.split)


@dataclass(frozen=True)
class OptimizerSettings:
    """The `optimizer` section, including the learning rate schedule and gradient clipping."""

    lr: float = _setting(3e-3, least=0)
    weight_decay: float = _setting(0.01, least=0)
    # A fraction of the run if it is below 1, until the number of steps is known.
    warmup_steps: float = _setting(3, form="steps")
    clip_norm: float = _setting(1.0, least=0)
    clip_value: float = _setting(0.0, least=0)
    name: str = _setting("adamw", choices=("adamw", "sgd"))
    momentum: float = _setting(0.9, least=0)
    decay: str = _setting("cosine", choices=("cosine", "linear"))
    final_fraction: float = _setting(0.1, least=0)
    beta1: float = _setting(0.9, least=0, below=1)
    beta2: float = _setting(0.999, least=0, below=1)
    eps: float = _setting(1e-8, least=0)
    weight_decay_on: str = _setting("all", choices=("all", "matrices"))
    fused: bool = False
    log_norm: bool = False
    factory: str | None = _import_path()
    arguments: dict[str, Any] = _arguments()
    scheduler: str | None = _import_path()
    scheduler_arguments: dict[str, Any] = _arguments()


@dataclass(frozen=True)
class CheckpointSettings:
    """The `checkpoint` section: how often to save, and how many checkpoints to keep."""

    every: int = _setting(0, least=0)
    keep: int = _setting(2, least=1)
    minutes: float = _setting(0.0, least=0)
    background: bool = False


@dataclass(frozen=True)
class OffloadSettings:
    """The `offload` section: what ZeRO keeps in host memory."""

    optimizer: bool = False
    parameters: bool = False


@dataclass(frozen=True)
class TrainConfig:
    """All settings of one run. Each checkpoint stores them, so the field names are fixed."""

    strategy: str = _setting("ddp", choices=STRATEGIES)
    precision: str = _setting("fp32", choices=PRECISIONS)
    # 0 until it is derived from `data.epochs` and the data.
    steps: int = _setting(30, least=1)
    seed: int = _setting(0, least=0)
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    activation_checkpointing: bool = False
    shard_ranks: int = _setting(0, least=0)
    offload: OffloadSettings = OffloadSettings()
    validation: ValidationSettings = ValidationSettings()
    # Maps each callback's import path to its arguments.
    callbacks: dict[str, Any] = field(default_factory=dict, metadata={"form": "calls"})
    # The keys of the user's DeepSpeed config that the settings above do not cover.
    deepspeed: dict[str, Any] | None = _setting(None, form="deepspeed")
    find_unused_parameters: bool = False
    compile: bool = False
    tensorboard: bool = False
    wandb: bool = False
    mlflow: bool = False
    zdoctor: int = _setting(1, choices=FORMATS)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> TrainConfig:
        """Build a config from the output of `dataclasses.asdict`. Missing keys get defaults."""
        config: TrainConfig = _updated(cls(), settings)
        return config

    def with_steps(self, steps: int) -> TrainConfig:
        """Return the config for a run of `steps`, with its warm-up as a number of steps."""
        warmup = self.optimizer.warmup_steps
        warmup = math.ceil(round(warmup * steps, 6)) if warmup < 1 else int(warmup)
        return replace(self, steps=steps, optimizer=replace(self.optimizer, warmup_steps=warmup))

    def conflict(self) -> tuple[str, str] | None:
        """Return the first key that conflicts with other settings, and what it must be instead."""
        return (
            self._model_or_data_conflict()
            or self._optimizer_conflict()
            or self._strategy_conflict()
        )

    def _optimizer_conflict(self) -> tuple[str, str] | None:
        settings = self.optimizer
        for key, owner in (("arguments", "factory"), ("scheduler_arguments", "scheduler")):
            if getattr(settings, key) and not getattr(settings, owner):
                return f"optimizer.{key}", f"null, since optimizer.{owner} is not set"
        for key in sorted({"lr", "weight_decay"} & {*settings.arguments}):
            return f"optimizer.arguments.{key}", f"left out; set optimizer.{key} instead"
        for key, section in (("factory", "optimizer"), ("scheduler", "scheduler")):
            if getattr(settings, key) and (self.deepspeed or {}).get(section):
                return f"optimizer.{key}", f"null, since DeepSpeed's config has its own {section}"
        return None

    def _model_or_data_conflict(self) -> tuple[str, str] | None:
        model = self.model
        if model.pretrained and model.factory:
            return "model.pretrained", "null, since model.factory provides the model"
        for key in ("arguments", "loss", "predict") if model.is_built_in else ():
            if getattr(model, key):
                return (
                    f"model.{key}",
                    "null, since neither model.pretrained nor model.factory is set",
                )
        if model.is_built_in and self.data.tokenizer:
            return "data.tokenizer", "null, since the built-in GPT reads bytes"
        if model.frozen_dtype == "bf16" and self.precision != "bf16":
            return "model.frozen_dtype", f"fp32, since the precision is {self.precision}"
        if self.data.packing and not (model.pretrained and self.data.path and not model.loss):
            return "data.packing", "false, since it needs model.pretrained, data.path and no loss"
        if not model.is_built_in and model.context == 1:
            return "model.context", "at least 2: one token to read, and one to predict"
        for name, section in (("data", self.data), ("validation", self.validation)):
            if section.path and section.factory:
                return f"{name}.path", f"null, since {name}.factory provides the data"
            if section.arguments and not section.factory:
                return f"{name}.arguments", f"null, since {name}.factory is not set"
        for key in () if self.data.factory else ("collate", "per_rank"):
            if getattr(self.data, key):
                return f"data.{key}", "left out, since data.factory is not set"
        has_path = self.validation.path or self.data.path
        if self.validation.split and (self.validation.factory or not has_path):
            return "validation.split", "null, since there is no folder or Hub name with splits"
        if self.validation.every and not self.validation.has_data:
            return (
                "validation.every",
                "0, since neither validation.path nor validation.factory is set",
            )
        return None

    def _strategy_conflict(self) -> tuple[str, str] | None:
        stage = zero_stage(self.strategy)
        if self.strategy == UNSHARDED:
            return None
        if self.deepspeed is not None and stage is None:
            return "deepspeed", f"null, since the strategy is {self.strategy}"
        if self.optimizer.clip_value and stage is not None:
            return "optimizer.clip_value", "0, since DeepSpeed clips only by norm"
        if self.shard_ranks and self.strategy != "fsdp2":
            return "shard_ranks", "0, since only fsdp2 has hybrid sharding in this trainer"
        if self.offload.optimizer and not stage:
            return (
                "offload.optimizer",
                "false, since only zero1 to zero3 offload it in this trainer",
            )
        if self.offload.parameters and stage != 3:
            return "offload.parameters", "false, since only zero3 offloads them in this trainer"
        return None

    def split_batch(self, world_size: int) -> tuple[int, int]:
        """Return the micro-batch size and accumulation steps that make up the global batch."""
        per_rank, remainder = divmod(self.data.global_batch, world_size)
        if remainder:
            raise UsageError(
                f"data.global_batch is {self.data.global_batch}, which {world_size} ranks "
                f"cannot share equally; use a multiple of {world_size}."
            )
        sizes = range(min(per_rank, self.data.micro_batch), 0, -1)
        micro = next(size for size in sizes if per_rank % size == 0)
        return micro, per_rank // micro


def _updated(defaults: Any, settings: dict[str, Any]) -> Any:
    """Return a section with the values of `settings`, which may hold further sections."""
    sections = {key: each for key, each in vars(defaults).items() if is_dataclass(each)}
    nested = {key: _updated(sections[key], settings[key]) for key in sections.keys() & settings}
    return replace(defaults, **{**settings, **nested})


def zero_stage(strategy: str) -> int | None:
    """Return the ZeRO stage of a strategy such as "zero2", or None if it is not DeepSpeed's."""
    return int(strategy[-1]) if strategy.startswith("zero") else None


def zero_sizes(parameter_count: int) -> dict[str, int]:
    """Return the trainer's defaults for the sizes in `zero_optimization`."""
    # The default buckets take about 2 GB of GPU memory, however small the model is.
    bucket = min(
        parameter_count, max(parameter_count // 32, _MIN_BUCKET_ELEMENTS), _DEFAULT_BUCKET_ELEMENTS
    )
    # DeepSpeed rejects an odd size.
    bucket += bucket % 2
    return {
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "stage3_prefetch_bucket_size": bucket,
        # By default, a model under a billion parameters stays gathered for the whole step.
        "stage3_max_reuse_distance": bucket,
        "stage3_max_live_parameters": 3 * bucket,
        # ZeRO-3 does not shard small parameters by default: a tiny model would never gather.
        "stage3_param_persistence_threshold": 0,
    }
