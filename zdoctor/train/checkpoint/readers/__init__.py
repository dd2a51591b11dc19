"""Reads any engine's checkpoint as full tensors in one process, and runs no code from it."""

from torch import Tensor

from zdoctor.instrument.world import World
from zdoctor.model.train_config import zero_stage
from zdoctor.train.checkpoint.layout import ModelLayout
from zdoctor.train.checkpoint.readers.broadcast import BroadcastState
from zdoctor.train.checkpoint.readers.distcp import DistcpState
from zdoctor.train.checkpoint.readers.zero import ShardedZeroState, UnshardedZeroState
from zdoctor.train.checkpoint.run_dir import Checkpoint

_Files = DistcpState | ShardedZeroState | UnshardedZeroState


class SavedState:
    """A checkpoint's weights and optimizer state, read lazily, one parameter at a time."""

    def __init__(self, files: _Files | BroadcastState, layout: ModelLayout | None) -> None:
        self._files = files
        self.left_out = set(layout.left_out if layout else ())
        self.names = [n for n in layout.shapes if n not in self.left_out] if layout else files.names
        self.tied = layout.tied if layout else {}
        # None unless the run used dynamic loss scaling.
        self.loss_scale = files.loss_scale

    def weight(self, name: str) -> Tensor:
        """Return a full tensor, with floats in at least fp32: the master copy, if there is one."""
        weight = self._files.weight(self.tied.get(name, name))
        return weight.float() if weight.is_floating_point() and weight.itemsize < 4 else weight

    def optimizer_state(self, name: str) -> dict[str, Tensor]:
        """Return a parameter's state in torch.optim's form. It is empty until the first update."""
        canonical = self.tied.get(name, name)
        names = [canonical, *(alias for alias, target in self.tied.items() if target == canonical)]
        return next(filter(None, map(self._files.optimizer_state, names)), {})


def open_state(checkpoint: Checkpoint, world: World | None = None) -> SavedState:
    """Open `checkpoint` with the reader for the engine that saved it.

    With a `world`, only rank 0 reads, and all ranks must ask for the same tensors in one order.
    """
    folder, stage = checkpoint.path, zero_stage(checkpoint.config.strategy)
    layout = ModelLayout.read(folder)

    def open_files() -> _Files:
        if stage is None:
            return DistcpState(folder)
        return ShardedZeroState(folder, stage) if stage else UnshardedZeroState(folder, layout)

    if world and world.size > 1:
        return SavedState(BroadcastState(open_files, world), layout)
    return SavedState(open_files(), layout)
