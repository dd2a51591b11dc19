"""Builds the page that `zdoctor explain` shows for a rule."""

from __future__ import annotations

from zdoctor.facts import facts
from zdoctor.model.findings import RulePage
from zdoctor.rules.base import Rule


def page_of(rule: Rule) -> RulePage:
    """Combine a rule's docstring with the example that `make generate` takes from its evidence."""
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
