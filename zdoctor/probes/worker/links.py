"""Test the collectives of a group of ranks: their results, their speed and their transport."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.probes import transport

_MESSAGE_BYTES = {
    "cpu": (4 << 10, 256 << 10, 4 << 20),
    "cuda": (4 << 10, 256 << 10, 4 << 20, 32 << 20, 256 << 20),
}
_TIMINGS = 5
# After a message that takes this long, it is not repeated and no larger one is sent.
_SLOW_S = 0.25


def check_group(kind: str, members: list[int], rendezvous: str) -> None:
    """Form a process group of only these ranks, and test it."""
    emit("phase", name="rendezvous")
    world = World.join(kind, rendezvous, members)
    check_collectives(world)
    world.leave()


def check_collectives(world: World) -> None:
    emit("phase", name="the collectives check")
    _report_transport(world)
    wrong, sweep = _wrong_collectives(world), []
    for size in _MESSAGE_BYTES[world.device.type]:
        ones = torch.empty(size // 4, device=world.device)
        seconds = _all_reduce_seconds(ones, world)
        wrong += ["a large all_reduce"] * bool((ones != world.size).any())
        # The bus bandwidth, as nccl-tests defines it.
        sweep.append((size, size * 2 * (world.size - 1) / world.size / seconds))
        if seconds > _SLOW_S:
            break
    rate = max(rate for _, rate in sweep)
    emit("collectives", wrong=[*dict.fromkeys(wrong)], bytes_per_s=rate, sweep=sweep)


def timed(work: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _all_reduce_seconds(ones: torch.Tensor, world: World) -> float:
    """Return the best of a few timings, each that of the slowest rank. All ranks get the same."""
    times: list[float] = []
    # The first may have to set up connections, so there are at least two.
    while len(times) < 2 or (len(times) < _TIMINGS and min(times) <= _SLOW_S):
        timed(lambda: ones.fill_(1), world.device)
        seconds = torch.tensor(timed(lambda: dist.all_reduce(ones), world.device))
        dist.all_reduce(seconds := seconds.to(world.device), dist.ReduceOp.MAX)
        times.append(seconds.item())
    return min(times)


def _wrong_collectives(world: World) -> list[str]:
    """Return the names of the collectives that give a wrong result on this rank."""
    rows = torch.arange(world.size * 64.0, device=world.device).view(world.size, 64) % 251
    # They are small, so that the sums are exact for any number of ranks.
    offsets = torch.arange(world.size, device=world.device) % 97
    own, total = rows + offsets[world.rank], rows * world.size + offsets.sum()
    summed, sent = own.clone(), own.clone()
    gathered, scattered = torch.zeros_like(rows), torch.zeros_like(rows[0])
    dist.all_reduce(summed)
    dist.broadcast(sent, world.size - 1)
    dist.all_gather(list(gathered), own[world.rank])
    dist.reduce_scatter(scattered, list(own))
    results = {
        "all_reduce": (summed, total),
        "broadcast": (sent, rows + offsets[-1]),
        "all_gather": (gathered, rows + offsets[:, None]),
        "reduce_scatter": (scattered, total[world.rank]),
    }
    return [name for name, (found, right) in results.items() if not torch.equal(found, right)]


def _report_transport(world: World) -> None:
    if world.device.type == "cpu":
        emit("transport", **transport.of_gloo(os.environ)._asdict())
        return
    log = ""
    with contextlib.suppress(KeyError, OSError):
        path = os.environ["NCCL_DEBUG_FILE"].replace("%p", str(os.getpid()))
        log = Path(path).read_text(errors="replace")
    uuid = str(getattr(torch.cuda.get_device_properties(world.device), "uuid", ""))
    emit("transport", **transport.of_nccl(log, os.environ, uuid)._asdict())
