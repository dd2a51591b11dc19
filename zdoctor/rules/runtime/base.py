"""The type of a runtime rule, and the helpers for wording and locating its findings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from zdoctor.model.events import Stack
from zdoctor.model.findings import Finding, Related, Severity, Undecided
from zdoctor.model.trace import Runs
from zdoctor.model.values import Location, Unknown
from zdoctor.parsers.files import display_path
from zdoctor.rules.base import Label, Rule, rule

_SHOWN_CALLERS = 2
_SHOWN_NAMES = 3
_LONG_NAME = 50


class Symptom(NamedTuple):
    """One problem that a runtime rule saw. The fields are as in `Violation`."""

    message: str
    fix: str
    labels: list[Label]
    ranks: Iterable[int] = ()
    severity: Severity | None = None


Check = Callable[[Runs], Iterable[Symptom | Unknown]]
# Returns what the runs showed that rules the fault out, or None.
Refutation = Callable[[Runs], str | None]


class RuntimeRule(NamedTuple):
    """A function from a rehearsal's runs to symptoms. `runtime_rule` creates one."""

    # The name, the severity and the page for `zdoctor explain`.
    rule: Rule
    check: Check
    phase: str | None
    confirms: tuple[str, ...]
    explained_by: tuple[str, ...]
    refutes: Refutation | None = None

    def apply(self, runs: Runs, fallback: Location) -> Iterator[Finding | Undecided]:
        """Run the rule. `fallback` is the location of a finding that has none of its own."""
        for result in self.check(runs):
            if isinstance(result, Unknown):
                yield Undecided(self.rule.name, result.needs)
                continue
            by_line: dict[tuple[str, int], Related] = {}
            for at, text in result.labels:
                if at:
                    shown = at._replace(path=display_path(at.path))
                    by_line.setdefault((shown.path, at.line), Related(shown, text))
            first, *related = by_line.values() or [Related(fallback, "")]
            yield Finding(
                self.rule.name,
                result.severity or self.rule.severity,
                result.message,
                result.fix,
                first.at,
                tuple(related),
                ranks=tuple(sorted(set(result.ranks))),
            )


def runtime_rule(
    severity: Severity,
    phase: str | None,
    *,
    confirms: str = "",
    explained_by: str = "",
    refutes: Refutation | None = None,
) -> Callable[[Check], RuntimeRule]:
    """Return a decorator that turns a generator function into a runtime rule.

    Args:
        severity: The highest severity that the rule reports.
        phase: The phase that a finding belongs to, or None for the one in which the job stopped.
        confirms: The rules of `zdoctor check` that find the same fault in the files, separated by
            spaces. The two findings are then reported as one.
        explained_by: The runtime rules that name a cause of this symptom. If one of them has a
            finding, this rule's are left out.
        refutes: Tells whether the runs disprove the rules in `confirms`, whose findings then
            become notes.
    """

    def decorate(check: Any) -> RuntimeRule:
        others = tuple(confirms.split()), tuple(explained_by.split())
        return RuntimeRule(rule(severity, "rehearsal")(check), check, phase, *others, refutes)

    return decorate


def called(stack: Stack, text: str) -> list[Label]:
    """Return labels for the innermost line of a stack, and for the lines that led to it."""
    callers = stack[1 : 1 + _SHOWN_CALLERS]
    return [*((at, text) for at in stack[:1]), *((at, "called from here") for at in callers)]


def here(stack: Stack, text: str) -> list[Label]:
    return [(at, text) for at in stack[:1]]


def line_of(at: Location) -> str:
    return f"{display_path(at.path)}:{at.line}"


def some(names: Sequence[str]) -> str:
    """Name the first few, as in "a, b, c and 5 more"."""
    count = 1 if names and len(names[0]) > _LONG_NAME else _SHOWN_NAMES
    shown, rest = names[:count], len(names) - count
    if rest > 0:
        return f"{', '.join(shown)} and {rest} more"
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))
