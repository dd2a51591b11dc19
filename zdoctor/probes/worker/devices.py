"""Test each rank's device, its links to the other ranks, and its access to storage."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.model.train_config import TrainConfig
from zdoctor.train import worker
from zdoctor.train.user_code import UserCode

_MATRIX_SIZE = {"cpu": 128, "cuda": 2048}
_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 23}
_TIMINGS = 5


def check_storage(config: TrainConfig, code: UserCode, world: World, folder: Path) -> None:
    """Report whether this rank sees a file that rank 0 writes to `folder`."""
    emit("phase", name="the storage check")
    emit("storage", is_seen=world.rank not in worker.ranks_without_access(folder, world))


def check_device(config: TrainConfig, code: UserCode, world: World) -> None:
    """Run and time a matmul and several collectives on inputs whose results are known."""
    emit("phase", name="the arithmetic check")
    size, generator = _MATRIX_SIZE[world.device.type], torch.Generator().manual_seed(0)
    # Small integers make every sum exact, in any order and in TF32 too.
    left, right = torch.randint(-3, 4, (2, size, size), generator=generator).float()
    vector = torch.randint(1, 1000, (size, 1), generator=generator)
    on_device = left.to(world.device), right.to(world.device)
    # Verify with Freivalds' algorithm in integers on the host, so no kernel checks itself.
    product = torch.matmul(*on_device).cpu()
    is_integral = torch.equal(product, product.round())
    is_right = torch.equal(product.long() @ vector, left.long() @ (right.long() @ vector))
    seconds = _best_time(lambda: torch.matmul(*on_device), world)
    name = torch.cuda.get_device_name() if world.device.type == "cuda" else None
    emit("product", is_right=is_integral and is_right, seconds=seconds, gpu=name)

    emit("phase", name="the collectives check")
    ones = torch.ones(_ELEMENTS[world.device.type], device=world.device)
    wrong = _wrong_collectives(world)
    seconds = _best_time(lambda: dist.all_reduce(ones.fill_(1)), world)
    wrong += ["a large all_reduce"] * bool((ones != world.size).any())
    # The bus bandwidth, as nccl-tests defines it.
    moved = ones.nbytes * 2 * (world.size - 1) / world.size
    emit("collectives", wrong=wrong, bytes_per_s=moved / seconds)


def _wrong_collectives(world: World) -> list[str]:
    """Return the names of the collectives that give a wrong result on this rank."""

    def input_of(rank: int) -> torch.Tensor:
        rows = torch.arange(world.size * 64.0, device=world.device).view(world.size, 64)
        return rows % 251 + rank

    all_inputs = torch.stack([input_of(each) for each in range(world.size)])
    summed, sent = input_of(world.rank), input_of(world.rank)
    gathered, scattered = torch.zeros_like(all_inputs), torch.zeros_like(summed[0])
    dist.all_reduce(summed)
    dist.broadcast(sent, world.size - 1)
    dist.all_gather(list(gathered), input_of(world.rank))
    dist.reduce_scatter(scattered, list(input_of(world.rank)))
    results = {
        "all_reduce": (summed, all_inputs.sum(0)),
        "broadcast": (sent, all_inputs[-1]),
        "all_gather": (gathered, all_inputs),
        "reduce_scatter": (scattered, all_inputs.sum(0)[world.rank]),
    }
    return [name for name, (found, right) in results.items() if not torch.equal(found, right)]


def _best_time(work: Callable[[], object], world: World) -> float:
    times = []
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        work()
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)
