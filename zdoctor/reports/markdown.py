"""Markdown, for a job's summary page or a comment on a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from zdoctor.model.findings import CheckResult, Finding
from zdoctor.reports import check_text, items
from zdoctor.reports.terminal import page, printable

if TYPE_CHECKING:
    from zdoctor.model.probe import ProbeResult

# Characters that Markdown would read as inline markup, an automatic link or the start of a block.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )"
)
# GitHub notifies the user in an @mention even if it is escaped, but not inside a code span.
_MENTION = re.compile(r"(\S*@\S+)")


def render_check(result: CheckResult) -> str:
    found = items.from_check(result)
    blocks = _head("zdoctor", found)
    for finding in result.findings:
        blocks += _finding(finding, result.excerpts.get((finding.at.path, finding.at.line)))
    for job in result.effective or ():
        blocks.append(_fenced(check_text.effective(job)))
    return page([*blocks, *_section("What was not checked", found.not_checked)])


def render_probe(result: ProbeResult) -> str:
    from zdoctor.reports import probe_text

    found = items.from_probe(result)
    blocks = [*_head("zdoctor probe", found), _table(*probe_text.table(result))]
    for name, checks in items.groups(result):
        is_run = checks is not result.checks
        shown = [
            f"{names}: {check.status}, {items.detail(check)}"
            for names, check in items.distinct(checks)
            if not is_run or check.status in ("fail", "unknown")
        ]
        blocks += _section(name if is_run else "The job", shown)
    for finding in result.findings:
        blocks += _finding(finding, None)
    return page([*blocks, *_section("Notes", found.notes)])


def _head(title: str, found: items.Items) -> list[list[str]]:
    return [[f"## {title}"], [f"**{_text(found.verdict)}**"], [*map(_text, found.context)]]


def _finding(finding: Finding, line: str | None) -> list[list[str]]:
    excerpt = check_text.shortened(line or "", finding.at.column)
    return [
        [f"### {finding.severity} {_code(finding.rule)} at {_code(str(finding.at))}"],
        _fenced([excerpt]) if excerpt else [],
        [_text(finding.message)],
        [f"- {_code(str(each.at))}: {_text(each.message)}" for each in finding.related],
        [f"**Fix:** {_text(finding.fix)}"],
    ]


def _section(title: str, lines: Sequence[str]) -> list[list[str]]:
    return [[f"### {_text(title)}"], [f"- {_text(line)}" for line in lines]] if lines else []


def _table(headings: list[str], rows: list[list[str]]) -> list[str]:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(_text, cells))} |"

    return [line(headings), "|---" * len(headings) + "|", *map(line, rows)]


def _text(text: str) -> str:
    parts = _MENTION.split(printable(text).strip())
    return "".join(
        _code(part) if odd % 2 else _MARKUP.sub(r"\\\g<0>", part) for odd, part in enumerate(parts)
    )


def _code(text: str) -> str:
    ticks, space = _longer_than_any(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{printable(text)}{space}{ticks}"


def _fenced(lines: list[str]) -> list[str]:
    fence = _longer_than_any("\n".join(lines), 3)
    return [f"{fence}text", *map(printable, lines), fence]


def _longer_than_any(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
