"""This rank's place among the others."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    store: dist.Store | None

    @classmethod
    def join(cls, device_kind: str, rendezvous: str | None) -> World:
        """Meet the other ranks through the file `rendezvous`. Without one, stand alone."""
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        on_gpu = device_kind == "cuda"
        device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
        if on_gpu:
            torch.cuda.set_device(device)
        store = None
        if rendezvous is not None:
            store = dist.FileStore(rendezvous, size)
            backend = "nccl" if on_gpu else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        return cls(rank, size, device, store)

    def gather(self, *numbers: torch.Tensor | float) -> list[list[float]]:
        """For each number, every rank's, in rank order. All ranks must call this."""
        table = torch.zeros(len(numbers), self.size, device=self.device)
        for row, number in zip(table, numbers, strict=True):
            row[self.rank].fill_(number)
        if self.size > 1:
            dist.all_reduce(table)
        return table.tolist()

    def barrier(self) -> None:
        self.gather(0)

    def leave(self) -> None:
        """Wait until no rank is in a collective, so that closing our sockets fails no peer.

        The process group is left for the end of the process to clear: gloo's destructor can
        deadlock, joining a worker thread that is waiting for the GIL.
        """
        if self.store is not None:
            self.store.set(f"left/{self.rank}", "")
            self.store.wait([f"left/{rank}" for rank in range(self.size)])
