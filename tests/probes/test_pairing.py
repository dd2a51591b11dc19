"""The search for bad nodes, on clusters whose faults are known."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zdoctor.probes import links
from zdoctor.probes.pairing import Search


def search(count, rate, has_fault=True, **options):
    """`rate` gives the bandwidth between two nodes by their numbers."""
    nodes, found = [f"n{number:03}" for number in range(count)], Search(0.6, **options)

    def measure(pairs):
        busy = [node for pair in pairs for node in pair]
        assert len(busy) == len({*busy})
        return [rate(*(int(node[1:]) for node in pair)) for pair in pairs]

    found.run(nodes, measure, has_fault)
    causes = {pair: "it hangs" for pair, each in found.rates.items() if not each}
    hosts = {node: [number] for number, node in enumerate(nodes)}
    return found, links.verdict(found, hosts, {}, causes, has_fault)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(3, 70), st.data(), st.sampled_from([0.0, 0.5]))
def test_exactly_the_bad_nodes_are_blamed_in_logarithmic_rounds(count, data, bad_rate):
    most = count // 2 if count > 3 and not bad_rate else max(count // 4, 1)
    bad = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=most))
    found, check = search(count, lambda *pair: bad_rate if bad & {*pair} else 1.0, not bad_rate)
    assert (check.status, check.ranks) == ("fail", tuple(sorted(bad)))
    assert ("is slow" in check.detail) == bool(bad_rate)
    assert found.rounds <= 2 * math.log2(count) + 4


@pytest.mark.parametrize("count", [4, 512])
def test_one_bad_node_takes_two_rounds_and_none_takes_one(count):
    assert search(count, lambda *pair: float(2 not in pair))[0].rounds == 2
    found, check = search(count, lambda one, other: 1 - one % 3 / 10, has_fault=False)
    assert (found.rounds, check.status) == (1, "pass")


@pytest.mark.parametrize("count", [4, 5, 16])
@pytest.mark.parametrize("node", [1, 3])
def test_a_node_that_reaches_only_the_first_is_found(count, node):
    _, check = search(count, lambda *pair: float(node not in pair or 0 in pair))
    assert check.ranks == (node,)


def test_a_bad_link_blames_neither_of_its_nodes():
    _, check = search(8, lambda *pair: float(pair != (4, 6)))
    assert (check.status, check.ranks) == ("fail", ())
    assert "each work with others (n004 and n006: it hangs)" in check.detail


def test_one_slow_measurement_is_not_a_slow_node():
    _, check = search(8, lambda *pair: 0.1 if pair == (2, 3) else 1.0, has_fault=False)
    assert check.status == "pass"


def test_a_fault_of_all_pairs_blames_no_node():
    found, check = search(64, lambda *_: 0.0)
    assert (found.rounds, check.status, check.ranks) == (3, "fail", ())
    assert "what they have in common" in check.detail


def test_the_least_bandwidth_applies_to_the_pairs():
    _, check = search(6, lambda *pair: 0.8 if 5 in pair else 1.0, least_rate=0.9)
    assert check.ranks == (5,)


def test_a_search_that_runs_out_of_time_says_so():
    found = Search(0.6)
    found.run(["a", "b", "c"], lambda _: None, has_fault=False)
    assert links.verdict(found, {"a": [0], "b": [1], "c": [2]}, {}, {}, False).status == "unknown"
