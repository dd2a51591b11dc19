"""Any engine's checkpoint, read in one process as whole tensors. No code in the files is run."""

from typing import Protocol

from torch import Tensor

from zdoctor.model.job import zero_stage
from zdoctor.train.saved.distcp import DistcpState
from zdoctor.train.saved.zero import ShardedZeroState, StageZeroState
from zdoctor.train.store import Checkpoint


class SavedState(Protocol):
    """Tensors are read when they are asked for, a parameter at a time."""

    names: list[str]
    # None unless the run scaled its loss dynamically.
    loss_scale: float | None

    def weight(self, name: str) -> Tensor:
        """In fp32: the master copy, where the engine keeps one."""

    def optimizer_state(self, name: str) -> dict[str, Tensor]:
        """As torch's optimizer holds it. It is empty before the first update."""


def open_state(checkpoint: Checkpoint) -> SavedState:
    stage = zero_stage(checkpoint.job.strategy)
    if stage is None:
        return DistcpState(checkpoint.path)
    return ShardedZeroState(checkpoint.path, stage) if stage else StageZeroState(checkpoint.path)
