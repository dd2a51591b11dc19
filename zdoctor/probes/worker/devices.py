"""Test each rank's device by itself: its arithmetic, its speed and its memory."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.model.train_config import TrainConfig
from zdoctor.probes.worker import links
from zdoctor.train.user_code import UserCode

_MATRIX_SIZE = {"cpu": 128, "cuda": 2048}
_TIMINGS = 5
_MEMORY_SHARE = 0.9
# With less of its memory free, a GPU is someone else's, whose job must not run out.
_LEAST_FREE_SHARE = 0.8
_CHUNK_ELEMENTS = 1 << 25
_LOAD_S = 1.0


def check_machine(config: TrainConfig, code: UserCode, world: World, is_shared: bool) -> None:
    """Test the devices of a single machine, and the collectives between them."""
    _check_device(world.device, tests_memory=not is_shared)
    links.check_collectives(world)


def check_alone(kind: str) -> None:
    """Test this rank's device, without a process group."""
    emit("phase", name="starting the device")
    _check_device(World.join(kind, None).device, tests_memory=True)


def _check_device(device: torch.device, tests_memory: bool) -> None:
    emit("phase", name="the arithmetic check")
    size, generator = _MATRIX_SIZE[device.type], torch.Generator().manual_seed(0)
    # Small integers make every sum exact, in any order and in TF32 too.
    left, right = torch.randint(-3, 4, (2, size, size), generator=generator).float()
    vector = torch.randint(1, 1000, (size, 1), generator=generator)
    on_device = left.to(device), right.to(device)
    # Verify with Freivalds' algorithm in integers on the host, so no kernel checks itself.
    product = torch.matmul(*on_device).cpu()
    is_integral = torch.equal(product, product.round())
    is_right = torch.equal(product.long() @ vector, left.long() @ (right.long() @ vector))
    seconds = min(links.timed(lambda: torch.matmul(*on_device), device) for _ in range(_TIMINGS))
    name = torch.cuda.get_device_name() if device.type == "cuda" else None
    emit("product", is_right=is_integral and is_right, seconds=seconds, gpu=name)
    if device.type == "cuda" and tests_memory:
        emit("phase", name="the memory check")
        free, total = torch.cuda.mem_get_info()
        size = int(free * _MEMORY_SHARE) if free >= total * _LEAST_FREE_SHARE else 0
        tested, wrong = check_memory(device, size, lambda: torch.matmul(*on_device))
        emit("memory-test", tested=tested, total=total, wrong=wrong)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def check_memory(device: torch.device, size: int, load: Callable[[], object]) -> tuple[int, int]:
    """Fill up to `size` bytes, and read them back after the device has been kept busy with `load`.

    Return the bytes that were tested and the number of wrong words. Every bit is tested both ways.
    """
    chunk_bytes = 4 * (elements := min(_CHUNK_ELEMENTS, size // 32))
    # Each word differs from its neighbours and from those of other chunks, so that a write to the
    # wrong address shows.
    pattern = torch.arange(elements, dtype=torch.int32, device=device).mul_(-1640531535)
    # The pattern and the comparison take the room of a few chunks.
    chunks = [torch.empty_like(pattern) for _ in range(size // chunk_bytes - 4 if size else 0)]
    wrong = 0
    for flip in (0, -1) if chunks else ():
        for number, chunk in enumerate(chunks):
            torch.bitwise_xor(pattern, number ^ flip, out=chunk)
        until = time.monotonic() + _LOAD_S / 2
        while time.monotonic() < until:
            links.timed(lambda: [load() for _ in range(_TIMINGS)], device)
        for number, chunk in enumerate(chunks):
            wrong += int(chunk.bitwise_xor_(number ^ flip).ne(pattern).count_nonzero())
    return chunk_bytes * len(chunks), wrong
