"""The process group as one rank sees it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
Table = list[list[float]]


@dataclass(frozen=True)
class World:
    """This rank's number, device and process group, with collectives for small values."""

    rank: int
    size: int
    device: torch.device
    store: dist.Store | None = None
    # On GPUs, a gloo group for the methods below, so that they never wait for queued GPU work.
    hosts: dist.ProcessGroup | None = None

    @classmethod
    def join(cls, device_kind: str, rendezvous: str | None) -> World:
        """Initialize the process group from `RANK`, `WORLD_SIZE` and `LOCAL_RANK`.

        `rendezvous` is the path of a file store, or "env://". If it is None, no group is created.
        """
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device = torch.device("cpu")
        if on_gpu := device_kind == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if rendezvous is None:
            return cls(rank, size, device)
        store: dist.Store
        if rendezvous == "env://":
            # torchrun's store survives a restart with its old keys, so use a new prefix.
            store = next(dist.rendezvous(rendezvous))[0]
            prefix = f"zdoctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            store = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/joins/{rank}', 1)}", store)
        else:
            store = dist.FileStore(rendezvous, size)
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        if on_gpu:
            # Until NCCL has been used, a barrier guesses the device from the rank.
            dist.all_reduce(torch.zeros(1, device=device))
        return cls(rank, size, device, store, dist.new_group(backend="gloo") if on_gpu else None)

    def gather(self, *numbers: float) -> Table:
        """Return one list per argument, with its value on each rank. All ranks must call this."""
        return self.start_gather(*numbers)()

    def start_gather(self, *numbers: float) -> Callable[[], Table]:
        """Start a `gather` without blocking, and return a function that waits for its result."""
        if self.size == 1:
            return lambda: [[float(number)] for number in numbers]
        sent = torch.tensor([numbers] * self.size, dtype=torch.float64)
        received = torch.empty_like(sent)
        # All-to-all takes one round of messages; gloo's all-reduce and all-gather use a ring.
        work = dist.all_to_all_single(received, sent, group=self.hosts, async_op=True)

        def finish() -> Table:
            work.wait()
            return [list(column) for column in zip(*received.tolist(), strict=True)]

        return finish

    def collect(self, item: T) -> list[T]:
        """Return the picklable `item` of every rank, in rank order. All ranks must call this."""
        items: list[Any] = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, group=self.hosts)
        return items

    def barrier(self) -> None:
        self.gather(0)

    def leave(self) -> None:
        """Wait until no rank is in a collective, so that closing this rank's sockets fails no peer.

        The process group is not destroyed before the process exits: gloo's destructor can deadlock
        by joining a worker thread that is waiting for the GIL.
        """
        if self.store is None:
            return
        self.store.set(f"left/{self.rank}", "")
        self.store.wait([f"left/{rank}" for rank in range(self.size)])
        # Rank 0 may host the store, so it must exit last.
        self.store.set(f"gone/{self.rank}", "")
        if self.rank == 0:
            self.store.wait([f"gone/{rank}" for rank in range(self.size)])
