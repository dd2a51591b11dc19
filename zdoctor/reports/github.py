"""GitHub Actions' workflow commands, which annotate the lines of a pull request."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zdoctor.model.findings import CheckResult, Finding
from zdoctor.model.values import Location
from zdoctor.reports import items
from zdoctor.reports.terminal import printable

if TYPE_CHECKING:
    from zdoctor.model.estimate import EstimateResult
    from zdoctor.model.probe import ProbeResult
    from zdoctor.model.rehearsal import RehearsalResult

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def render_check(result: CheckResult) -> str:
    return _commands(items.from_check(result), "notice")


def render_probe(result: ProbeResult) -> str:
    return _commands(items.from_probe(result), "warning")


def render_rehearsal(result: RehearsalResult) -> str:
    # Every rehearsal has limits, so a warning is kept for one that left a phase out.
    is_whole = all(phase.status != "unknown" for phase in result.phases)
    return _commands(items.from_rehearsal(result), "notice" if is_whole else "warning")


def render_estimate(result: EstimateResult) -> str:
    found = items.from_estimate(result)
    # The verdict names the user's folder, which must not start a line of its own.
    short = f"zdoctor estimate: {result.verdict}"
    return _commands(found._replace(verdict=short, notes=[found.verdict, *found.notes]), "notice")


def _commands(found: items.Items, gap_level: str) -> str:
    """Keep users' text inside commands. On any other line, the runner could run it as one."""
    lines = [*map(_annotation, found.findings)]
    for obstacle in found.obstacles:
        title = {**_place(obstacle.at), "title": "zdoctor - could not rehearse"}
        lines.append(_command("error", title, items.obstacle_lines(obstacle)))
    notes = [*found.context, *found.notes] if found.notes else []
    # A step shows only ten annotations of a level, so each of these lists is one.
    for level, topic, texts in (
        (gap_level, "not checked", found.not_checked),
        ("notice", "notes", notes),
    ):
        lines += [_command(level, {"title": f"zdoctor - {topic}"}, texts)] if texts else []
    return "".join(f"{line}\n" for line in (*lines, found.verdict))


def _annotation(finding: Finding) -> str:
    location = {**_place(finding.at), "title": finding.rule}
    return _command(_LEVELS[finding.severity], location, items.finding_lines(finding))


def _place(at: Location | None) -> dict[str, object]:
    return {"file": at.path, "line": at.line, "col": at.column} if at else {}


def _command(level: str, properties: dict[str, object], lines: list[str]) -> str:
    listed = ",".join(f"{name}={_property(str(value))}" for name, value in properties.items())
    return f"::{level} {listed}::{'%0A'.join(map(_data, lines))}"


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return "%0A".join(map(_data, text.split("\n"))).replace(":", "%3A").replace(",", "%2C")
