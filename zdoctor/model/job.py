"""The reference trainer's settings. docs/train.md describes each key."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from zdoctor.model.errors import UsageError

FORMAT = 1
STRATEGIES = ("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3")
PRECISIONS = ("fp32", "bf16", "fp16")
# Plain torch in one process: what probes compare the strategies with.
UNSHARDED = "unsharded"


def _setting(default: Any, **limits: Any) -> Any:
    return field(default=default, metadata=limits)


@dataclass(frozen=True)
class ModelSettings:
    layers: int = _setting(2, least=1)
    width: int = _setting(64, least=1)
    heads: int = _setting(4, least=1)
    context: int = _setting(32, least=1)


@dataclass(frozen=True)
class DataSettings:
    path: str | None = None
    global_batch: int = _setting(16, least=1)
    micro_batch: int = _setting(4, least=1)


@dataclass(frozen=True)
class OptimizerSettings:
    lr: float = _setting(3e-3, least=0)
    weight_decay: float = _setting(0.01, least=0)
    warmup_steps: int = _setting(3, least=0)
    clip_norm: float = _setting(1.0, least=0)
    clip_value: float = _setting(0.0, least=0)
    name: str = _setting("adamw", choices=("adamw", "sgd"))
    momentum: float = _setting(0.9, least=0)
    decay: str = _setting("cosine", choices=("cosine", "linear"))


@dataclass(frozen=True)
class CheckpointSettings:
    every: int = _setting(0, least=0)
    keep: int = _setting(2, least=1)


@dataclass(frozen=True)
class OffloadSettings:
    optimizer: bool = False
    parameters: bool = False


@dataclass(frozen=True)
class Job:
    strategy: str = _setting("ddp", choices=STRATEGIES)
    precision: str = _setting("fp32", choices=PRECISIONS)
    steps: int = _setting(30, least=1)
    seed: int = _setting(0, least=0)
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    activation_checkpointing: bool = False
    shard_ranks: int = _setting(0, least=0)
    offload: OffloadSettings = OffloadSettings()

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Job:
        """The inverse of `dataclasses.asdict`. Missing keys take their defaults."""
        defaults = cls()
        values: dict[str, Any] = {
            key: type(getattr(defaults, key))(**value) if isinstance(value, dict) else value
            for key, value in settings.items()
        }
        return cls(**values)

    def conflict(self) -> tuple[str, str] | None:
        """A key that the strategy cannot honour, and what it would have to be."""
        stage = zero_stage(self.strategy)
        if self.strategy == UNSHARDED:
            return None
        if self.optimizer.clip_value and stage is not None:
            return "optimizer.clip_value", "0, since DeepSpeed clips only by norm"
        if self.shard_ranks and self.strategy != "fsdp2":
            return "shard_ranks", "0, since only fsdp2 has hybrid sharding here"
        if self.offload.optimizer and not stage:
            return "offload.optimizer", "false, since only zero1 to zero3 offload it here"
        if self.offload.parameters and stage != 3:
            return "offload.parameters", "false, since only zero3 offloads them here"
        return None

    def split_batch(self, world_size: int) -> tuple[int, int]:
        """The micro-batch size and accumulation steps that give the global batch."""
        share, left_over = divmod(self.data.global_batch, world_size)
        if left_over:
            raise UsageError(
                f"data.global_batch is {self.data.global_batch}, which {world_size} ranks "
                f"cannot share equally; use a multiple of {world_size}."
            )
        sizes = range(min(share, self.data.micro_batch), 0, -1)
        micro = next(size for size in sizes if share % size == 0)
        return micro, share // micro


def zero_stage(strategy: str) -> int | None:
    return int(strategy[-1]) if strategy.startswith("zero") else None
