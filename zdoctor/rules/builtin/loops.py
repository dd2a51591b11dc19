"""Rules for training loops that repeat the framework's work or bypass the framework."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.rules.base import (
    Violation,
    absent,
    either,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    rule,
)


@rule("error", "deepspeed")
def step_gated_by_accumulation(setup: Setup) -> Iterator[Violation]:
    """`engine.step()` is called only every few batches, but DeepSpeed already counts the calls.

    Gradient accumulation is then applied twice: with 4 accumulation steps, the weights are updated
    only every 16 batches.
    """
    backward_calls = setup.did("backward", "engine")
    for step in setup.did("step", "engine"):
        backward_guards = {
            guard.at for each in backward_calls if each.loops == step.loops for guard in each.guards
        }
        gate = next(
            (g for g in step.guards if "modulo" in g.marks and g.at not in backward_guards), None
        )
        is_managed = equals(setup.deepspeed.flag("managed_gradient_accumulation"), False) is False
        if (
            gate
            and backward_calls
            and is_managed
            and holds(
                matches(setup.accumulation, lambda steps: steps > 1),
                absent(setup.uses("set_gradient_accumulation_boundary")),
            )
        ):
            steps = known(setup.accumulation)
            yield Violation(
                "The loop calls engine.step() on some batches only, and DeepSpeed updates the "
                f"weights only once in {steps} calls. The weights are silently updated far less "
                "often than intended.",
                "call engine.step() after every engine.backward().",
                [
                    (step.at, "the step"),
                    (gate.at, "the condition"),
                    *label(setup.accumulation, "DeepSpeed accumulates"),
                ],
            )


@rule("warning", "torch")
def loss_divided_twice(setup: Setup) -> Iterator[Violation]:
    """The loop divides the loss by the accumulation steps, which the framework also does."""
    for action in setup.did("backward", "engine", "accelerator", "lightning"):
        if (at := action.details["divided_at"]) and matches(
            setup.accumulation, lambda steps: steps > 1
        ) is True:
            steps = known(setup.accumulation)
            yield Violation(
                "The loss is divided for gradient accumulation here, and the framework divides it "
                f"by {steps} again. The gradients are scaled down twice.",
                "remove this division.",
                [
                    (at, "divided here"),
                    (action.at, "and again here"),
                    *label(setup.accumulation, "gradient accumulation"),
                ],
            )


@rule("error", "accelerate")
def backward_bypasses_framework(setup: Setup) -> Iterator[Violation]:
    """`loss.backward()` is called where Accelerate or Fabric must run the backward pass.

    Under DeepSpeed, Accelerate steps the optimizer inside `accelerator.backward`, so without that
    call the weights never change. In fp16 the loss is not scaled, and the optimizer step raises an
    error.
    """
    owner = {"accelerate": "accelerator", "fabric": "fabric"}.get(setup.framework or "")
    for action in setup.did("backward", "tensor") if owner else ():
        scales = matches(setup.precision, ("fp16", "16-mixed").__contains__)
        is_fp16 = scales is True
        if holds(either(scales, on(setup, "deepspeed"))):
            is_silent = owner == "accelerator" and on(setup, "deepspeed") is True
            yield Violation(
                f"The backward pass bypasses {owner}.backward. "
                + (
                    "Under DeepSpeed that call also steps the optimizer, so the weights never "
                    "change."
                    if is_silent
                    else "The job raises an error at its first step."
                ),
                f"call {owner}.backward(loss).",
                [
                    (action.at, "the call"),
                    *label(
                        setup.precision if is_fp16 else setup.engine,
                        f"this setting requires {owner}.backward",
                    ),
                ],
            )


@rule("warning", "deepspeed")
def gradients_read_under_zero(setup: Setup) -> Iterator[Violation]:
    """`.grad` is read at ZeRO stage 2 or 3, where it is always None."""
    for action in setup.did("read-gradient"):
        if holds(
            on(setup, "deepspeed"),
            matches(setup.zero_stage, lambda stage: stage > 1),
            absent(setup.uses("safe_get_full_grad")),
        ):
            yield Violation(
                f"At ZeRO stage {known(setup.zero_stage)}, DeepSpeed keeps the gradients in its "
                "own buffers, and each parameter's .grad is None. Anything computed from it here "
                "is empty.",
                "use deepspeed.utils.safe_get_full_grad, or the engine's get_global_grad_norm.",
                [(action.at, "read here"), *label(setup.zero_stage, "the stage")],
            )


@rule("error", "lightning")
def method_bypasses_wrapper(setup: Setup) -> Iterator[Violation]:
    """A method other than `forward` runs the model's layers, bypassing the strategy's wrapper.

    Fabric raises an error unless the method is registered with `mark_forward_method`. Under FSDP1
    the parameters of the outermost unit are not gathered, which is reported as a warning.
    """
    marked = {action.details["method"] for action in setup.did("call", "mark_forward_method")}
    for action in setup.did("method"):
        if not action.details["on_wrapper"] or marked & {action.name, ""}:
            continue
        labels = [
            (action.at, "the call"),
            (action.details["defined_at"], "the method"),
            *label(setup.engine, "the engine"),
        ]
        if setup.framework == "fabric" and holds(
            on(setup, "ddp", "fsdp", "deepspeed"), matches(setup.is_distributed)
        ):
            yield Violation(
                f"{action.name} runs the model's layers, but Fabric routes only forward through "
                "its strategy. Fabric raises a RuntimeError at this call.",
                f'call model.mark_forward_method("{action.name}") after fabric.setup.',
                labels,
            )
        elif (
            on(setup, "fsdp") is True
            and setup.framework != "lightning"
            and not any("summon" in name for name in action.within)
        ):
            yield Violation(
                f"{action.name} bypasses FSDP's forward, which gathers the outermost unit's "
                "parameters. It is likely to fail on a flattened parameter.",
                "call it within FSDP.summon_full_params(model, recurse=False), or move its work "
                "into forward.",
                labels,
                "warning",
            )


@rule("error", "lightning")
def fabric_not_launched(setup: Setup) -> Iterator[Violation]:
    """`fabric.launch()` is never called, so `fabric.setup` fails on more than one device."""
    by_command = setup.launcher is not None and setup.launcher.tool == "other"
    if (
        setup.framework == "fabric"
        and setup.did("prepare")
        and not by_command
        and on(setup, "other") is False
        and matches(setup.devices, lambda count: count > 1) is True
        and holds(absent(setup.uses("launch")))
    ):
        yield Violation(
            "Fabric is configured for several devices but is never launched. fabric.setup raises "
            "a RuntimeError.",
            "call fabric.launch() first, or start the script with fabric run.",
            [(setup.at, "Fabric"), (setup.did("prepare")[0].at, "setup")],
        )


@rule("error", "deepspeed")
def scheduler_stepped_twice(setup: Setup) -> Iterator[Violation]:
    """The loop steps a scheduler that DeepSpeed's `engine.step()` already steps."""
    for action in setup.did("step", "scheduler"):
        engine_step = next(
            (step for step in setup.did("step", "engine") if step.loops == action.loops), None
        )
        # A call under an extra condition may be meant for runs without DeepSpeed.
        if engine_step and all(
            guard in engine_step.guards or "modulo" in guard.marks for guard in action.guards
        ):
            yield Violation(
                "DeepSpeed steps this scheduler at each update, and the loop steps it too. The "
                "schedule silently ends early.",
                "remove this call.",
                [(action.at, "stepped here"), (engine_step.at, "and here")],
            )


