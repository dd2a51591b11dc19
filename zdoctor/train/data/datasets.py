"""A user's own dataset: one with a length and items, or one that can only be iterated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

from zdoctor.instrument import randomness
from zdoctor.model.errors import UsageError
from zdoctor.train.data.loader import Source

Collate = Callable[[list[Any]], Any]
_END = object()


def open_dataset(
    name: str, make: Callable[[], Any], collate: Collate | None, seed: list[int], shuffles: bool
) -> Source:
    def make_alike() -> Any:
        """Random data, or a random split, must come out the same on every rank."""
        with randomness.undisturbed():
            randomness.seed(*seed)
            return make()

    dataset, collate = make_alike(), collate or default_collate
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, DataLoader | Mapping | str) or not (
        is_indexed or isinstance(dataset, Iterable)
    ):
        raise UsageError(f"{name} gave a {type(dataset).__name__}, not a dataset of samples.")
    if is_indexed and not isinstance(dataset, IterableDataset):
        return _Indexed(name, dataset, collate, seed if shuffles else None)
    # An iterator is spent after one pass.
    return _Iterated(
        name, make_alike if isinstance(dataset, Iterator) else lambda: dataset, collate, seed
    )


class _Indexed:
    def __init__(self, name: str, dataset: Any, collate: Collate, seed: list[int] | None) -> None:
        self.name, self.order = name, [name, seed]
        self.size: int | None = len(dataset)
        self._dataset, self._collate, self._seed = dataset, collate, seed

    def read(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        _set_epoch(self._dataset, epoch)
        order: Any = range(len(self._dataset))
        if self._seed:
            order = np.random.default_rng([*self._seed, epoch]).permutation(len(order))
        return enumerate(map(int, order[start:]), start + 1)

    def batch(self, records: list[Any]) -> Any:
        return self._collate([self._dataset[index] for index in records])


class _Iterated:
    """It runs on random generators of its own, so that every rank, and a resume, sees one order."""

    def __init__(
        self, name: str, get: Callable[[], Iterable[Any]], collate: Collate, seed: list[int]
    ) -> None:
        self.name, self.order = name, [name, seed]
        self.size: int | None = None
        self._get, self._collate, self._seed = get, collate, seed

    def read(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        dataset = self._get()
        with randomness.undisturbed():
            randomness.seed(*self._seed, epoch, 1)
            _set_epoch(dataset, epoch)
            samples = iter(dataset)
            for _ in range(start):
                next(samples, None)
            state = randomness.capture()
        for place in count(start + 1):
            with randomness.undisturbed():
                randomness.restore(state)
                sample, state = next(samples, _END), randomness.capture()
            if sample is _END:
                return
            yield place, sample

    def batch(self, records: list[Any]) -> Any:
        return self._collate(records)


def _set_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
