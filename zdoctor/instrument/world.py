"""The process group as one rank sees it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zdoctor.launch import network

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
    def join(cls, device_kind: str, rendezvous: str | None, members: Sequence[int] = ()) -> World:
        """Initialize the process group from `RANK`, `WORLD_SIZE` and `LOCAL_RANK`.

        `rendezvous` is the path of a file store, "env://", or "tcp://" and a prefix for the keys in
        a store that already runs at `MASTER_ADDR`. If it is None, no group is created. `members`
        are the ranks of a smaller group, in which they get new numbers.
        """
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if members:
            rank, size = members.index(rank), len(members)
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
        elif rendezvous.startswith("tcp://"):
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = dist.PrefixStore(rendezvous, dist.TCPStore(address, port))
        else:
            store = dist.FileStore(rendezvous, size)
        if "://" in rendezvous:
            _choose_gloo_interface(store, size)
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


def _choose_gloo_interface(store: dist.Store, size: int) -> None:
    """Make gloo use the interface that reaches the master, unless the user has chosen one.

    gloo would take the address of the node's own name, which is often that of loopback. For the
    same reason, the master's node may have to learn the master's address from another node.
    """
    if address := network.resolve(os.environ["MASTER_ADDR"]):
        store.set("master/address", address)
    if store.add("master/resolved", 1) == size:
        store.set("master/ready", "")
    store.wait(["master/ready"])
    if not address and store.check(["master/address"]):
        address = store.get("master/address").decode()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    if interface := network.interface_to(address) if address else loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
