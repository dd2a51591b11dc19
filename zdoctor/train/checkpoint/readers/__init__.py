"""Any engine's checkpoint, read in one process as whole tensors. No code in the files is run."""

from torch import Tensor

from zdoctor.model.train_config import zero_stage
from zdoctor.train.checkpoint.layout import Layout
from zdoctor.train.checkpoint.readers.distcp import DistcpState
from zdoctor.train.checkpoint.readers.zero import ShardedZeroState, StageZeroState
from zdoctor.train.checkpoint.run_dir import Checkpoint


class SavedState:
    """Tensors are read when they are asked for, a parameter at a time."""

    def __init__(
        self, files: DistcpState | ShardedZeroState | StageZeroState, layout: Layout | None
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
        first = self.tied.get(name, name)
        names = [first, *(other for other, its_first in self.tied.items() if its_first == first)]
        return next(filter(None, map(self._files.optimizer_state, names)), {})


def open_state(checkpoint: Checkpoint) -> SavedState:
    folder, stage = checkpoint.path, zero_stage(checkpoint.job.strategy)
    layout = Layout.read(folder)
    if stage is None:
        return SavedState(DistcpState(folder), layout)
    files = ShardedZeroState(folder, stage) if stage else StageZeroState(folder, layout)
    return SavedState(files, layout)