@rule("error", "deepspeed")
def step_bypasses_engine(setup: Setup) -> Iterator[Violation]:
    """The loop calls `optimizer.step()` and never DeepSpeed's `engine.step()`.

    `engine.step()` is what handles gradient accumulation, steps the scheduler and zeroes the
    gradients.
    """
    backward_calls, steps = setup.did("backward", "engine"), setup.did("step", "optimizer")
    if (
        backward_calls
        and steps
        and steps[0].guards == backward_calls[0].guards
        and not setup.did("step", "engine")
    ):
        yield Violation(
            "The optimizer is stepped directly, so DeepSpeed's engine never counts a step. "
            "Gradient accumulation and the scheduler do not advance, and the weights may not "
            "change.",
            "call engine.step() instead.",
            [(steps[0].at, "the step"), (backward_calls[0].at, "the backward pass")],
        )


@rule("error", "accelerate")
def accumulation_not_applied(setup: Setup) -> Iterator[Violation]:
    """Gradient accumulation is configured, but the loop does not use `accelerator.accumulate`.

    The loss is still divided by the number of accumulation steps, but the optimizer steps on every
    batch.
    """
    steps = setup.did("step", "optimizer")
    if (
        setup.framework == "accelerate" and steps and not any(step.guards for step in steps)
    ) and holds(
        matches(setup.asked_accumulation, lambda count: count > 1),
        on(setup, "ddp", "fsdp", "fsdp2", "other"),
        absent(setup.uses("accumulate", "sync_gradients=*", "no_sync")),
    ):
        yield Violation(
            f"The Accelerator is configured to accumulate {known(setup.asked_accumulation)} "
            "steps, but that happens only inside accelerator.accumulate. The optimizer silently "
            "steps on every batch.",
            'wrap the loop\'s body in "with accelerator.accumulate(model):".',
            [
                *label(setup.asked_accumulation, "has no effect"),
                (steps[0].at, "the step"),
                *[(a.at, "the backward pass") for a in setup.did("backward")[:1]],
            ],
        )
