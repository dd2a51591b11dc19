"""Explain a failed check from the run's events and from the findings of `zdoctor check`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from zdoctor.launch.outcome import Outcome
from zdoctor.model.findings import Finding
from zdoctor.model.probe import ProbeCheck, RunResult

# A schedule's peak may fall between two steps, so the observed peak may differ by this factor.
_LR_TOLERANCE_FACTOR = 1.25
_NUMERICS_RULES = "schedule|-lr$|loss-scale|fp16-without|accumulation|clipping"
# For each check, a pattern that matches the names of the rules that could explain its failure.
_RELATED_RULES = {
    "loss-falls": _NUMERICS_RULES,
    "parity": _NUMERICS_RULES,
    "gradient-norm": _NUMERICS_RULES,
    "checkpoint-round-trip": "pickl|checkpoint|hparams|resume",
}
_ERROR_NAME = re.compile(r"\b[A-Z]\w+(?:Error|Exception)\b")


def flat_loss_causes(run: Outcome, configured_lr: float) -> list[str]:
    """Return everything observed in `run` that could explain a loss that does not fall."""
    causes = [skipped_steps(run), wrong_peak_lr(run, configured_lr), unchanged_parameters(run)]
    return [cause for cause in causes if cause]


def skipped_steps(run: Outcome) -> str | None:
    """Describe the steps that loss-scale overflow skipped. The text is empty if there were none."""
    steps = run.of_kind("step")
    skipped = sum(event["skipped"] for event in steps)
    return f"loss-scale overflow skipped {skipped} of {len(steps)} steps" * (skipped > 0)


def wrong_peak_lr(run: Outcome, configured_lr: float) -> str | None:
    """Describe a peak learning rate that is far from `configured_lr`, or return None.

    The peak is read from the optimizer as it steps, so it does not depend on what the trainer logs.
    """
    for event in run.of_kind("updates") if configured_lr else ():
        if event["peak_lr"] is not None:
            ratio = event["peak_lr"] / configured_lr
            # The schedule may have passed its peak while steps were skipped.
            if ratio > _LR_TOLERANCE_FACTOR or (
                ratio < 1 / _LR_TOLERANCE_FACTOR and not skipped_steps(run)
            ):
                return f"the learning rate peaked at {ratio:.2g} times the configured value"
    return None


def unchanged_parameters(run: Outcome) -> str | None:
    """Describe the trainable parameters that never changed, or return None."""
    for event in run.of_kind("updates"):
        if event["unchanged"] == event["parameters"]:
            return "no parameter changed"
        if event["unchanged"]:
            counts = f"{event['unchanged']} of {event['parameters']} parameters"
            return f"{counts} never changed, such as {', '.join(event['examples'])}"
    return None


def link_rules(run: RunResult, findings: Sequence[Finding]) -> RunResult:
    """Return `run` with the related findings named in each failed check."""
    return replace(run, checks=[_link_check(check, findings) for check in run.checks])


def _link_check(check: ProbeCheck, findings: Sequence[Finding]) -> ProbeCheck:
    def is_related(finding: Finding) -> bool:
        if check.name in _RELATED_RULES:
            return finding.severity != "note" and bool(
                re.search(_RELATED_RULES[check.name], finding.rule)
            )
        predicted_errors = _ERROR_NAME.findall(finding.message)
        return check.name == "finished" and any(
            f" raised {e}" in check.detail for e in predicted_errors
        )

    related = [*filter(is_related, findings)] if check.status == "fail" else []
    if not related:
        return check
    named = ", ".join(f"{each.rule} ({each.at.path}:{each.at.line})" for each in related)
    rules = tuple(dict.fromkeys(each.rule for each in related))
    return replace(check, detail=f"{check.detail}; see the rule {named}", rules=rules)
