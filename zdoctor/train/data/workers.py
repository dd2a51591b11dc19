"""Builds micro-batches ahead of the training loop, in processes that a rank forks."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from zdoctor.instrument import randomness

Build = Callable[[list[Any]], Any]
_build: Build


class Workers:
    """A pool of processes that call `build`.

    torch's DataLoader seeds each worker once, so a resume would repeat its random augmentations.
    Here each micro-batch has its own seed.
    """

    def __init__(self, build: Build, count: int) -> None:
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, _start, (build,))

    def submit(self, records: list[Any], seed: list[int]) -> Callable[[], Any]:
        """Start building a micro-batch, and return a function that waits for it."""
        return self._pool.submit(_call, records, seed).result

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _start(build: Build) -> None:
    global _build
    _build = build
    torch.set_num_threads(1)


def _call(records: list[Any], seed: list[int]) -> Any:
    randomness.seed(*seed)
    return _build(records)
