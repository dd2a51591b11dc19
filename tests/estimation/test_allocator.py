"""The model of torch's caching allocator."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from zdoctor.estimation.allocator import CachingAllocator, ExpandableAllocator, rounded

MIB = 1 << 20


def test_a_new_segment_has_the_size_that_torch_gives_it():
    for size, segment in ((512, 2 * MIB), (3 * MIB, 20 * MIB), (11 * MIB, 12 * MIB)):
        allocator = CachingAllocator()
        allocator.allocate(size, "compute")
        assert allocator.reserved == segment


def test_a_free_block_serves_only_its_own_stream_and_no_larger_request():
    allocator = CachingAllocator()
    allocator.free(allocator.allocate(100 * MIB, "compute"))
    allocator.free(allocator.allocate(60 * MIB, "compute"))
    assert allocator.reserved == 100 * MIB
    allocator.allocate(60 * MIB, "gather")
    allocator.allocate(120 * MIB, "compute")
    assert allocator.reserved == 280 * MIB


def test_an_expandable_segment_grows_by_what_is_missing():
    allocator = ExpandableAllocator()
    allocator.free(allocator.allocate(100 * MIB, "compute"))
    allocator.allocate(120 * MIB, "compute")
    assert allocator.reserved == 120 * MIB


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 40 * MIB), st.booleans()), max_size=40))
def test_blocks_never_overlap_and_all_memory_comes_back(requests):
    allocator, live = CachingAllocator(), []
    for size, frees in requests:
        live.append(allocator.allocate(rounded(size), "compute"))
        assert live[-1][1] >= size
        spans = sorted((address, address + length) for address, length, _ in live)
        assert all(one[1] <= other[0] for one, other in pairwise(spans))
        if frees:
            allocator.free(live.pop(size % len(live)))
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.reserved == 0
