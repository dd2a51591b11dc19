"""Selects rules by name, and runs them on setups."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib import import_module

from zdoctor.model.errors import UsageError
from zdoctor.model.findings import SEVERITIES, Finding, Undecided
from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.rules.base import Rule


def choose_rules(
    rules: Mapping[str, Rule], select: Iterable[str], ignore: Iterable[str]
) -> list[Rule]:
    """Return the rules in `select`, or all if it is empty, without the rules in `ignore`."""
    selected, ignored = rule_names(select, rules), rule_names(ignore, rules)
    return [r for r in rules.values() if r.name in (selected or rules) and r.name not in ignored]


def run_rules(setups: list[Setup], rules: list[Rule]) -> tuple[list[Finding], list[Undecided]]:
    """Return the findings, most severe first, and the rules that could not decide.

    Setups can share a file, so findings with the same rule, location and message are merged.
    """
    results = dict.fromkeys(r for setup in setups for rule in rules for r in rule.apply(setup))
    findings: dict[object, Finding] = {}
    for result in results:
        if isinstance(result, Finding):
            findings.setdefault((result.rule, result.at, result.message), result)
    undecided = [result for result in results if isinstance(result, Undecided)]
    return in_order(findings.values()), undecided


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Sort findings by severity, and then by location."""
    return sorted(findings, key=lambda each: (SEVERITIES.index(each.severity), each.at))


def rule_names(given: Iterable[str], rules: Mapping[str, object]) -> set[str]:
    """Split comma-separated rule names into a set. Raises UsageError for an unknown name."""
    names = {name.strip() for each in given for name in each.split(",")}
    if not names <= rules.keys():
        # The runtime rules are imported only now, so that they do not slow every check.
        rules = {**rules, **import_module("zdoctor.rules.runtime").RUNTIME_RULES}
    for name in sorted(names - set(rules)):
        guess = nearest(name, rules)
        hint = f"did you mean {guess}?" if guess else "'zdoctor rules' lists them."
        raise UsageError(f"there is no rule {name!r}; {hint}")
    return names
