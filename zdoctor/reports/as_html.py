"""The HTML report: one page that needs no other file, no network and no script."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from zdoctor import __version__
from zdoctor.model.findings import CheckResult, Finding
from zdoctor.model.values import Location
from zdoctor.reports import check_text, items
from zdoctor.reports.terminal import counted, first_and_rest, printable

if TYPE_CHECKING:
    from zdoctor.model.estimate import EstimateResult, GpuEstimate
    from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult
    from zdoctor.model.rehearsal import Obstacle, RehearsalResult

_Excerpts = Mapping[tuple[str, int], str]
# Takes a text and the markup of a label for it, and returns their markup.
_Show = Callable[[str, str], str]


def render_check(result: CheckResult, fail_on: str) -> str:
    found = items.from_check(result)
    parts = _findings(result.findings, result.excerpts)
    for table in check_text.effective_tables(result):
        parts.append("<pre>" + "\n".join(map(_text, table)) + "</pre>")
    parts += _list("What was not checked", found.not_checked)
    parts += _list("Files", [f"{path} ({kind})" for path, kind in result.files.items()])
    status = "fail" if result.fails(fail_on) else "unknown" if result.findings else "pass"
    return _page("zdoctor", found, status, parts)


def render_probe(result: ProbeResult) -> str:
    found, parts = items.from_probe(result), _findings(result.findings, {})
    # Failed and unfinished runs come first.
    runs = sorted(result.runs, key=lambda run: run.status not in ("fail", "unknown"))
    parts += [_tag("h2", "The job"), _checks(result.checks)] if result.checks else []
    parts += [_tag("h2", "Runs"), *map(_run, runs)]
    parts += _list("Notes", found.notes)
    parts += _list("Machine", [f"{fact.topic}: {fact.text}" for fact in result.environment])
    title = f"zdoctor probe {result.config or ''}".strip()
    return _page(title, found, result.status, parts)


def render_rehearsal(result: RehearsalResult) -> str:
    from zdoctor.reports import rehearsal_text

    rows = (
        f"<tr>{_tag('td', name)}{_tag('td', status, status)}<td>{_lines(detail)}</td></tr>"
        for name, status, detail in result.phases
    )
    parts = [_tag("h2", "Phases"), f'<table class="phases">{"".join(rows)}</table>']
    parts += _findings(result.findings, result.check.excerpts, _lines)
    parts += [_tag("h2", "Could not rehearse")] if result.obstacles else []
    parts += map(_obstacle, result.obstacles)
    parts += _losses(result)
    parts += _list(rehearsal_text.CHANGES, rehearsal_text.changes(result))
    parts += _list(rehearsal_text.NOT_CHECKED, rehearsal_text.not_checked(result))
    parts += [_tag("p", line, "faint") for line in rehearsal_text.kept(result)]
    return _page("zdoctor rehearse", items.from_rehearsal(result), result.status, parts)


def render_estimate(result: EstimateResult) -> str:
    from zdoctor.reports import estimate_text as text

    headings, rows = text.table(result)
    cells = (("th", headings), *(("td", row) for row in rows))
    grid = "".join(f"<tr>{''.join(_tag(kind, each) for each in row)}</tr>" for kind, row in cells)
    parts = [_tag("h2", "One rank's GPU memory"), _memory_bar(result.gpu)]
    parts += [f'<div class="wide"><table class="sizes">{grid}</table></div>']
    parts += [_tag("p", "The table is in GiB.", "faint")]
    parts += _list("Host and disk", text.host_and_disk(result))
    parts += [_tag("h2", text.SUGGESTED)] if result.suggestions else []
    for each in result.suggestions:
        edits = "".join(_tag("li", text.edit(change)) for change in each.changes)
        parts.append(f"<article>{_tag('h3', text.outcome(each))}<ul>{edits}</ul></article>")
    parts += _list(text.NOT_MODELLED, [*map(str, result.not_modelled)])
    parts += _list(text.ASSUMED, result.assumptions)
    return _page("zdoctor estimate", items.from_estimate(result), result.status, parts)


def _memory_bar(gpu: GpuEstimate) -> str:
    """Draw the peak as one stacked bar, with a line at the GPU's capacity."""
    from zdoctor.model.environment import gibibytes
    from zdoctor.reports.estimate_text import stretches

    found = [(name, f"{title} {gibibytes(size)}", size) for name, title, size in stretches(gpu)]
    whole = sum(size for *_, size in found)
    bar = "".join(
        f'<span class="{name}" style="width:{size / whole:.3%}" title="{title}"></span>'
        for name, title, size in found
    )
    if gpu.capacity_bytes is not None:
        share = min(gpu.capacity_bytes / whole, 1)
        side = f"right:{1 - share:.3%}" if share > 0.5 else f"left:{share:.3%}"
        name = _text(f"{gpu.name}, {gibibytes(gpu.capacity_bytes)}")
        bar += f'<b class="{side.partition(":")[0]}" style="{side}">{name}</b>'
    legend = "".join(f'<li><span class="{name}"></span>{title}</li>' for name, title, _ in found)
    return f'<div class="memory"><div class="bar">{bar}</div><ul>{legend}</ul></div>'


