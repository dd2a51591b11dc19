"""Writes docs/rules.md, and the examples that `zdoctor explain` shows, from the rules and their
evidence. A test fails when either is stale."""

import difflib
import json
import os
from itertools import groupby
from pathlib import Path

import yaml

import zdoctor
from zdoctor.api import first_steps
from zdoctor.facts import facts
from zdoctor.rules.registry import RULES
from zdoctor.rules.runtime import RUNTIME_RULES

ROOT = Path(__file__).parent.parent
FAMILIES = {
    "files": "Files",
    "releases": "Package versions",
    "deepspeed": "DeepSpeed",
    "torch": "Any training loop",
    "lightning": "Lightning and Fabric",
    "hydra": "Hydra",
    "transformers": "Transformers",
    "peft": "PEFT and quantization",
    "trl": "TRL",
    "accelerate": "Accelerate",
    "espnet": "ESPnet",
    "launchers": "Launchers",
    "slurm": "SLURM",
}


def evidence_of(rule):
    return yaml.safe_load((ROOT / rule.evidence / "evidence.yaml").read_text())


def first_finding(rule):
    options = {"gpus": 2, **evidence_of(rule).get("check", {})}
    report = zdoctor.check(ROOT / rule.evidence / "bad", select=rule.name, **options)
    return report.findings[0]


def example(rule, finding):
    """The files that differ, and the one with the finding, as a diff from bad/ to good/."""
    bad, good = (ROOT / rule.evidence / side for side in ("bad", "good"))
    names = {
        path.relative_to(side) for side in (bad, good) for path in side.rglob("*") if path.is_file()
    }
    lines = []
    for name in sorted(name for name in names if "__pycache__" not in name.parts):
        old, new = (
            (side / name).read_text().splitlines() if (side / name).exists() else []
            for side in (bad, good)
        )
        if old != new or os.path.abspath(finding.at.path) == str(bad / name):
            marked = (line for line in difflib.ndiff(old, new) if not line.startswith("?"))
            is_shown = [
                line.rstrip()
                for line in marked
                if line[2:].strip() and not line.startswith(("  import ", "  from "))
            ]
            lines += [f"{name}:", *is_shown]
    return "\n".join(lines)


def outcome(expected):
    if "hangs" in expected:
        return "waits in a collective for a rank that has exited"
    if expected.get("prints") == "finished":
        return "finishes"
    return (
        f'raises "{expected["raises"]}"'
        if "raises" in expected
        else f'prints "{expected["prints"]}"'
    )


def proof(rule):
    evidence = evidence_of(rule)
    if "bad" in evidence:
        return (
            f"Run on CPU ranks: the broken example {outcome(evidence['bad'])}, and the fixed one "
            f"{outcome(evidence['good'])}."
        )
    source = evidence.get("source")
    read = f' Read in the source: {source["file"]}, at "{source["has"]}".' if source else ""
    return f"Not run, because {evidence['not_run']}.{read}"


def runtime_example(rule):
    """The edits that break a healthy job, as a diff from the broken job to the healthy one."""
    evidence = evidence_of(rule)
    good = bad = (ROOT / "rules/rehearsal/jobs" / evidence["job"] / "train.py").read_text()
    for edit in evidence["edits"]:
        bad = bad.replace(edit["old"], edit["new"])
    diff = [*difflib.unified_diff(bad.splitlines(), good.splitlines(), lineterm="")][3:]
    lines = (
        "  ..." if line.startswith("@@") else f"{line[0]} {line[1:]}".rstrip() for line in diff
    )
    return {
        "fix": evidence["finding"]["fix"],
        "example": "\n".join(["train.py:", *filter(None, lines)]),
        "proof": f'Rehearsed on CPU ranks: the finding for the broken example says "'
        f'{evidence["finding"]["says"]}", and the fixed one passes.',
    }


def examples():
    found = {name: first_finding(rule) for name, rule in RULES.items()}
    return {
        name: {
            "message": found[name].message,
            "fix": found[name].fix,
            "example": example(rule, found[name]),
            "proof": proof(rule),
        }
        for name, rule in RULES.items()
    } | {name: runtime_example(each.rule) for name, each in RUNTIME_RULES.items()}


def family_of(rule):
    return rule.evidence.split("/")[1]


def page():
    packages = ("torch", "deepspeed", "lightning", "transformers", "accelerate", "espnet")
    releases = ", ".join(f"{name} {facts(name)['version']}" for name in packages)
    replayed = sum("bad" in evidence_of(rule) for rule in RULES.values())
    lines = [
        "<!-- Written by scripts/write_rule_reference.py from zdoctor/rules/ and rules/. -->",
        "# Rules",
        "",
        f"`check` has {len(RULES)} rules. The evidence of {replayed} has run on CPU ranks; the "
        "others are marked",
        "*not run*, and [rules/README.md](../rules/README.md) says what they rely on. The "
        "versions are",
        f"{releases}.",
        "",
        "The severity is the worst that a rule reports, and its name links to its evidence.",
        "`zdoctor explain RULE` shows a broken and a fixed example. A [fix](fixes.md) is",
        "applied by `check --fix`, if the setting is in JSON or YAML; an unsafe one needs",
        "`--unsafe-fixes`. [The last section](#a-running-job) has the rules of `rehearse`.",
    ]
    ordered = sorted(RULES.values(), key=lambda rule: list(FAMILIES).index(family_of(rule)))
    for family, rules in groupby(ordered, family_of):
        lines += ["", f"## {FAMILIES[family]}", ""]
        lines += ["| rule | severity | fix | fault |", "|---|---|---|---|"]
        for rule in rules:
            notes = [f"*{rule.releases}.*"] * bool(rule.releases) + ["*Not run.*"] * (
                "bad" not in evidence_of(rule)
            )
            text = " ".join([rule.summary, *rule.explanation.split(), *notes])
            link = f"[{rule.name}](../{rule.evidence})"
            lines.append(f"| {link} | {rule.severity} | {rule.fixes or ''} | {text} |")
    lines += [
        "",
        "## A running job",
        "",
        f"[A rehearsal](rehearse.md) applies these {len(RUNTIME_RULES)} rules to what it records.",
        "[Preflight](live.md#the-first-steps) applies those that are marked to a real job.",
        "",
        "| rule | severity | Preflight | fault |",
        "|---|---|---|---|",
    ]
    for name, each in RUNTIME_RULES.items():
        rule, mark = each.rule, "yes" * (name in first_steps.RULES)
        text = " ".join([rule.summary, *rule.explanation.split()])
        lines.append(f"| [{name}](../{rule.evidence}) | {rule.severity} | {mark} | {text} |")
    return "\n".join(lines) + "\n"


def render():
    drawn = json.dumps(examples(), indent=1, sort_keys=True) + "\n"
    return {ROOT / "docs" / "rules.md": page(), ROOT / "zdoctor" / "facts" / "examples.json": drawn}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
