"""Any engine's checkpoint, read in one process as whole tensors. No code in the files is run."""

from torch import Tensor

from zdoctor.model.train_config import zero_stage
from zdoctor.train.checkpoint.layout import ModelLayout
from zdoctor.train.checkpoint.readers.distcp import DistcpState
from zdoctor.train.checkpoint.readers.zero import ShardedZeroState, UnshardedZeroState
from zdoctor.train.checkpoint.run_dir import Checkpoint


class SavedState:
    """Tensors are read when they are asked for, a parameter at a time."""

    def __init__(
        self, files: DistcpState | ShardedZeroState | UnshardedZeroState, layout: ModelLayout | None
    ) -> None:
        self._files = files
        self.names = list(layout.shapes) if layout else files.names
        self.tied = layout.tied if layout else {}
        # None unless the run scaled its loss dynamically.
        self.loss_scale = files.loss_scale

    def weight(self, name: str) -> Tensor:
        """A parameter is in fp32: the master copy, where the engine keeps one."""
        weight = self._files.weight(self.tied.get(name, name))
        return weight.float() if weight.is_floating_point() and weight.itemsize < 4 else weight

    def optimizer_state(self, name: str) -> dict[str, Tensor]:
        """As torch's optimizer holds it. It is empty before the parameter's first update."""
        canonical = self.tied.get(name, name)
        names = [canonical, *(alias for alias, target in self.tied.items() if target == canonical)]
        return next(filter(None, map(self._files.optimizer_state, names)), {})


def open_state(checkpoint: Checkpoint) -> SavedState:
    folder, stage = checkpoint.path, zero_stage(checkpoint.config.strategy)
    layout = ModelLayout.read(folder)
    if stage is None:
        return SavedState(DistcpState(folder), layout)
    files = ShardedZeroState(folder, stage) if stage else UnshardedZeroState(folder, layout)
    return SavedState(files, layout)