def _losses(result: RehearsalResult) -> list[str]:
    """Draw each run by itself, since the resumed run may go on from any step of the first."""
    from zdoctor.reports import curves

    scale, figures = [*result.losses, *result.resumed_losses], ""
    for caption, losses in (
        ("First run.", result.losses),
        ("Resumed run, with its steps counted from the resume.", result.resumed_losses),
    ):
        if not all(map(math.isfinite, losses)):
            caption += " A cross marks a loss that is not finite."
        if chart := curves.chart(losses, scale=scale):
            figures += f"<figure>{chart}{_tag('figcaption', caption)}</figure>"
    return [_tag("h2", "Loss on rank 0"), f'<div class="sides">{figures}</div>'] if figures else []


def _obstacle(obstacle: Obstacle) -> str:
    reason, help_text, at = obstacle
    parts = [
        f"<p>{_tag('code', str(at))}</p>" if at else "",
        _lines(reason),
        _lines(help_text, "<b>Help:</b> ") if help_text else "",
    ]
    return f"<article>{''.join(parts)}</article>"


def _line(text: str, label: str = "") -> str:
    return f"<p>{label}{_text(text)}</p>"


def _lines(text: str, label: str = "") -> str:
    """Show the first line as a paragraph, and any others as they are."""
    first, rest = first_and_rest(text)
    return _line(first, label) + ("<pre>" + "\n".join(map(_text, rest)) + "</pre>") * bool(rest)


def _run(run: RunResult) -> str:
    from zdoctor.reports import curves

    size = f"{counted(run.world_size, 'rank')} on {run.device}, {run.duration_s:.1f} s"
    heading = f"{_text(items.title(run))} {_tag('span', run.status, run.status)}"
    keys = {
        "run": ("this run", run.losses),
        "reference": ("unsharded reference", run.reference_losses),
        "resumed": ("resumed", run.resumed_losses),
    }
    legend = "".join(f'<i class="{kind}"></i>{name}' for kind, (name, has) in keys.items() if has)
    figure = f"<figure>{curves.svg(run)}<figcaption>{legend}</figcaption></figure>"
    sides = figure * bool(run.losses) + f"<div>{_checks(run.checks)}</div>"
    return (
        f"<article><h3>{heading}</h3>{_tag('p', size, 'faint')}"
        f'<div class="sides">{sides}</div></article>'
    )


def _checks(checks: list[ProbeCheck]) -> str:
    rows = (
        f"<tr>{_tag('td', c.status, c.status)}<td>{'<br>'.join(map(_text, names.split(', ')))}</td>"
        f"{_tag('td', items.detail(c))}</tr>"
        for names, c in items.distinct(checks)
    )
    return f"<table>{''.join(rows)}</table>"


def _findings(findings: Sequence[Finding], excerpts: _Excerpts, show: _Show = _line) -> list[str]:
    articles = [_finding(finding, excerpts, show) for finding in findings]
    return [_tag("h2", "Findings"), *articles] if findings else []


def _finding(finding: Finding, excerpts: _Excerpts, show: _Show) -> str:
    def location(at: Location, message: str = "") -> str:
        line = check_text.shortened(excerpts.get((at.path, at.line), ""), at.column)
        return f"<p>{_tag('code', str(at))} {_text(message)}</p>" + _tag("pre", line) * bool(line)

    parts = [
        f"<h3>{_tag('span', finding.severity, finding.severity)} {_text(finding.rule)}</h3>",
        location(finding.at),
        show(finding.message, ""),
        *(_tag("p", line, "faint") for line in items.rank_lines(finding)),
        *(location(*each) for each in finding.related),
        show(finding.fix, "<b>Fix:</b> "),
    ]
    return f"<article>{''.join(parts)}</article>"


def _list(title: str, lines: Sequence[str]) -> list[str]:
    listed = "".join(_tag("li", line) for line in lines)
    return [_tag("h2", title), f"<ul>{listed}</ul>"] if lines else []


def _tag(name: str, text: str, style: str = "") -> str:
    attribute = f' class="{_text(style)}"' if style else ""
    return f"<{name}{attribute}>{_text(text)}</{name}>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _page(title: str, found: items.Items, status: str, parts: Iterable[str]) -> str:
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta name="generator" content="zdoctor {__version__}">',
        _tag("title", f"{title}: {found.verdict}"),
        f"<style>\n{Path(__file__).with_name('report.css').read_text()}</style>\n</head>\n<body>",
        _tag("h1", title),
        _tag("p", found.verdict, f"verdict {status}"),
        *(_tag("p", line, "faint") for line in found.context),
        *parts,
        "</body>\n</html>\n",
    ]
    # ASCII output matches the declared charset whatever the encoding of stdout is.
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode()
