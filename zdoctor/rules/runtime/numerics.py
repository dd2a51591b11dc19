"""Rules for steps that are not taken, or that do not move the weights as they should."""

from __future__ import annotations

import math
from collections.abc import Iterator

from zdoctor.model.events import Backward, Weights
from zdoctor.model.findings import Severity
from zdoctor.model.trace import Runs, Trace
from zdoctor.rules.runtime.base import Symptom, called, here, runtime_rule, some
from zdoctor.rules.runtime.gradients import without_gradient

# A loss scaler that starts at 2**32 finds its scale in fewer skipped steps than this.
_HOPELESS_SKIPS = 34
_MIN_STEPS = 3
# Below this rate, rounding alone can keep all weights as they are.
_VISIBLE_RATE = 1e-5
_MOSTLY = 0.5


def _skips_forever(trace: Trace) -> bool:
    last = trace.steps[-_HOPELESS_SKIPS:]
    return len(last) == _HOPELESS_SKIPS and all(each.is_skipped for each in last)


def _has_bad_loss(trace: Trace) -> bool:
    """Return whether the loss stays inf or NaN. A loss scaler gets over a single one."""
    losses = [each.loss for each in trace.steps if each.loss is not None][-_MIN_STEPS:]
    return bool(losses) and not any(map(math.isfinite, losses))


def _broken_weights(trace: Trace) -> Weights | None:
    """Return the first weights in which a parameter that was finite no longer is."""
    for process in trace.ranks.values():
        history = process.all(Weights)
        for weights in history:
            if set(weights.not_finite) - set(history[0].not_finite):
                return weights
    return None


@runtime_rule("error", "step", confirms="step-bypasses-engine")
def no_optimizer_step(runs: Runs) -> Iterator[Symptom]:
    """The job computes gradients and has an optimizer, but never takes a step."""
    trace = runs.first
    backwards, optimizers = trace.leader.all(Backward), trace.notes("optimizer")
    if trace.is_complete and backwards and optimizers and not trace.steps:
        yield Symptom(
            f"After {len(backwards)} backward passes, the {optimizers[0].detail} optimizer has not "
            "taken a step, so the model never changes.",
            "call optimizer.step(), and check the condition that it is under.",
            [*here(backwards[0].stack, ""), *here(optimizers[0].stack, "the optimizer")],
            trace.ranks,
        )


@runtime_rule("error", "start", confirms="weights-left-empty")
def weights_uninitialized(runs: Runs) -> Iterator[Symptom]:
    """After `to_empty`, parameters or buffers get no values, so the model runs on stale memory.

    A checkpoint does not restore a buffer that is not persistent, such as rotary frequencies. For
    buffers alone this is a warning, since a cache may be filled later.
    """
    seen = [each for trace in runs.judged for each in trace.observed("uninitialized")]
    for each in seen[:1]:
        yield Symptom(
            f"At the first forward pass, nothing has been written to {some(each.facts['names'])} "
            "since this call allocated the memory.",
            "initialize or load every parameter and buffer after to_empty().",
            called(each.stack, ""),
            runs.first.ranks,
            None if each.facts["has_parameters"] else "warning",
        )


@runtime_rule("error", "step")
def fp16_overflow(runs: Runs) -> Iterator[Symptom]:
    """An operation in the forward pass overflows in fp16, and the model does not learn.

    fp16 ends at 65504. A loss scale does not help, because it only scales the backward pass. If a
    later operation divides by the inf, the loss stays finite and the layers before it get a
    gradient of 0, so the only sign is a flat loss. It is a note if all layers still learn.
    """
    trace = runs.first
    for seen in trace.observed("overflow")[:1]:
        facts, dead = seen.facts, without_gradient(trace)
        severity: Severity = "error"
        if facts["dtype"] != "float16" or facts["result"] != "inf":
            continue
        if _has_bad_loss(trace) or _broken_weights(trace):
            effect = "the loss is not finite"
        elif _skips_forever(trace):
            effect = "every optimizer step is skipped"
        elif dead:
            effect = f"no gradient reaches {some(dead)}, although the loss is finite"
        else:
            effect, severity = (
                "what follows is computed from inf, although the model trains",
                "note",
            )
        module = f" in {facts['module']}" * bool(facts["module"])
        yield Symptom(
            f"`{facts['operation']}`{module} overflows fp16: from inputs of up to "
            f"{facts['largest_input']:.4g} it gives inf. As a result, {effect}.",
            "compute this in fp32 with .float(), scale the inputs down, or train in bf16.",
            called(seen.stack, "the first overflow"),
            trace.ranks,
            severity,
        )


