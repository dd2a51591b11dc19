"""Find the nodes that make a collective fail or slow, by testing all nodes in pairs.

The pairs of a round run at the same time. Both nodes of a bad pair are suspects, and each is paired
again with a node that has worked. A node is bad once it has failed with two such nodes, and more
often than it has passed. So one bad node takes two rounds, and no search more than O(log n).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

Pair = tuple[str, str]
# A suspect that has passed with this many nodes is not paired again.
_ENOUGH_PASSES = 3
# If no pair has passed after this many rounds, the cause is common to all nodes.
_HOPELESS_ROUNDS = 3


@dataclass
class Search:
    """The results so far. A pair is slow below `least_rate`, or below `share` of the fast pairs."""

    share: float
    least_rate: float = 0.0
    # Each pair's bandwidth, which is 0 if it failed or hung.
    rates: dict[Pair, float] = field(default_factory=dict)
    rounds: int = 0
    bad: list[str] = field(default_factory=list)
    # The pairs that failed or were slow, and that have no bad node.
    unexplained: list[Pair] = field(default_factory=list)
    is_out_of_time: bool = False

    @property
    def usual_rate(self) -> float:
        """The upper quartile of the pairs that finished."""
        rates = sorted(filter(None, self.rates.values()))
        return rates[len(rates) * 3 // 4] if rates else 0.0

    def run(
        self,
        nodes: Sequence[str],
        measure: Callable[[list[Pair]], list[float] | None],
        has_fault: bool,
    ) -> None:
        """Test until the faults are explained. `measure` returns None if there is no time left.

        `has_fault` says that the nodes fail together, so that a round of passes proves nothing.
        """
        schedule, pairs = _schedule(nodes), list[Pair]()
        while self.rounds < 2 * math.log2(len(nodes)) + _HOPELESS_ROUNDS + 1:
            if not pairs and (not self.rates or self.unexplained or (has_fault and not self.bad)):
                fresh = ([pair for pair in each if pair not in self.rates] for each in schedule)
                pairs = next(filter(None, fresh), [])
            if not pairs:
                return
            if (rates := measure(pairs)) is None:
                self.is_out_of_time = True
                return
            self.rates.update(zip(pairs, rates, strict=True))
            self.rounds += 1
            passes, failures = self._judge()
            if not passes and self.rounds >= _HOPELESS_ROUNDS:
                return
            pairs = self._retests(nodes, passes, failures)
            cleared = [len(passes.get(node, ())) > 1 for pair in self.unexplained for node in pair]
            if not pairs and cleared and all(cleared):
                # The fault is in a link between two nodes.
                return

    def _judge(self) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
        """Update the verdict. Return the partners with which each node has passed, and failed."""
        least = max(self.least_rate, self.share * self.usual_rate)
        passes, failures = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for (one, other), rate in self.rates.items():
            results = passes if rate and rate >= least else failures
            results[one].add(other)
            results[other].add(one)
        working, self.bad = {*passes}, []
        # The surest come first, and their partners' failures then count for nothing.
        for node in sorted(
            failures, key=lambda each: len(passes.get(each, ())) - len(failures[each])
        ):
            if len(failures[node] & working) > max(len(passes.get(node, ())), 1):
                self.bad.append(node)
                working.discard(node)
        bad = {*self.bad}
        self.unexplained = [e for e in self.rates if e[1] in failures[e[0]] and bad.isdisjoint(e)]
        return passes, failures

    def _retests(
        self, nodes: Sequence[str], passes: dict[str, set[str]], failures: dict[str, set[str]]
    ) -> list[Pair]:
        """Pair each suspect, and each node that is not yet tested, with a node that has worked."""
        # Of three nodes, every pair is needed to tell a slow one.
        least_tests, bad = 1 + (len(nodes) == 3), {*self.bad}
        suspects = {node for pair in self.unexplained for node in pair}
        passed = {node: len(passes.get(node, ())) for node in nodes if node not in bad}
        due = [
            node
            for node, count in passed.items()
            if (node in suspects and count < _ENOUGH_PASSES)
            or count + len(failures[node]) < least_tests
        ]
        free = sorted(filter(passed.get, passed), key=lambda node: len(failures[node]))
        pairs, busy = [], set[str]()
        for node in sorted(due, key=passed.__getitem__):
            known = {node, *passes.get(node, ()), *failures[node]}
            partner = next((e for e in free if e not in busy and e not in known), None)
            if partner and node not in busy:
                pairs.append(_pair(node, partner))
                busy.update((node, partner))
        return pairs


def _schedule(nodes: Sequence[str]) -> Iterator[list[Pair]]:
    """Yield rounds in which each node meets its neighbour, and then ever more distant nodes."""
    for mask in (1, 2, 3, *(1 << bit for bit in range(2, len(nodes).bit_length()))):
        indices = ((index, index ^ mask) for index in range(len(nodes)))
        yield [
            _pair(nodes[one], nodes[other]) for one, other in indices if one < other < len(nodes)
        ]


def _pair(one: str, other: str) -> Pair:
    return (one, other) if one < other else (other, one)
