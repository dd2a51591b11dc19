"""A rule's page: its docstring, with what `make generate` has drawn from its evidence."""

from __future__ import annotations

from zdoctor.facts import facts
from zdoctor.model.findings import RulePage
from zdoctor.rules.base import Rule


def page_of(rule: Rule) -> RulePage:
    generated = facts("examples").get(rule.name, {})
    return RulePage(
        rule.name,
        rule.severity,
        rule.summary,
        rule.explanation,
        rule.evidence,
        rule.releases,
        generated.get("message"),
        generated.get("fix"),
        generated.get("example", ""),
        generated.get("proof"),
        rule.fixes,
    )
