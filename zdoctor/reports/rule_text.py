"""A rule's page, for people."""

from __future__ import annotations

from zdoctor.model.findings import RulePage
from zdoctor.reports.terminal import page, paragraph, printable

_WHERE = "where the setting is in JSON or YAML and one answer is right"
_FIXES = {
    None: "None: check --fix leaves it to you.",
    "safe": f"Safe: check --fix mends it, {_WHERE}.",
    "unsafe": f"Unsafe: check --fix --unsafe-fixes mends it, {_WHERE}.",
    "safe or unsafe": f"Safe or unsafe, by the case: check --fix mends it, {_WHERE}. Each "
    "finding says whether that takes --unsafe-fixes.",
}


def render(rule: RulePage) -> str:
    blocks = [[f"{rule.name} ({rule.severity})", *paragraph(rule.summary)]]
    blocks += [paragraph(" ".join(part.split())) for part in rule.explanation.split("\n\n")]
    if rule.example:
        example = [printable(f"  {line}") for line in rule.example.splitlines()]
        blocks.append(["Example, broken (-) and mended (+):", *example])
        blocks.append(
            ["Finding:", *paragraph(rule.message or ""), *paragraph(f"help: {rule.fix}", hanging=6)]
        )
    blocks.append(["Fix:", *paragraph(_FIXES[rule.fixes])])
    blocks.append(["Evidence:", *paragraph(rule.proof or ""), *paragraph(f"In {rule.evidence}.")])
    blocks.append(
        ["Releases:", *paragraph(rule.releases or "No release is known to be free of it.")]
    )
    return page(blocks)
