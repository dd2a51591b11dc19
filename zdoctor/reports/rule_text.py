"""The text of `zdoctor rules` and `zdoctor explain`."""

from __future__ import annotations

from collections.abc import Sequence

from zdoctor.model.findings import RulePage, Severity
from zdoctor.reports.color import Paint, diff_line, plain
from zdoctor.reports.terminal import page, paragraph, printable, section, titled

_WHEN = "if the setting is in JSON or YAML and only one correction is right"
_AUTOFIX = {
    None: "None. This has to be fixed by hand.",
    "safe": f"Safe. check --fix applies it, {_WHEN}.",
    "unsafe": f"Unsafe. check --fix --unsafe-fixes applies it, {_WHEN}.",
    "safe or unsafe": f"Safe or unsafe, depending on the case. check --fix applies it, {_WHEN}. "
    "Each finding says whether it needs --unsafe-fixes.",
}


def render_list(rules: Sequence[tuple[str, Severity, str]], paint: Paint = plain) -> str:
    """Return one line for each (name, severity, summary)."""
    width = max(len(name) for name, _, _ in rules)
    return "".join(
        f"{name:{width}}  {paint(severity, f'{severity:7}')}  {summary}\n"
        for name, severity, summary in rules
    )


def render(rule: RulePage, paint: Paint = plain) -> str:
    title = f"{paint('heading', rule.name)} ({paint(rule.severity, rule.severity)})"
    blocks = [[title, *paragraph(rule.summary)]]
    blocks += [paragraph(" ".join(part.split())) for part in rule.explanation.split("\n\n")]
    sections = {}
    if rule.example:
        example = [f"  {diff_line(printable(line), paint)}" for line in rule.example.splitlines()]
        sections["Example, broken (-) and fixed (+):"] = example
        sections["Finding:"] = paragraph(rule.message or "")
        sections["Finding:"] += titled("help:", rule.fix or "", "help", paint)
    sections["Autofix:"] = paragraph(_AUTOFIX[rule.fixes])
    sections["Evidence:"] = [*paragraph(rule.proof or ""), *paragraph(f"In {rule.evidence}.")]
    sections["Affected versions:"] = paragraph(
        rule.releases or "No version is known to be free of it."
    )
    return page([*blocks, *(section(name, lines, paint) for name, lines in sections.items())])
