"""Says why a check failed, where the run's events or the rules can tell."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from zdoctor.launch.outcome import Outcome
from zdoctor.model.findings import Finding
from zdoctor.model.probe import ProbeCheck, RunResult

# A schedule need not touch its peak at a whole step.
_RATE_FACTOR = 1.25
_OF_NUMBERS = "schedule|-lr$|loss-scale|fp16-without|accumulation|clipping"
# For each check, the names of the rules that are about what it sees.
_RULES_ABOUT = {
    "loss-falls": _OF_NUMBERS,
    "parity": _OF_NUMBERS,
    "gradient-norm": _OF_NUMBERS,
    "checkpoint-round-trip": "pickl|checkpoint|hparams|resume",
}
_ERROR_NAME = re.compile(r"\b[A-Z]\w+(?:Error|Exception)\b")


def of_flat_loss(run: Outcome, asked_rate: float) -> list[str]:
    causes = [skipped_steps(run), wrong_rate(run, asked_rate), idle_parameters(run)]
    return [cause for cause in causes if cause]


def skipped_steps(run: Outcome) -> str | None:
    steps = run.of_kind("step")
    skipped = sum(event["skipped"] for event in steps)
    return f"overflows of the loss scale skipped {skipped} of {len(steps)} steps" * (skipped > 0)


def wrong_rate(run: Outcome, asked_rate: float) -> str | None:
    """Seen in the optimizer as it steps, whatever the trainer logs."""
    for event in run.of_kind("updates") if asked_rate else ():
        if event["peak_rate"] is not None:
            share = event["peak_rate"] / asked_rate
            # The schedule may have passed its peak while steps were skipped.
            if share > _RATE_FACTOR or (share < 1 / _RATE_FACTOR and not skipped_steps(run)):
                return f"the learning rate peaked at {share:.2g} times the one asked for"
    return None


def idle_parameters(run: Outcome) -> str | None:
    for event in run.of_kind("updates"):
        if event["unchanged"] == event["parameters"]:
            return "no parameter changed"
        if event["unchanged"]:
            counts = f"{event['unchanged']} of {event['parameters']} parameters"
            return f"{counts} never changed, such as {', '.join(event['examples'])}"
    return None


def with_rules(run: RunResult, findings: Sequence[Finding]) -> RunResult:
    return replace(run, checks=[_with_rules(check, findings) for check in run.checks])


def _with_rules(check: ProbeCheck, findings: Sequence[Finding]) -> ProbeCheck:
    def is_about(finding: Finding) -> bool:
        if check.name in _RULES_ABOUT:
            return finding.severity != "note" and bool(
                re.search(_RULES_ABOUT[check.name], finding.rule)
            )
        foretold = _ERROR_NAME.findall(finding.message)
        return check.name == "finished" and any(f" raised {e}" in check.detail for e in foretold)

    found = [*filter(is_about, findings)] if check.status == "fail" else []
    if not found:
        return check
    named = ", ".join(f"{each.rule} ({each.at.path}:{each.at.line})" for each in found)
    rules = tuple(dict.fromkeys(each.rule for each in found))
    return replace(check, detail=f"{check.detail}; see the rule {named}", rules=rules)
