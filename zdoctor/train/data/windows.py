"""The built-in GPT's default data: random windows of a text's bytes."""

from typing import Any

import numpy as np
import torch

from zdoctor.model.train_config import TrainConfig
from zdoctor.train.data.loader import LocalBatch, MicroBatch
from zdoctor.train.text_files import text_path


class RandomWindowLoader:
    """A `BatchLoader` of random byte windows from the training text.

    A batch depends only on the seed and the step, so there is no state to save.
    """

    def __init__(self, config: TrainConfig, rank: int, world_size: int) -> None:
        self._config = config
        self._rank = rank
        self._world_size = world_size
        self._micro_batch, _ = config.split_batch(world_size)
        self._text = np.memmap(text_path(config), dtype=np.uint8, mode="r")

    def micro_batches(self, step: int) -> list[torch.Tensor]:
        """Return this rank's micro-batches for `step`."""
        context = self._config.model.context
        random = np.random.default_rng([self._config.seed, step])
        starts = random.integers(len(self._text) - context, size=self._config.data.global_batch)
        local_starts = starts[self._rank :: self._world_size]
        windows = self._text[local_starts[:, None] + np.arange(context + 1)]
        return list(torch.from_numpy(windows.astype(np.int64)).split(self._micro_batch))

    def local_batch(self, step: int) -> LocalBatch:
        context = self._config.model.context
        batches = [MicroBatch(b, len(b), len(b) * context) for b in self.micro_batches(step)]
        return LocalBatch(batches, tokens=sum(int(batch.weight) for batch in batches))

    def close(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        return None
