"""A model of torch's CUDA caching allocator, which says how much memory is reserved."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict

_MIB = 1 << 20
# The constants of c10/cuda/CUDACachingAllocator.cpp.
_MIN_BLOCK, _SMALL_SIZE, _SMALL_SEGMENT = 512, _MIB, 2 * _MIB
_MIN_LARGE_SIZE, _LARGE_SEGMENT, _LARGE_ROUNDING = 10 * _MIB, 20 * _MIB, 2 * _MIB
# A block's address, its size, and its pool: the stream, and whether it holds small blocks.
Block = tuple[int, int, tuple[str, bool]]


def rounded(size: int, step: int = _MIN_BLOCK) -> int:
    return -(-size // step) * step


class CachingAllocator:
    """Serves each request from the smallest free block of its pool, or else from a new segment."""

    def __init__(self) -> None:
        self.reserved = 0
        # The size and address of each pool's free blocks, in order.
        self._pools: dict[tuple[str, bool], list[tuple[int, int]]] = defaultdict(list)
        # The size of each free block by its address, and its address by its end.
        self._free_at: dict[int, int] = {}
        self._free_until: dict[int, int] = {}
        self._segments: set[tuple[int, int]] = set()
        self._next_address = 0

    def allocate(self, size: int, stream: str) -> Block:
        is_small = size <= _SMALL_SIZE
        pool = self._pools[stream, is_small]
        if (index := bisect_left(pool, (size, 0))) < len(pool):
            whole, address = pool.pop(index)
            del self._free_at[address], self._free_until[address + whole]
        else:
            whole, address = self._new_segment(size)
        if whole - size < (_MIN_BLOCK if is_small else _SMALL_SIZE + 1):
            return address, whole, (stream, is_small)
        self._add(pool, address + size, whole - size)
        return address, size, (stream, is_small)

    def free(self, block: Block) -> None:
        address, size, kind = block
        pool, end = self._pools[kind], address + size
        if end in self._free_at:
            end += self._remove(pool, end)
        if address in self._free_until:
            address = self._free_until[address]
            self._remove(pool, address)
        self._add(pool, address, end - address)

    def empty_cache(self) -> None:
        for pool in self._pools.values():
            for size, address in self._segments.intersection(pool):
                self.reserved -= self._remove(pool, address)
                self._segments.remove((size, address))

    def _new_segment(self, size: int) -> tuple[int, int]:
        if size < _MIN_LARGE_SIZE:
            size = _SMALL_SEGMENT if size <= _SMALL_SIZE else _LARGE_SEGMENT
        segment = rounded(size, _LARGE_ROUNDING), self._next_address
        # The gap keeps the blocks of two segments from merging.
        self._next_address += segment[0] + 1
        self.reserved += segment[0]
        self._segments.add(segment)
        return segment

    def _add(self, pool: list[tuple[int, int]], address: int, size: int) -> None:
        insort(pool, (size, address))
        self._free_at[address], self._free_until[address + size] = size, address

    def _remove(self, pool: list[tuple[int, int]], address: int) -> int:
        size = self._free_at.pop(address)
        del self._free_until[address + size], pool[bisect_left(pool, (size, address))]
        return size


class ExpandableAllocator(CachingAllocator):
    """With `expandable_segments`, a pool is one segment that grows to the most that it has held."""

    def __init__(self) -> None:
        super().__init__()
        self._unused: dict[tuple[str, bool], int] = defaultdict(int)

    def allocate(self, size: int, stream: str) -> Block:
        kind = stream, size <= _SMALL_SIZE
        page = _SMALL_SEGMENT if kind[1] else _LARGE_SEGMENT
        growth = rounded(max(size - self._unused[kind], 0), page)
        self.reserved += growth
        self._unused[kind] += growth - size
        return 0, size, kind

    def free(self, block: Block) -> None:
        self._unused[block[2]] += block[1]

    def empty_cache(self) -> None:
        self.reserved -= sum(self._unused.values())
        self._unused.clear()
