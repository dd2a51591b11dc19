"""A rule's page, for people."""

from __future__ import annotations

from zdoctor.model.findings import RulePage
from zdoctor.reports.terminal import page, paragraph, printable


def render(rule: RulePage) -> str:
    blocks = [[f"{rule.name} ({rule.severity})", *paragraph(rule.summary)]]
    blocks += [paragraph(" ".join(part.split())) for part in rule.explanation.split("\n\n")]
    if rule.example:
        example = [printable(f"  {line}") for line in rule.example.splitlines()]
        blocks.append(["Example, broken (-) and mended (+):", *example])
        blocks.append(
            ["Finding:", *paragraph(rule.message or ""), *paragraph(f"help: {rule.fix}", hanging=6)]
        )
    blocks.append(["Evidence:", *paragraph(rule.proof or ""), *paragraph(f"In {rule.evidence}.")])
    blocks.append(
        ["Releases:", *paragraph(rule.releases or "No release is known to be free of it.")]
    )
    return page(blocks)
