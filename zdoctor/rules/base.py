"""The `Rule` type, and the helpers that rules use to test settings that may be unknown.

A setting is `Known`, `Absent`, `Auto` or `Unknown`, so a test of one has three outcomes: True,
False, or the `Unknown` itself. `matches`, `equals`, `present`, `absent` and `on` return such an
`Answer`, and `holds` turns answers into a bool. Never use an `Answer` directly in an `if`: an
`Unknown` is truthy.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from zdoctor.model.autofix import Applicability, Autofix
from zdoctor.model.findings import Finding, Related, Severity, Undecided
from zdoctor.model.setup import Engine, Release, Setup
from zdoctor.model.values import Absent, Known, Location, Unknown, Value
from zdoctor.model.versions import Affected, at_least

T = TypeVar("T")
# The result of testing a setting: a bool, or the Unknown that prevents an answer.
Answer = bool | Unknown
# A location, and the text that the report shows beside it.
Label = tuple[Location | None, str]


class Violation(NamedTuple):
    """One problem that a rule found. A rule function yields any number of them.

    Attributes:
        message: What is wrong and what will happen, in full sentences.
        fix: The remedy, which is printed after "help:".
        labels: Pairs of a location and its text; see `label`. The first that has a location is the
            finding's own line, and the others are shown as related locations.
        severity: Replaces the rule's severity for this finding.
        since: Replaces the rule's `since` for this finding.
        autofix: The edit that `zdoctor check --fix` makes; see `autofix`.
        affects: The versions that have the problem, if `since` and `until` do not say.
    """

    message: str
    fix: str
    labels: list[Label]
    severity: Severity | None = None
    since: str | None = None
    autofix: Autofix | None = None
    affects: Affected | None = None


Check = Callable[[Setup], Iterable[Violation | Unknown]]


class _UndecidedError(Exception):
    """Raised by `holds` to stop a rule that depends on an unknown setting."""


class Rule(NamedTuple):
    """A check function and its metadata. The `rule` decorator creates one."""

    name: str
    # The highest severity that the rule reports.
    severity: Severity
    # The folder with the rule's examples, or the plugin that the rule comes from.
    evidence: str
    check: Check
    # The first version with the problem, and the first without it, such as "deepspeed 0.19.3".
    since: str | None = None
    until: str | None = None
    fixes: Applicability | None = None

    @property
    def summary(self) -> str:
        """The first paragraph of the check function's docstring, on one line."""
        return " ".join(self._docstring.partition("\n\n")[0].split())

    @property
    def explanation(self) -> str:
        """The docstring's remaining paragraphs."""
        return self._docstring.partition("\n\n")[2]

    @property
    def releases(self) -> str | None:
        """The affected versions in words, or None if the rule applies to all."""
        if self.since and self.until:
            return f"from {self.since} to before {self.until}"
        if self.since:
            return f"{self.since} and later"
        return self.until and f"before {self.until}"

    @property
    def packages(self) -> list[str]:
        """The packages that `since` and `until` name."""
        return [release.split()[0] for release in (self.since, self.until) if release]

    @property
    def _docstring(self) -> str:
        return "\n".join(map(str.strip, (self.check.__doc__ or "").strip().split("\n")))

    def apply(self, setup: Setup) -> Iterator[Finding | Undecided]:
        """Run the rule on a setup, and yield its findings and what it could not decide."""
        if (self.since and not version_at_least(setup, self.since)) or (
            self.until and version_at_least(setup, self.until)
        ):
            return
        try:
            for result in self.check(setup):
                if isinstance(result, Unknown):
                    yield Undecided(self.name, result.needs)
                else:
                    # A plugin may yield a `Fault`, which has the same fields in the same order.
                    finding = self._finding(Violation(*result), setup)
                    # Code under an undecided test of the engine may never run in this job.
                    conditions = [a.doubted_at for a in setup.actions if a.at == finding.at]
                    if conditions and all(conditions):
                        yield Undecided(
                            self.name, f"the outcome of the condition at {conditions[0]}"
                        )
                    else:
                        yield finding
        except _UndecidedError as needs:
            yield Undecided(self.name, str(needs))

    def _finding(self, violation: Violation, setup: Setup) -> Finding:
        labels = [Related(at, message) for at, message in violation.labels if at]
        labels = labels or [Related(setup.at or Location("."), "")]
        # Keep only the first label on each line.
        by_line = {(label.at.path, label.at.line): label for label in reversed(labels)}
        first, *related = dict.fromkeys(by_line[label.at.path, label.at.line] for label in labels)
        severity, since = violation.severity or self.severity, violation.since or self.since
        release = release_of(setup, since.split()[0]) if since else None
        # The job may use an unaffected version, so an assumed one cannot justify an error.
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
            affects=violation.affects or _affected(since, self.until),
        )


def _affected(since: str | None, until: str | None) -> Affected | None:
    if not (named := since or until):
        return None
    package = named.split()[0]
    first, fixed = (e.split()[1] if e and e.split()[0] == package else None for e in (since, until))
    return Affected(package, first, fixed)


