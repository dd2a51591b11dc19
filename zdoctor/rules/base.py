"""What a rule is, and the logic that keeps it from firing on what is not known."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from zdoctor.model.findings import Finding, Related, Severity, Undecided
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Location, Unknown, Value

T = TypeVar("T")
Answer = bool | Unknown
Spot = tuple[Location | None, str]


class Fault(NamedTuple):
    """A rule's report. The first of `spots` that has a place is the finding's own line."""

    message: str
    fix: str
    spots: list[Spot]
    severity: Severity | None = None
    since: str | None = None


Check = Callable[[Setup], Iterable[Fault | Unknown]]


class _Undecidable(Exception):
    pass


@dataclass(frozen=True)
class Rule:
    name: str
    # The worst that it reports.
    severity: Severity
    summary: str
    explanation: str
    evidence: str
    check: Check

    def apply(self, setup: Setup) -> Iterator[Finding | Undecided]:
        try:
            for result in self.check(setup):
                if isinstance(result, Unknown):
                    yield Undecided(self.name, result.needs)
                else:
                    yield self._finding(result)
        except _Undecidable as needs:
            yield Undecided(self.name, str(needs))

    def _finding(self, fault: Fault) -> Finding:
        spots = [Related(at, message) for at, message in fault.spots if at]
        by_line = {(spot.at.path, spot.at.line): spot for spot in reversed(spots)}
        first, *related = dict.fromkeys(by_line[spot.at.path, spot.at.line] for spot in spots)
        severity = fault.severity or self.severity
        return Finding(
            self.name, severity, fault.message, fault.fix, first.at, tuple(related), fault.since
        )


def rule(severity: Severity, family: str) -> Callable[[Check], Rule]:
    """The function's name is the rule's, and its docstring the rule's page."""

    def make(check: Check) -> Rule:
        name = check.__name__.replace("_", "-")
        summary, _, explanation = inspect.cleandoc(check.__doc__ or "").partition("\n\n")
        return Rule(name, severity, summary, explanation, f"rules/{family}/{name}", check)

    return make


def test(value: Value[T], predicate: Callable[[T], object] = bool) -> Answer:
    """A setting that is absent or "auto" passes no test."""
    if isinstance(value, Known):
        return bool(predicate(value.value))
    return value if isinstance(value, Unknown) else False


def equals(value: Value[T], expected: T) -> Answer:
    return test(value, lambda actual: actual == expected)


def holds(*answers: Answer) -> bool:
    """Whether all are true. If none is false but one is unknown, the rule ends as undecided."""
    if False in answers:
        return False
    for answer in answers:
        if isinstance(answer, Unknown):
            raise _Undecidable(answer.needs)
    return True


def present(value: Value[T]) -> Answer:
    return test(value, lambda _: True)


def known(value: Value[T]) -> T:
    """The value, after `holds` has passed a test of it."""
    assert isinstance(value, Known)
    return value.value


def spot(value: Value[object], message: str) -> list[Spot]:
    """Where a setting is made and, if that is elsewhere, where its value comes from."""
    if not isinstance(value, Known):
        return []
    return [(value.at, message), (value.origin, f"{message}, from here")]


def is_lightning_deepspeed(setup: Setup) -> Answer:
    return setup.framework == "lightning" and equals(setup.engine, "deepspeed")
