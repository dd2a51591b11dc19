"""Markdown, for a job's summary page or a comment on a pull request."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from zdoctor.model.findings import CheckResult, Finding
from zdoctor.reports import check_text, items
from zdoctor.reports.color import plain
from zdoctor.reports.terminal import first_and_rest, folded, page, printable, status_word

if TYPE_CHECKING:
    from zdoctor.model.estimate import EstimateResult
    from zdoctor.model.probe import ProbeResult
    from zdoctor.model.rehearsal import RehearsalResult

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
    blocks += map(_fenced, check_text.effective_tables(result))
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


def render_rehearsal(result: RehearsalResult) -> str:
    from zdoctor.reports import rehearsal_text

    rows = [[name, status_word(status, plain), folded(why)] for name, status, why in result.phases]
    blocks = _head("zdoctor rehearse", items.from_rehearsal(result))
    blocks += [_table(["phase", "status", "detail"], rows)] if rows else []
    if curves := rehearsal_text.loss_lines(result):
        blocks.append(_fenced(curves))
    for finding in result.findings:
        line = result.check.excerpts.get((finding.at.path, finding.at.line))
        blocks += _finding(finding, line, _lines)
    for reason, help_text, at in result.obstacles:
        blocks += [["### Could not rehearse" + f" at {_code(str(at))}" * bool(at)], *_lines(reason)]
        blocks += _lines(help_text, "**Help:** ") if help_text else []
    blocks += _section(rehearsal_text.CHANGES, rehearsal_text.changes(result))
    blocks += _section(rehearsal_text.NOT_CHECKED, rehearsal_text.not_checked(result))
    return page([*blocks, [*map(_text, rehearsal_text.kept(result))]])


def render_estimate(result: EstimateResult) -> str:
    from zdoctor.reports import estimate_text as text

    head, verdict, context = _head("zdoctor estimate", items.from_estimate(result))
    return page(
        [
            *(head, verdict, *([line] for line in context)),
            ["One rank's GPU memory, in GiB:"],
            _table(*text.table(result)),
            _fenced(text.bar(result.gpu)),
            [f"- {_text(line)}" for line in text.host_and_disk(result)],
            *_section(text.SUGGESTED, [*map(text.advice, result.suggestions)]),
            *_section(text.NOT_MODELLED, [*map(str, result.not_modelled)]),
            *_section(text.ASSUMED, result.assumptions),
        ]
    )


def _line(text: str, label: str = "") -> list[list[str]]:
    return [[label + _text(text)]]


def _lines(text: str, label: str = "") -> list[list[str]]:
    """Show the first line as a paragraph, and any others as they are."""
    first, rest = first_and_rest(text)
    return [*_line(first, label), _fenced(rest) if rest else []]


def _head(title: str, found: items.Items) -> list[list[str]]:
    return [[f"## {title}"], [f"**{_text(found.verdict)}**"], [*map(_text, found.context)]]


def _finding(
    finding: Finding, line: str | None, show: Callable[[str, str], list[list[str]]] = _line
) -> list[list[str]]:
    excerpt = check_text.shortened(line or "", finding.at.column)
    heading = f"### {finding.severity} {_code(finding.rule)} at {_code(str(finding.at))}"
    return [
        [heading + check_text.on_ranks(finding)],
        _fenced([excerpt]) if excerpt else [],
        *show(finding.message, ""),
        [f"- {_code(str(each.at))}: {_text(each.message)}" for each in finding.related],
        *show(finding.fix, "**Fix:** "),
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