def rule(
    severity: Severity,
    family: str,
    *,
    since: str | None = None,
    until: str | None = None,
    fixes: Applicability | None = None,
) -> Callable[[Check], Rule]:
    """Return a decorator that turns a generator function into a rule.

    The function takes a `Setup` and yields a `Violation` for each problem, or an `Unknown` for
    anything that it cannot decide. Its name, with hyphens for underscores, is the rule's name. Its
    docstring is the page that `zdoctor explain` shows, and the first paragraph is the summary.

    Args:
        severity: "error", "warning" or "note". It is the highest severity that the rule reports,
            and the default for its violations.
        family: The folder under `rules/` that holds a built-in rule's evidence. A plugin may pass
            any name.
        since: The first version with the problem, such as "deepspeed 0.19.3". The rule is skipped
            on earlier versions, and an error becomes a warning if the version is only assumed.
        until: The first version without the problem. The rule is skipped from that version on.
        fixes: "safe", "unsafe" or "safe or unsafe", for a rule that offers autofixes.
    """

    def decorate(check: Check) -> Rule:
        name = check.__name__.replace("_", "-")
        return Rule(name, severity, f"rules/{family}/{name}", check, since, until, fixes)

    return decorate


def matches(value: Value[T], predicate: Callable[[T], object] = bool) -> Answer:
    """Test a setting with `predicate`, which by default checks that the value is truthy.

    Returns False for a setting that is absent or "auto", and the `Unknown` itself for one that is
    unknown. Pass the result to `holds`: `holds(matches(setup.zero_stage, lambda n: n > 1))`.
    """
    if isinstance(value, Known):
        return bool(predicate(value.value))
    return value if isinstance(value, Unknown) else False


def equals(value: Value[T], expected: T) -> Answer:
    """Test whether a setting equals `expected`. Returns an answer for `holds`, like `matches`."""
    return matches(value, lambda actual: actual == expected)


def holds(*answers: Answer) -> bool:
    """Return whether all answers are True.

    The answers come from `matches`, `equals`, `present`, `absent` and `on`, or are plain bools. If
    none is False but one is unknown, `holds` does not return: the rule stops there and is listed as
    undecided. To skip an unknown setting silently, write `matches(...) is True` instead.
    """
    if False in answers:
        return False
    for answer in answers:
        if isinstance(answer, Unknown):
            raise _UndecidedError(answer.needs)
    return True


def present(value: Value[T]) -> Answer:
    """Test whether a setting has a value, even a falsy one. Returns an answer for `holds`.

    A default counts as a value where the setup fills one in, as it does for `setup.zero_stage`.
    A setting that is "auto" is neither present nor absent.
    """
    return matches(value, lambda _: True)


def absent(value: Value[T]) -> Answer:
    """Test whether a setting has no value. Returns an answer for `holds`.

    A setting with a filled-in default is not absent, and neither is one that is "auto".
    """
    return value if isinstance(value, Unknown) else isinstance(value, Absent)


def either(*answers: Answer) -> Answer:
    """Return True if any answer is True, otherwise the first unknown one, otherwise False."""
    return True in answers or next((each for each in answers if each is not False), False)


def known(value: Value[T]) -> T:
    """Return the plain value of a `Known` setting, for example to put it in a message.

    Call it only after `matches`, `equals` or `present` has been True for the setting. It raises an
    AssertionError for a setting that is absent, "auto" or unknown.
    """
    assert isinstance(value, Known)
    return value.value


def label(value: Value[object], message: str, of_origin: str = "") -> list[Label]:
    """Return the labels that point at a setting, for `Violation.labels`.

    `message` is shown where the setting is made. If the value is written elsewhere, such as in a
    variable, a second label shows `of_origin` there, by default a variant of `message`. The list is
    empty for a setting that is not known, so labels can always be joined:
    `[*label(setup.fp16, "fp16 is enabled"), *label(setup.zero_stage, "the stage")]`.
    """
    if not isinstance(value, Known):
        return []
    return [
        (value.at, message),
        (value.origin, of_origin or f"{message} (the value is defined here)"),
    ]


def is_lightning_deepspeed(setup: Setup) -> Answer:
    """Test whether the job runs on a Lightning Trainer with the DeepSpeed strategy."""
    return setup.framework == "lightning" and equals(setup.engine, "deepspeed")


def on(setup: Setup, *engines: Engine) -> Answer:
    """Test whether the job runs on one of `engines`. Returns an answer for `holds`.

    The engines are "deepspeed", "fsdp" (FSDP1), "fsdp2", "ddp", "model-parallel" (Lightning's
    `ModelParallelStrategy`) and "other".
    """
    return matches(setup.engine, engines.__contains__)


def is_sharded(setup: Setup) -> Answer:
    """Test whether each rank holds only a shard of the parameters."""
    if on(setup, "deepspeed") is True:
        return equals(setup.zero_stage, 3)
    return equals(setup.fsdp_sharding, "NO_SHARD") is not True and on(setup, "fsdp", "fsdp2")


def config_label(setup: Setup) -> Label:
    """Return a label for the location where the DeepSpeed config is passed to the framework."""
    return setup.config_given_at, "the config is given here"


def release_of(setup: Setup, package: str) -> Release | None:
    """Return the version of any package that the job would get, or None if nothing says."""
    try:
        return setup.releases[package]
    except KeyError:
        return None


def version_at_least(setup: Setup, release: str) -> bool:
    """Return whether the job uses `release`, such as "deepspeed 0.19.3", or a later version.

    A package whose version cannot be found counts as recent enough.
    """
    package, version = release.split()
    found = release_of(setup, package)
    return found is None or at_least(found.version, version)
