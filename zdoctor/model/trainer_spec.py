"""What a probe's run through Lightning or Transformers needs, beyond its `Job`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from zdoctor.model.object_spec import Call

TITLES = {
    "zdoctor": "the reference trainer",
    "lightning": "Lightning's Trainer",
    "transformers": "the Transformers Trainer",
}
# The drivers validate this often, so that the callbacks' other hooks are called too.
EPOCH_STEPS = 10


@dataclass(frozen=True)
class TrainerSpec:
    framework: Literal["lightning", "transformers"]
    # Lightning has two names, and the callbacks of one are refused by the other.
    package: str
    # Where the user's modules are looked for: the working directory, the script's, those above.
    folders: list[str]
    callbacks: list[Call] = field(default_factory=list)
    # Metrics that callbacks wait for. Each is given the loss.
    monitored: list[str] = field(default_factory=list)
    # Whether the real job's checkpoints hold the callbacks' state.
    saves_callbacks: bool = True
    arguments: dict[str, Any] = field(default_factory=dict)
    # The options of each engine: "ddp", "fsdp1" or "fsdp2".
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The class that the code builds, and what the DeepSpeed config has beyond the job's settings.
    optimizer: str = "AdamW"
    deepspeed: dict[str, Any] = field(default_factory=dict)
    # Lightning's name for the precision, by the job's name for it.
    precisions: dict[str, str] = field(default_factory=dict)
    weights_only: bool | None = None
