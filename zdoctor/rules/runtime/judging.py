"""Applies the runtime rules, and merges their findings with those of `zdoctor check`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from zdoctor.model.findings import SEVERITIES, Finding, Related, Undecided
from zdoctor.model.trace import Runs
from zdoctor.model.values import Location
from zdoctor.rules.runtime import RUNTIME_RULES


def judge(
    runs: Runs, names: Iterable[str], fallback: Location
) -> tuple[list[Finding], list[Undecided]]:
    """Return the findings of the named rules, without those that another one explains."""
    results = [each for name in names for each in RUNTIME_RULES[name].apply(runs, fallback)]
    unique = {(f.rule, f.at): f for f in reversed(results) if isinstance(f, Finding)}
    found = {finding.rule for finding in unique.values() if finding.severity != "note"}
    findings = [
        finding
        for finding in reversed(unique.values())
        if found.isdisjoint(RUNTIME_RULES[finding.rule].explained_by)
    ]
    return findings, [*dict.fromkeys(each for each in results if isinstance(each, Undecided))]


def counterpart(
    seen: Finding, static: Sequence[Finding], crash_rules: Iterable[str]
) -> Finding | None:
    """Return the finding of `zdoctor check` that has the same cause as one of the rehearsal.

    `crash_rules` are the rules whose faults raise the error that the job crashed with.
    """
    names = {*RUNTIME_RULES[seen.rule].confirms}
    lines = {(at.path, at.line) for at in (seen.at, *(each.at for each in seen.related))}
    is_crash = seen.rule == "job-crashes"
    names.update(crash_rules if is_crash else ())
    same = [each for each in static if each.rule in names]
    if is_crash:
        same += [e for e in static if e.severity == "error" and (e.at.path, e.at.line) in lines]
    return min(same, key=lambda each: (each.at.path, each.at.line) not in lines, default=None)


def reviewed(static: Finding, runs: Runs) -> Finding:
    """Return a finding of `zdoctor check`, as a note if the run showed that it does not hold."""
    for each in RUNTIME_RULES.values():
        if static.rule in each.confirms and each.refutes and (shown := each.refutes(runs)):
            message = f"{static.message} In the run, however, {shown}."
            return static._replace(severity="note", message=message)
    return static


def merged(static: Finding, seen: Finding) -> Finding:
    """Return the static finding, which knows the cause, with what the rehearsal saw of it."""
    shown = {(at.path, at.line) for at in (static.at, *(each.at for each in static.related))}
    more = (Related(seen.at, "the run showed it here"), *seen.related)
    return static._replace(
        severity=min(static.severity, seen.severity, key=SEVERITIES.index),
        message=f"{static.message} The run confirmed it: {seen.message}",
        related=(*static.related, *(e for e in more if (e.at.path, e.at.line) not in shown)),
        ranks=seen.ranks,
    )
