"""What a rule is, and the logic that keeps it from firing on what is not known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from zdoctor.model.autofix import Applicability, Autofix
from zdoctor.model.findings import Finding, Related, Severity, Undecided
from zdoctor.model.setup import Engine, Setup
from zdoctor.model.values import Absent, Known, Location, Unknown, Value
from zdoctor.model.versions import at_least

T = TypeVar("T")
Answer = bool | Unknown
Label = tuple[Location | None, str]


class Violation(NamedTuple):
    """A rule's report. The first of `labels` that has a place is the finding's own line."""

    message: str
    fix: str
    labels: list[Label]
    severity: Severity | None = None
    since: str | None = None
    autofix: Autofix | None = None


Check = Callable[[Setup], Iterable[Violation | Unknown]]


class _UndecidedError(Exception):
    pass


class Rule(NamedTuple):
    name: str
    # The worst that it reports.
    severity: Severity
    evidence: str
    check: Check
    # The first release that has the fault, and the first that is rid of it: "deepspeed 0.19.3".
    since: str | None = None
    until: str | None = None
    fixes: Applicability | None = None

    @property
    def summary(self) -> str:
        return " ".join(self._page.partition("\n\n")[0].split())

    @property
    def explanation(self) -> str:
        return self._page.partition("\n\n")[2]

    @property
    def releases(self) -> str | None:
        if self.since:
            return f"{self.since} and later"
        return self.until and f"before {self.until}"

    @property
    def _page(self) -> str:
        return "\n".join(map(str.strip, (self.check.__doc__ or "").strip().split("\n")))

    def apply(self, setup: Setup) -> Iterator[Finding | Undecided]:
        if (self.since and not released(setup, self.since)) or (
            self.until and released(setup, self.until)
        ):
            return
        try:
            for result in self.check(setup):
                if isinstance(result, Unknown):
                    yield Undecided(self.name, result.needs)
                else:
                    # A plugin may yield a `Fault`, which has the same fields in the same order.
                    finding = self._finding(Violation(*result), setup)
                    doubts = [a.doubted_at for a in setup.actions if a.at == finding.at]
                    if doubts and all(doubts):
                        yield Undecided(self.name, f"the outcome of the test at {doubts[0]}")
                    else:
                        yield finding
        except _UndecidedError as needs:
            yield Undecided(self.name, str(needs))

    def _finding(self, violation: Violation, setup: Setup) -> Finding:
        labels = [Related(at, message) for at, message in violation.labels if at]
        labels = labels or [Related(setup.at or Location("."), "")]
        by_line = {(label.at.path, label.at.line): label for label in reversed(labels)}
        first, *related = dict.fromkeys(by_line[label.at.path, label.at.line] for label in labels)
        severity, since = violation.severity or self.severity, violation.since or self.since
        release = setup.releases.get(since.split()[0]) if since else None
        if release and release.source == "assumed" and severity == "error":
            severity = "warning"
        return Finding(
            self.name,
            severity,
            violation.message,
            violation.fix,
            first.at,
            tuple(related),
            since,
            violation.autofix,
        )


def rule(
    severity: Severity,
    family: str,
    *,
    since: str | None = None,
    until: str | None = None,
    fixes: Applicability | None = None,
) -> Callable[[Check], Rule]:
    """The function's name is the rule's, and its docstring the rule's page."""

    def make(check: Check) -> Rule:
        name = check.__name__.replace("_", "-")
        return Rule(name, severity, f"rules/{family}/{name}", check, since, until, fixes)

    return make


def matches(value: Value[T], predicate: Callable[[T], object] = bool) -> Answer:
    """A setting that is absent or "auto" passes no test."""
    if isinstance(value, Known):
        return bool(predicate(value.value))
    return value if isinstance(value, Unknown) else False


def equals(value: Value[T], expected: T) -> Answer:
    return matches(value, lambda actual: actual == expected)


def holds(*answers: Answer) -> bool:
    """Whether all are true. If none is false but one is unknown, the rule ends as undecided."""
    if False in answers:
        return False
    for answer in answers:
        if isinstance(answer, Unknown):
            raise _UndecidedError(answer.needs)
    return True


def present(value: Value[T]) -> Answer:
    return matches(value, lambda _: True)


def absent(value: Value[T]) -> Answer:
    return value if isinstance(value, Unknown) else isinstance(value, Absent)


def either(*answers: Answer) -> Answer:
    return True in answers or next((each for each in answers if each is not False), False)


def known(value: Value[T]) -> T:
    """The value, after `holds` has passed a test of it."""
    assert isinstance(value, Known)
    return value.value


def label(value: Value[object], message: str, of_origin: str = "") -> list[Label]:
    """Where a setting is made and, if that is elsewhere, where its value comes from."""
    if not isinstance(value, Known):
        return []
    return [(value.at, message), (value.origin, of_origin or f"{message}, from here")]


def is_lightning_deepspeed(setup: Setup) -> Answer:
    return setup.framework == "lightning" and equals(setup.engine, "deepspeed")


def on(setup: Setup, *engines: Engine) -> Answer:
    return matches(setup.engine, engines.__contains__)


def is_sharded(setup: Setup) -> Answer:
    """Whether each rank holds only a part of the parameters."""
    if on(setup, "deepspeed") is True:
        return equals(setup.zero_stage, 3)
    return equals(setup.fsdp_sharding, "NO_SHARD") is not True and on(setup, "fsdp", "fsdp2")


def config_label(setup: Setup) -> Label:
    return setup.config_given_at, "the config is given here"


def released(setup: Setup, release: str) -> bool:
    """Whether the job runs on a release such as "deepspeed 0.19.3", or a later one."""
    package, version = release.split()
    return package not in setup.releases or at_least(setup.releases[package].version, version)