@runtime_rule("error", "step", explained_by="fp16-overflow labels-all-masked weights-uninitialized")
def loss_not_finite(runs: Runs) -> Iterator[Symptom]:
    """The loss or the weights become inf or NaN in the first steps.

    Once the loss is not finite, zdoctor checks every operation of the next forward pass, and points
    at the first one that makes inf or NaN from finite inputs.
    """
    trace = runs.first
    weights = _broken_weights(trace)
    if not (weights or _has_bad_loss(trace)):
        return
    bad = next((e for e in trace.steps if e.loss is not None and not math.isfinite(e.loss)), None)
    if bad and not (weights and weights.step < bad.step):
        message = f"The loss is {bad.loss} at step {bad.step}."
    else:
        assert weights
        message = f"After step {weights.step}, {some(weights.not_finite)} hold inf or NaN."
    labels = [label for each in trace.leader.all(Backward)[:1] for label in here(each.stack, "")]
    for seen in trace.observed("overflow")[:1]:
        facts = seen.facts
        message += f" `{facts['operation']}` is the first to give {facts['result']}."
        labels = [*called(seen.stack, ""), *labels]
    fix = "check the inputs, the initialization and the learning rate, and any division or log."
    if any(each.facts["dtype"] == "float16" for each in trace.observed("updates-round-away")):
        fix = "keep the weights in fp32 or bf16; in fp16, Adam's epsilon rounds to 0."
    yield Symptom(message, fix, labels, trace.ranks)


@runtime_rule(
    "error",
    "step",
    confirms="loss-scale-skips-steps",
    explained_by="fp16-overflow loss-not-finite labels-all-masked",
)
def steps_always_skipped(runs: Runs) -> Iterator[Symptom]:
    """The loss scaler skips every optimizer step, because the gradients are never finite."""
    trace = runs.first
    if _skips_forever(trace):
        last = trace.steps[-1]
        scale = f" The loss scale is {last.loss_scale:g} by then." if last.loss_scale else ""
        yield Symptom(
            f"The last {_HOPELESS_SKIPS} of {last.step} steps were all skipped for inf or NaN "
            f"gradients, so the model does not change.{scale}",
            "use a dynamic loss scale and call scaler.update(), or train in bf16.",
            called(last.stack, "the step is skipped"),
            trace.ranks,
        )


@runtime_rule(
    "error",
    "step",
    confirms="optimizer-before-sharding optimizer-on-meta-parameters",
    explained_by="gradient-stops parameters-not-optimized scheduler-never-stepped fp16-overflow "
    "gradients-discarded labels-all-masked loss-not-finite schedule-length-mismatch",
)
def weights_never_change(runs: Runs) -> Iterator[Symptom]:
    """The optimizer takes steps, but no weight changes."""
    trace = runs.first
    steps = [each for each in trace.steps if not each.is_skipped]
    rate = max((rate for each in steps for rate in each.learning_rates), default=0.0)
    has_weights = any(each.digests for each in trace.all(Weights))
    has_weights = has_weights and not trace.notes("rewards")
    if len(steps) < _MIN_STEPS or 0 < rate < _VISIBLE_RATE or not has_weights or trace.moved():
        return
    why = "the optimizer does not reach them" if rate else "the learning rate is 0"
    optimizers = trace.notes("optimizer")[:1]
    yield Symptom(
        f"After {len(steps)} optimizer steps, all weights are as they were, because {why}.",
        "give the optimizer the parameters of the model that runs, and a learning rate above 0.",
        [*(x for each in optimizers for x in here(each.stack, "")), *here(steps[0].stack, "steps")],
        trace.ranks,
    )


@runtime_rule("warning", "step", confirms="learning-rate-too-small-for-bf16")
def updates_round_away(runs: Runs) -> Iterator[Symptom]:
    """The weights are in half precision with no fp32 copy, so most updates round to nothing.

    Adam moves a weight by about the learning rate, and bf16 cannot hold a change below about 1/256
    of a value. zdoctor reports it if that is so for most weights at the peak learning rate.
    """
    for seen in runs.first.observed("updates-round-away")[:1]:
        facts = seen.facts
        if facts["share"] > _MOSTLY:
            casts = runs.lines_matching(r"dtype *=.*16|\.(to\(.*16|half\(|bfloat16\()|16-true")
            casts = casts or runs.lines_matching(r"Model\w*\.from_pretrained\(")
            yield Symptom(
                f"The optimizer updates {facts['dtype']} weights directly. At the learning rate of "
                f"{facts['rate']:.2g}, a step is too small to change {facts['share']:.0%} of them.",
                "keep the trainable weights in fp32, and use autocast for the half precision.",
                [*((at, "") for at in casts[:2]), *here(seen.stack, "the optimizer steps here")],
                runs.first.ranks,
            )


@runtime_rule("error", "step", confirms="weights-loaded-after-initialize")
def weights_overwritten(runs: Runs) -> Iterator[Symptom]:
    """A step replaces the weights by DeepSpeed's fp32 copy, which missed a change to them.

    DeepSpeed copies the weights when it is initialized. Whatever is loaded or set afterwards is
    lost at the first step. zdoctor notices a move that is far larger than the learning rate allows.
    """
    for trace in runs.judged:
        for seen in trace.observed("weights-jump")[:1]:
            facts = seen.facts
            loads = [each for each in trace.observed("state-loaded") if not each.facts["package"]]
            yield Symptom(
                f"One step at a learning rate of {facts['rate']:.2g} moved {facts['parameter']} by "
                f"{facts['move']:.2g}. DeepSpeed's fp32 copy, made before the weights were loaded "
                "or changed, has overwritten them.",
                "load the weights before deepspeed.initialize, or with engine.load_checkpoint.",
                [
                    *(x for each in loads[-1:] for x in called(each.stack, "")),
                    *here(seen.stack, "this step overwrites them"),
                ],
                trace.ranks,
            )
