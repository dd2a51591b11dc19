"""GitHub Actions' workflow commands, which annotate the lines of a pull request."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zdoctor.model.findings import CheckResult, Finding
from zdoctor.reports import items
from zdoctor.reports.terminal import printable

if TYPE_CHECKING:
    from zdoctor.model.probe import ProbeResult

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def render_check(result: CheckResult) -> str:
    return _commands(items.from_check(result), "notice")


def render_probe(result: ProbeResult) -> str:
    return _commands(items.from_probe(result), "warning")


def _commands(found: items.Items, gap_level: str) -> str:
    """Keep users' text inside commands. On any other line, the runner could run it as one."""
    lines = [*map(_annotation, found.findings)]
    notes = [*found.context, *found.notes] if found.notes else []
    # A step shows only ten annotations of a level, so each of these lists is one.
    for level, title, texts in (
        (gap_level, "not checked", found.not_checked),
        ("notice", "notes", notes),
    ):
        lines += [_command(level, {"title": f"zdoctor - {title}"}, texts)] if texts else []
    return "".join(f"{line}\n" for line in (*lines, found.verdict))


def _annotation(finding: Finding) -> str:
    at = finding.at
    location = {"file": at.path, "line": at.line, "col": at.column, "title": finding.rule}
    return _command(_LEVELS[finding.severity], location, items.finding_lines(finding))


def _command(level: str, properties: dict[str, object], lines: list[str]) -> str:
    listed = ",".join(f"{name}={_property(str(value))}" for name, value in properties.items())
    return f"::{level} {listed}::{'%0A'.join(map(_data, lines))}"


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return "%0A".join(map(_data, text.split("\n"))).replace(":", "%3A").replace(",", "%2C")
