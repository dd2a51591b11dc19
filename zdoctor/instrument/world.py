"""This rank's place among the others."""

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
    rank: int
    size: int
    device: torch.device
    store: dist.Store | None = None
    # The trainer's own exchanges go over gloo, so that none of them waits for a GPU.
    hosts: dist.ProcessGroup | None = None

    @classmethod
    def join(cls, device_kind: str, rendezvous: str | None) -> World:
        """`rendezvous` is a file, or `env://`. Without one, this rank stands alone."""
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device = torch.device("cpu")
        if on_gpu := device_kind == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if rendezvous is None:
            return cls(rank, size, device)
        store: dist.Store
        if rendezvous == "env://":
            # torchrun's store outlives each set of ranks, and still has their keys.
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
        """For each number, every rank's, in rank order. All ranks must call this."""
        return self.start_gather(*numbers)()

    def start_gather(self, *numbers: float) -> Callable[[], Table]:
        """Returns at once, with the function that waits for the result."""
        if self.size == 1:
            return lambda: [[float(number)] for number in numbers]
        sent = torch.tensor([numbers] * self.size, dtype=torch.float64)
        received = torch.empty_like(sent)
        # One round of messages, where gloo's all-reduce and all-gather go round a ring.
        work = dist.all_to_all_single(received, sent, group=self.hosts, async_op=True)

        def finish() -> Table:
            work.wait()
            return [list(column) for column in zip(*received.tolist(), strict=True)]

        return finish

    def collect(self, item: T) -> list[T]:
        """Every rank's item, in rank order. All ranks must call this."""
        items: list[Any] = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, group=self.hosts)
        return items

    def barrier(self) -> None:
        self.gather(0)

    def leave(self) -> None:
        """Wait until no rank is in a collective, so that closing our sockets fails no peer.

        The process group is left for the end of the process to clear: gloo's destructor can
        deadlock, joining a worker thread that is waiting for the GIL.
        """
        if self.store is None:
            return
        self.store.set(f"left/{self.rank}", "")
        self.store.wait([f"left/{rank}" for rank in range(self.size)])
        # Rank 0 may be the one that serves the store.
        self.store.set(f"gone/{self.rank}", "")
        if self.rank == 0:
            self.store.wait([f"gone/{rank}" for rank in range(self.size)])
