"""The memory of one simulated GPU, counted by part and by phase."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.estimation.allocator import Block, CachingAllocator, rounded
from zdoctor.estimation.trace import Segment
from zdoctor.model.estimate import PARTS, GpuPhase

_MAIN_STREAM = "compute"


class Tensor(NamedTuple):
    """One allocation."""

    size: int
    part: str
    block: Block | None


class Device:
    """Counts allocations. Without an allocator it is much faster, and reserves nothing."""

    def __init__(self, allocator: CachingAllocator | None) -> None:
        self._allocator = allocator
        # What the job is doing, such as "the backward pass".
        self.moment = ""
        self._parts = dict.fromkeys(PARTS, 0)
        self._allocated = self._reserved = 0
        self._peak = 0, "", self._parts.copy()
        self._blocks: dict[int, Block] = {}

    def allocate(self, size: int, part: str = "other", stream: str = _MAIN_STREAM) -> Tensor:
        size = rounded(size)
        block = self._allocator.allocate(size, stream) if self._allocator and size else None
        self._add(part, size, size)
        return Tensor(size, part, block)

    def free(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor:
                self._add(tensor.part, 0, -tensor.size)
                if self._allocator and tensor.block:
                    self._allocator.free(tensor.block)

    def free_late(self, tensor: Tensor) -> Tensor:
        """Stop counting a tensor that another stream still reads, and return it for `free`."""
        self._add(tensor.part, 0, -tensor.size)
        return tensor._replace(size=0)

    def temporary(self, *sizes: int, part: str = "other", stream: str = _MAIN_STREAM) -> None:
        """Allocate tensors that exist together, and free them again."""
        self.free(*[self.allocate(size, part, stream) for size in sizes])

    def replay(self, segment: Segment, sizes: list[int]) -> None:
        self._add("activations", segment.rise, segment.change)
        if allocator := self._allocator:
            for event in segment.events:
                if event > 0:
                    self._blocks[event] = allocator.allocate(sizes[event], _MAIN_STREAM)
                else:
                    allocator.free(self._blocks.pop(-event))

    def empty_cache(self) -> None:
        if self._allocator:
            self._reserved = max(self._reserved, self._allocator.reserved)
            self._allocator.empty_cache()

    def end_phase(self, name: str) -> GpuPhase:
        """Return the peaks since the last call."""
        allocated, moment, parts = self._peak
        reserved = max(self._reserved, self._allocator.reserved) if self._allocator else allocated
        self._peak, self._reserved = (self._allocated, "", self._parts.copy()), 0
        return GpuPhase(name, allocated, reserved, parts, moment)

    def _add(self, part: str, rise: int, change: int) -> None:
        if self._allocated + rise > self._peak[0]:
            parts = self._parts | {part: self._parts[part] + rise}
            self._peak = self._allocated + rise, self.moment, parts
        self._allocated += change
        self._parts[part] += change
