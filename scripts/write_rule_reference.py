"""Writes docs/rules.md from the rules' docstrings. A test fails when it is stale."""

from pathlib import Path

from zdoctor.facts import facts
from zdoctor.rules import RULES

PAGE = Path(__file__).parent.parent / "docs" / "rules.md"


def render():
    releases = ", ".join(f"{p} {facts(p)['version']}" for p in ("torch", "deepspeed", "lightning"))
    lines = [
        "<!-- Written by scripts/write_rule_reference.py from zdoctor/rules/. -->",
        "# Rules",
        "",
        f"Each rule's evidence has run on CPU ranks with {releases}.",
        "[rules/README.md](../rules/README.md) says how. The severity is the worst that the rule",
        "reports.",
        "",
        "| rule | severity | fault |",
        "|---|---|---|",
        *(f"| [{r.name}](#{r.name}) | {r.severity} | {r.summary} |" for r in RULES.values()),
    ]
    for rule in RULES.values():
        evidence = f"Evidence: [{rule.evidence}](../{rule.evidence})"
        lines += ["", f"## {rule.name}", "", rule.explanation, "", evidence]
    return {PAGE: "\n".join(lines) + "\n"}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
