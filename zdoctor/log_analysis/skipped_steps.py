"""Judges the curve: skips that keep the model from learning, or a loss that is no number."""

from __future__ import annotations

from zdoctor.log_analysis import signatures
from zdoctor.log_analysis.loss_curve import MANY_SKIPS, Curve, Spell
from zdoctor.model.findings import Related, Severity
from zdoctor.model.triage import LogFinding
from zdoctor.model.values import Location

RULE = "loss-scale-skips-steps"
# As in that rule.
_HARMLESS_SCALE = 2**20
_LOST_LOSSES = 3


def judge(curve: Curve, path: str) -> LogFinding | None:
    spell = curve.spell
    if (
        spell
        and spell.goes_on
        and spell.skips >= _enough(spell)
        and 4 * spell.skips >= spell.chances
    ):
        if spell.losses.is_flat or (spell.last_scale is not None and spell.last_scale <= 1):
            return _finding(spell, "error", path)
        # With the scale on its way down from the usual start, this is how a sound run begins.
        if spell.skips >= 2 * MANY_SKIPS or _is_too_high(spell):
            return _finding(spell, "warning", path)
    if curve.lost and curve.lost_losses >= _LOST_LOSSES:
        (line, text), told = curve.lost, signatures.named("loss-not-finite")
        message = "The loss is NaN or infinite from here to the end of the log."
        return LogFinding(told.name, "error", message, told.fix, Location(path, line), error=text)
    for each in filter(None, (curve.earlier, spell)):
        steps = curve.steps or curve.progress
        if each.skips >= MANY_SKIPS and _is_too_high(each) and 10 * each.skips >= steps:
            return _finding(each, "warning", path)
    return None


def _enough(spell: Spell) -> int:
    """One logged norm stands for many steps."""
    return (
        MANY_SKIPS // 2
        if spell.voice[0] == "norm" and spell.steps > 4 * spell.skips
        else MANY_SKIPS
    )


def _is_too_high(spell: Spell) -> bool:
    """Whether a lower start would have spared the skips."""
    return (spell.first_scale or 0) > _HARMLESS_SCALE and (spell.last_scale or 0) > 1


def _finding(spell: Spell, severity: Severity, path: str) -> LogFinding:
    if spell.voice[0] == "norm":
        message = (
            f"The gradient norm is NaN or infinite in {spell.skips} of {spell.chances} reports; a "
            "loss scaler skips such a step"
        )
    else:
        share = f" of {spell.chances}" if spell.steps else ""
        message = f"{spell.skips}{share} steps were skipped because the gradients overflowed"
    message += ", up to the end of the log." if spell.goes_on else "; then the skips stopped."
    if spell.first_scale:
        message += f" The loss scale went from {spell.first_scale} to {spell.last_scale}."
    if spell.losses.count < 3:
        message += " The log shows too few losses to tell whether the model learns."
    elif spell.goes_on:
        start, end = spell.losses.ends
        state = "is flat" if spell.losses.is_flat else "still falls"
        state = "rises" if end > start + 0.1 * abs(start) else state
        message += f" The loss {state}: {start:.4g}, then {end:.4g}."
    if _is_too_high(spell):
        rule, fix = RULE, "set initial_scale_power to 16, or use bf16."
    else:
        rule = "log/overflow-skips-steps"
        fix = (
            "train in bf16, and with a dynamic loss scale if it must be fp16. If the gradients "
            "overflow even so, lower the learning rate and look for NaN in the data."
        )
    # A scale that is known to be low is not what the rule is about.
    rules = (RULE,) if rule == RULE or spell.first_scale is None else ()
    last = Related(Location(path, spell.last_line), "the last skip")
    at = Location(path, spell.line)
    return LogFinding(rule, severity, message, fix, at, (last,), error=spell.text, rules=rules)
