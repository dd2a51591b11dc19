"""The text report of `zdoctor check`."""

from __future__ import annotations

import re

from zdoctor.model.effective import Effective
from zdoctor.model.findings import CheckResult, Finding
from zdoctor.model.values import Known, Location
from zdoctor.reports import terminal
from zdoctor.reports.color import Paint, plain
from zdoctor.reports.terminal import counted, paragraph, printable, section, titled

_EXCERPT_WIDTH = 110
_MAX_RULES_NAMED = 5
_MAX_JOBS_NAMED = 5
# A fault is printed once if it is found in this many places.
_MIN_GROUP_SIZE = 3
_LABELS = {"warmup": "warm-up"}
# Where a setting with no location comes from. Any other such setting is a default.
_DERIVED = {"global_batch": "micro batch x accumulation x world size", "world_size": "--gpus"}


def render(result: CheckResult, paint: Paint = plain) -> str:
    not_fixed = [f"{_line(at)}: {why} [{rule}]" for rule, at, why in result.not_fixed or ()]
    return terminal.page(
        [
            *(_group_block(group, result, paint) for group in _grouped(result.findings)),
            *effective_tables(result, paint),
            section("Understood:", listed(understood(result)), paint, "pass"),
            section("Undecided:", listed(_undecided(result)), paint, "unknown"),
            section("Not checked:", listed(_unchecked(result)), paint, "unknown"),
            section(
                "Would fix:" if result.diff else "Fixed:", listed(_fixed(result)), paint, "pass"
            ),
            section("Not fixed:", listed(not_fixed), paint, "unknown"),
            summary(result, paint),
        ]
    )


def understood(result: CheckResult) -> list[str]:
    """Describe the jobs, if a part of some job was not checked."""
    jobs = [f"{_line(at)}: {summary}" for at, summary in result.understood if result.unchecked]
    if len(jobs) <= _MAX_JOBS_NAMED:
        return jobs
    shown = jobs[: _MAX_JOBS_NAMED - 1]
    return [*shown, f"{len(jobs) - len(shown)} more jobs, which --format json lists"]


def _unchecked(result: CheckResult) -> list[str]:
    """Describe what was not checked. A reason that many places share is given once."""
    places: dict[str, list[tuple[str, str]]] = {}
    for path, reason in result.unchecked:
        line = re.match(r"line (\d+): ", reason)
        place, shared = (f"{path}:{line[1]}", reason[line.end() :]) if line else (path, reason)
        places.setdefault(shared, []).append((place, f"{path}: {reason}"))
    texts = []
    for (_, first), *others in places.values():
        if len(others) + 1 < _MIN_GROUP_SIZE:
            texts += [first, *(text for _, text in others)]
        else:
            texts.append(f"{first}. The same in {', '.join(place for place, _ in others)}")
    return texts


def listed(texts: list[str]) -> list[str]:
    return [line for text in texts for line in paragraph(text, hanging=2)]


def _grouped(findings: list[Finding]) -> list[list[Finding]]:
    """Group the findings that say the same thing, each group at the position of its first."""
    alike: dict[object, list[Finding]] = {}
    for each in findings:
        autofix = each.autofix and (each.autofix.description, each.autofix.is_safe)
        key = each.rule, each.severity, each.message, each.fix, autofix
        alike.setdefault(key, []).append(each)
    groups = [group for group in alike.values() if len(group) >= _MIN_GROUP_SIZE]
    groups += [[each] for few in alike.values() if len(few) < _MIN_GROUP_SIZE for each in few]
    positions = {id(finding): position for position, finding in enumerate(findings)}
    return sorted(groups, key=lambda group: positions[id(group[0])])


def _group_block(group: list[Finding], result: CheckResult, paint: Paint) -> list[str]:
    """Return the first finding in full, and then the location of each of the others."""
    first, *others = group
    title = f"  The same in {counted(len(others), 'more place')}:"
    places = [f"    {paint('location', printable(str(each.at)))}" for each in others]
    return [*finding_block(first, result, paint), *section(title, places, paint)]


def finding_block(
    finding: Finding, result: CheckResult, paint: Paint, multiline: bool = False
) -> list[str]:
    """Return one finding's lines. A newline in its text is escaped unless `multiline` is set."""

    def excerpt(at: Location) -> list[str]:
        text = shortened(result.excerpts.get((at.path, at.line), ""), at.column)
        return [terminal.source_line(at.line, text, paint)] if text else []

    header = terminal.finding_header(finding.at, finding.severity, finding.rule, paint)
    first, rest = terminal.first_and_rest(finding.message) if multiline else (finding.message, [])
    lines = [header + on_ranks(finding), *excerpt(finding.at)]
    lines += [*paragraph(first), *terminal.quoted(rest)]
    for at, message in finding.related:
        message = terminal.folded(message) if multiline else message
        lines += [terminal.related_line(at, message, paint), *excerpt(at)]
    lines += help_lines(finding.fix, paint, multiline)
    if autofix := finding.autofix:
        flags = "--fix:" if autofix.is_safe else "--fix --unsafe-fixes:"
        lines += titled(flags, f"{autofix.description}.", "help", paint)
    return lines


