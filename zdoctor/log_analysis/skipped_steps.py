"""Report skipped steps that keep the model from learning, and a loss that is NaN or infinite."""

from __future__ import annotations

from zdoctor.log_analysis import signatures
from zdoctor.log_analysis.loss_curve import MIN_SKIPS, LossCurve, SkipStreak
from zdoctor.model.findings import Related, Severity
from zdoctor.model.triage import LogFinding
from zdoctor.model.values import Location

RULE = "loss-scale-skips-steps"
# The same threshold as in the rule.
_HARMLESS_SCALE = 2**20
_MIN_NONFINITE_LOSSES = 3


def diagnose(curve: LossCurve, path: str) -> LogFinding | None:
    """Return a finding if `curve` shows too many skipped steps or a non-finite loss."""
    streak = curve.streak
    if (
        streak
        and streak.is_ongoing
        and streak.skips >= _min_skips(streak)
        and 4 * streak.skips >= streak.observed_steps
    ):
        if streak.losses.is_flat or (streak.last_scale is not None and streak.last_scale <= 1):
            return _finding(streak, "error", path)
        # A healthy run also skips its first steps while the scale falls from its default, so
        # require more skips or an unusually high initial scale.
        if streak.skips >= 2 * MIN_SKIPS or _started_too_high(streak):
            return _finding(streak, "warning", path)
    if curve.first_nonfinite and curve.nonfinite_count >= _MIN_NONFINITE_LOSSES:
        (line, text), signature = curve.first_nonfinite, signatures.by_name("loss-not-finite")
        message = "The loss is NaN or infinite from here to the end of the log."
        return LogFinding(
            signature.name, "error", message, signature.fix, Location(path, line), error=text
        )
    for each in filter(None, (curve.earlier_streak, streak)):
        steps = curve.steps or curve.progress
        if each.skips >= MIN_SKIPS and _started_too_high(each) and 10 * each.skips >= steps:
            return _finding(each, "warning", path)
    return None


def _min_skips(streak: SkipStreak) -> int:
    """Return how many skips to require: fewer if each logged norm stands for many steps."""
    return (
        MIN_SKIPS // 2
        if streak.source[0] == "norm" and streak.steps > 4 * streak.skips
        else MIN_SKIPS
    )


def _started_too_high(streak: SkipStreak) -> bool:
    """Return whether a lower initial loss scale would have avoided the skips."""
    return (streak.first_scale or 0) > _HARMLESS_SCALE and (streak.last_scale or 0) > 1


def _finding(streak: SkipStreak, severity: Severity, path: str) -> LogFinding:
    if streak.source[0] == "norm":
        message = (
            f"The gradient norm is NaN or infinite in {streak.skips} of "
            f"{streak.observed_steps} logged values (a loss scaler skips such steps)"
        )
    else:
        of_total = f" of {streak.observed_steps}" if streak.steps else ""
        message = f"{streak.skips}{of_total} steps were skipped because the gradients overflowed"
    message += ", up to the end of the log." if streak.is_ongoing else "; then the skips stopped."
    if streak.first_scale:
        message += f" The loss scale went from {streak.first_scale} to {streak.last_scale}."
    if streak.losses.count < 3:
        message += " The log shows too few losses to tell whether the model is learning."
    elif streak.is_ongoing:
        start, end = streak.losses.ends
        state = "is flat" if streak.losses.is_flat else "is still falling"
        state = "is rising" if end > start + 0.1 * abs(start) else state
        message += f" The loss {state}: it went from {start:.4g} to {end:.4g}."
    if _started_too_high(streak):
        rule, fix = RULE, "set initial_scale_power to 16, or use bf16."
    else:
        rule = "log/overflow-skips-steps"
        fix = (
            "train in bf16, or use a dynamic loss scale if you need fp16. If the gradients "
            "still overflow, lower the learning rate and look for NaN in the data."
        )
    # The rule is about a high initial scale, so do not suggest it if the log shows a low one.
    rules = (RULE,) if rule == RULE or streak.first_scale is None else ()
    last = Related(Location(path, streak.last_line), "the last skipped step")
    at = Location(path, streak.line)
    return LogFinding(rule, severity, message, fix, at, (last,), error=streak.text, rules=rules)
