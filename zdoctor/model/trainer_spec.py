"""The settings that a probe passes to a Lightning or Transformers Trainer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from zdoctor.model.object_spec import Call

TITLES = {
    "zdoctor": "the reference trainer",
    "lightning": "Lightning's Trainer",
    "transformers": "the Transformers Trainer",
}
# The adapters validate every this many steps, so that validation and epoch hooks also run.
EPOCH_STEPS = 10


@dataclass(frozen=True)
class TrainerSpec:
    """What an adapter needs, in addition to a `TrainConfig`, to build the user's Trainer."""

    framework: Literal["lightning", "transformers"]
    # The package to import. `lightning` and `pytorch_lightning` reject each other's callbacks.
    package: str
    # Search path for the user's modules: the working directory, then the script's directory
    # and its parents.
    folders: list[str]
    callbacks: list[Call] = field(default_factory=list)
    # Metrics that callbacks monitor. The probe logs the loss under each of these names.
    monitored: list[str] = field(default_factory=list)
    # Whether the real job's checkpoints hold the callbacks' state.
    saves_callbacks: bool = True
    # Trainer arguments that are passed on from the user's setup.
    arguments: dict[str, Any] = field(default_factory=dict)
    # Engine options by strategy name: "ddp", "fsdp1" or "fsdp2".
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The name of the optimizer class that the Lightning module builds.
    optimizer: str = "AdamW"
    # Keys that override the DeepSpeed config generated from the `TrainConfig`.
    deepspeed: dict[str, Any] = field(default_factory=dict)
    # Maps a `TrainConfig` precision to Lightning's name for it, such as "bf16" to "bf16-true".
    precisions: dict[str, str] = field(default_factory=dict)
    # Passed to Lightning's `Trainer.fit` unless it is None.
    weights_only: bool | None = None