def help_lines(text: str, paint: Paint, multiline: bool) -> list[str]:
    first, rest = terminal.first_and_rest(text) if multiline else (text, [])
    return [*titled("help:", first, "help", paint), *terminal.quoted(rest, indent=8)]


def on_ranks(finding: Finding) -> str:
    """Return text such as " on ranks 0, 1", or "" for a finding that no rank showed."""
    if not finding.ranks:
        return ""
    from zdoctor.model.probe import named_ranks  # It imports dataclasses; `check` must not.

    return f" on {named_ranks(finding.ranks)}"


def shortened(line: str, column: int) -> str:
    """Cut a long source line down to the part around `column`."""
    if len(line.strip()) > _EXCERPT_WIDTH:
        start = max(column - _EXCERPT_WIDTH // 3, 0)
        end = start + _EXCERPT_WIDTH
        line = "..." * (start > 0) + line[start:end] + "..." * (end < len(line))
    return line.expandtabs(1).strip()


def effective_tables(result: CheckResult, paint: Paint = plain) -> list[list[str]]:
    """Return each job's table. Jobs that would print the same table print it once."""
    tables = (tuple(effective(job, paint)) for job in result.effective or ())
    return [*map(list, dict.fromkeys(tables))]


def effective(job: Effective, paint: Paint = plain) -> list[str]:
    """Return the table that `--effective` shows for one job."""
    subject = f"{job.framework} job" if job.framework else "setup"
    known = [value.value for value in job.values.values() if isinstance(value, Known)]
    width = max(len(_format(value)) for value in ("unknown", *known)) + 1
    rows = []
    for name, value in job.values.items():
        label = f"  {_LABELS.get(name, name.replace('_', ' ')):<17}"
        if not isinstance(value, Known):
            rows.append(f"{label}{'unknown':<{width}} needs {getattr(value, 'needs', '')}")
            continue
        source = _line(value.at) if value.at else _DERIVED.get(name, "default")
        overridden = (f"; overrides {_format(old.value)} at {_line(old.at)}" for old in value.lost)
        rows.append(f"{label}{_format(value.value):<{width}} {source}{''.join(overridden)}")
    title = printable(f"Effective settings of the {subject} at {_line(job.at)}:")
    return section(title, [*map(printable, rows)], paint)


def _line(at: Location | None) -> str:
    return f"{at.path}:{at.line}" if at else "an unknown location"


def _format(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def rules_by_need(result: CheckResult) -> dict[str, list[str]]:
    """Group the undecided rules by the information that they lack."""
    groups: dict[str, list[str]] = {}
    for rule, needs in result.undecided:
        groups.setdefault(needs, []).append(rule)
    return groups


def _undecided(result: CheckResult) -> list[str]:
    return [
        f"{named(rules)}: {'needs' if len(rules) == 1 else 'need'} {needs}"
        for needs, rules in rules_by_need(result).items()
    ]


def named(rules: list[str]) -> str:
    """Join the names of rules, and cut a long list short."""
    if len(rules) <= _MAX_RULES_NAMED:
        return ", ".join(rules)
    shown = rules[: _MAX_RULES_NAMED - 1]
    return f"{', '.join(shown)} and {len(rules) - len(shown)} more"


def _fixed(result: CheckResult) -> list[str]:
    texts = []
    for finding in result.fixed or ():
        if autofix := finding.autofix:
            tags = finding.rule if autofix.is_safe else f"{finding.rule}, unsafe"
            texts.append(f"{_line(finding.at)}: {autofix.description} [{tags}]")
    return texts


def _fix_counts(result: CheckResult) -> list[str]:
    fixed = set(result.fixed or ())
    is_safe = [f.autofix.is_safe for f in result.findings if f.autofix and f not in fixed]
    counts = {
        "would be fixed" if result.diff else "fixed": len(result.fixed or ()),
        "could not be fixed": len(result.not_fixed or ()),
        "can be fixed with --fix": is_safe.count(True),
        "can be fixed with --fix --unsafe-fixes": is_safe.count(False),
    }
    parts = [f"{counted(count, 'finding')} {state}" for state, count in counts.items() if count]
    if parts:
        return [f"{'; '.join(parts)}."]
    return [] if result.fixed is None else ["Nothing to fix."]


def summary(result: CheckResult, paint: Paint = plain) -> list[str]:
    """Return the verdict, then a line on the fixes and one on the package versions, if any."""
    found = terminal.severity_counts([finding.severity for finding in result.findings], paint)
    details = [f"{counted(result.rules_applied, 'rule')} applied"]
    if undecided := {each.rule for each in result.undecided}:
        details.append(f"{len(undecided)} undecided")
    if result.silenced:
        details.append(f"{counted(len(result.silenced), 'finding')} silenced")
    found = found or paint("unknown" if result.unchecked else "pass", "No findings")
    verdict = f"{found} in {counted(len(result.files), 'file')} ({', '.join(details)})"
    if result.unchecked:
        parts = counted(len(result.unchecked), "part")
        verdict += paint("unknown", f", but {parts} could not be checked")
    verdict += "."
    versions = [f"{name} {r.version} ({r.source})" for name, r in sorted(result.releases.items())]
    checked_for = [printable(f"Checked for {', '.join(versions)}.")] if versions else []
    return [verdict, *_fix_counts(result), *checked_for]
