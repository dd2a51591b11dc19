"""Adapts the user's map-style or iterable dataset to `SampleSource`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

from zdoctor.instrument import randomness
from zdoctor.model.errors import UsageError
from zdoctor.train.data.loader import SampleSource

Collate = Callable[[list[Any]], Any]
_END = object()


def open_dataset(
    name: str, build: Callable[[], Any], collate: Collate | None, seed: list[int], shuffle: bool
) -> SampleSource:
    """Create a dataset by calling `build`, and return it as a source of samples."""

    def build_seeded() -> Any:
        """Seed first, so that random data or a random split is the same on every rank."""
        with randomness.preserved():
            randomness.seed(*seed)
            return build()

    dataset, collate = build_seeded(), collate or default_collate
    is_map_style = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, DataLoader | Mapping | str) or not (
        is_map_style or isinstance(dataset, Iterable)
    ):
        raise UsageError(f"{name} returned a {type(dataset).__name__}, not a dataset of samples.")
    if is_map_style and not isinstance(dataset, IterableDataset):
        return _MapStyleSource(name, dataset, collate, seed if shuffle else None)
    # An iterator is exhausted after one epoch, so it is built again for each.
    return _IterableSource(
        name, build_seeded if isinstance(dataset, Iterator) else lambda: dataset, collate, seed
    )


class _MapStyleSource:
    """A dataset with a length and indexing. A record is an epoch and an index to fetch later."""

    def __init__(self, name: str, dataset: Any, collate: Collate, seed: list[int] | None) -> None:
        self.name, self.order = name, [name, seed]
        self.size: int | None = len(dataset)
        self._dataset, self._collate, self._seed = dataset, collate, seed
        self._epoch = 0

    def length_of(self, record: Any) -> int:
        return self._dataset.length_of(record[1]) if hasattr(self._dataset, "length_of") else 0

    def locate(self, record: Any) -> str:
        return f"{self.name}[{record[1]}]"

    def read(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        _set_epoch(self._dataset, epoch)
        self._epoch = epoch
        order: Any = range(len(self._dataset))
        if self._seed:
            order = np.random.default_rng([*self._seed, epoch]).permutation(len(order))
        return enumerate(((epoch, int(index)) for index in order[start:]), start + 1)

    def batch(self, records: list[Any]) -> Any:
        # A loader worker has its own copy of the dataset, so each record says its epoch.
        samples = []
        for epoch, index in records:
            if epoch != self._epoch:
                _set_epoch(self._dataset, epoch)
                self._epoch = epoch
            samples.append(self._dataset[index])
        return self._collate(samples)


class _IterableSource:
    """A dataset that can only be iterated. Its records are the samples themselves.

    It runs with a random state of its own, so that every rank and every resume sees one order.
    """

    def __init__(
        self, name: str, get_dataset: Callable[[], Iterable[Any]], collate: Collate, seed: list[int]
    ) -> None:
        self.name, self.order = name, [name, seed]
        self.size: int | None = None
        self._get_dataset, self._collate, self._seed = get_dataset, collate, seed

    def locate(self, record: Any) -> str:
        return self.name

    def read(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        dataset = self._get_dataset()
        with randomness.preserved():
            randomness.seed(*self._seed, epoch, 1)
            _set_epoch(dataset, epoch)
            samples = iter(dataset)
            for _ in range(start):
                next(samples, None)
            state = randomness.capture()
        for position in count(start + 1):
            with randomness.preserved():
                randomness.restore(state)
                sample, state = next(samples, _END), randomness.capture()
            if sample is _END:
                return
            yield position, sample

    def batch(self, records: list[Any]) -> Any:
        return self._collate(records)


def _set_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
