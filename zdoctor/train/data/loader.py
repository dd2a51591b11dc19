"""The data loader interfaces, and a loader that splits samples into each rank's batches."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

from zdoctor.instrument.world import World
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.data.tokens import count_tokens
from zdoctor.train.data.workers import Workers

WeightFn = Callable[[Any], float]


class MicroBatch(NamedTuple):
    """The input of one forward and backward pass on one rank."""

    batch: Any
    # 0 for a dummy batch, which only keeps this rank in the same collectives as the others.
    samples: int
    # The number of tokens or samples that the batch's loss is a mean over.
    weight: float


class LocalBatch(NamedTuple):
    """One rank's part of a global batch, as the micro-batches to accumulate."""

    batches: list[MicroBatch]
    tokens: int = 0
    is_exhausted: bool = False
    # Returns where the global batch's first sample comes from, such as a file and a line.
    locate: Callable[[], str] = str

    @property
    def samples(self) -> int:
        return sum(batch.samples for batch in self.batches)

    @property
    def weight(self) -> float:
        return sum(batch.weight for batch in self.batches)


class BatchLoader(Protocol):
    """A resumable data loader for one rank, as the training loop sees it."""

    def local_batch(self, step: int) -> LocalBatch:
        """Return this rank's part of the global batch for `step`. Steps are read in order."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, for a checkpoint."""

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Resume from `state`. Return a note for the user if that cannot be done exactly."""

    def close(self) -> None:
        """End the loader's workers."""


class SampleSource(Protocol):
    """A file or dataset, read as a sequence of records that can be resumed at any position."""

    name: str
    # Everything that determines the order of the samples. A resume compares it with the saved one.
    order: list[Any]
    # In bytes or samples, if known. A resume compares this too.
    size: int | None

    def read(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        """Yield (next position, record) for one epoch, beginning at the position `start`.

        Every rank reads every record, so expensive work belongs in `batch`.
        """

    def batch(self, records: list[Any]) -> Any:
        """Load and collate `records` into one micro-batch."""

    def locate(self, record: Any) -> str:
        """Say where a record comes from, as exactly as that is known."""


class _Step(NamedTuple):
    """A step whose records have been read, and whose micro-batches may still be in the making."""

    # For each micro-batch, its number of samples and a function that returns it.
    batches: list[tuple[int, Callable[[], Any]]]
    records: list[Any]
    # The epoch and the position in it after this step.
    progress: tuple[int, int]


class StreamLoader:
    """A `BatchLoader` that reads a `SampleSource` in order, epoch after epoch.

    Every rank reads the whole global batch and keeps every `world.size`-th record, unless
    `per_rank` says that the source already differs by rank. The loader ends after `epochs` epochs
    or `limit` samples; 0 means no limit. With `is_training`, it may use loader workers, and reorder
    a step's samples to need less padding.
    """

    def __init__(
        self,
        source: SampleSource,
        config: TrainConfig,
        world: World,
        weight_fn: WeightFn | None,
        per_rank: bool,
        epochs: int,
        limit: int,
        is_training: bool = False,
    ) -> None:
        self._source, self._weight_fn, self._epochs = source, weight_fn, epochs
        self._micro_batch, self._accumulation = config.split_batch(world.size)
        self._rank_slice = slice(None) if per_rank else slice(world.rank, None, world.size)
        readers = world.size if per_rank else 1
        self._records_per_step, self._limit = (
            config.data.global_batch // readers,
            -(-limit // readers) or None,
        )
        self._order, self._seed = [*source.order, readers], [config.seed, world.rank]
        self._length_of = getattr(source, "length_of", None) if is_training else None
        workers = config.data.workers * is_training
        self._workers = Workers(source.batch, workers) if workers else None
        self._steps_ahead = math.ceil(2 * workers / self._accumulation)
        self._dummy_records: list[Any] = []
        self.rewind()

    def rewind(self, epoch: int = 0, position: int = 0) -> None:
        """Restart reading at `position` in `epoch`."""
        self._epoch, self._position = self._consumed = epoch, position
        self._records = islice(self._read(), self._limit)
        self._ahead: deque[_Step | Exception] = deque()

    def local_batch(self, step: int) -> LocalBatch:
        while len(self._ahead) <= self._steps_ahead:
            try:
                self._ahead.append(self._next_step())
            # It must not end the run before the step that it belongs to.
            except Exception as error:
                self._ahead.append(error)
        if isinstance(current := self._ahead.popleft(), Exception):
            raise current
        batches, tokens = [], 0
        for samples, get in current.batches:
            batch = get()
            weight = float(self._weight_fn(batch)) if self._weight_fn and samples else samples
            batches.append(MicroBatch(batch, samples, weight))
            tokens += count_tokens(batch) if samples else 0
        self._consumed, records = current.progress, current.records
        return LocalBatch(batches, tokens, not records, lambda: self._source.locate(records[0]))

    def _next_step(self) -> _Step:
        records = list(islice(self._records, self._records_per_step))
        self._dummy_records = records[:1] or self._dummy_records
        local_records, size = records[self._rank_slice], self._micro_batch
        if self._length_of:
            local_records.sort(key=self._length_of, reverse=True)
        batches: list[tuple[int, Callable[[], Any]]] = []
        for start in range(0, self._accumulation * size, size) if self._dummy_records else ():
            group = local_records[start : start + size]
            used, seed = group or self._dummy_records, [self._epoch, self._position, start]
            if self._workers:
                batches.append((len(group), self._workers.submit(used, [*self._seed, *seed])))
            else:
                batches.append((len(group), partial(self._source.batch, used)))
        return _Step(batches, records, (self._epoch, self._position))

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def state_dict(self) -> dict[str, Any]:
        epoch, position = self._consumed
        return {"epoch": epoch, "place": position, "order": self._order, "size": self._source.size}

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        name = self._source.name
        if state.get("order") != self._order:
            is_same_data = state.get("order", [None])[0] == self._order[0]
            self.rewind(state["epoch"] if is_same_data else 0)
            return f"The order of the samples has changed, so the epoch over {name} restarts."
        self.rewind(state["epoch"], state["place"])
        if state["size"] != self._source.size:
            return f"The size of {name} has changed, so this epoch may repeat or skip samples."
        return None

    def _read(self) -> Iterator[Any]:
        while not self._epochs or self._epoch < self._epochs:
            for position, record in self._source.read(self._epoch, self._position):
                self._position = position
                yield record
            if self._position == 0:
                raise UsageError(f"{self._source.name} has no samples.")
            self._epoch, self._position = self._epoch + 1, 0
