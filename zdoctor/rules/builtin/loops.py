"""Training loops that do by hand what their engine does, or go around it."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.rules.base import Violation, equals, holds, known, label, matches, on, rule


@rule("error", "deepspeed")
def step_gated_by_accumulation(setup: Setup) -> Iterator[Violation]:
    """`engine.step()` is called only every few batches, while DeepSpeed counts the calls itself.

    The accumulation is then applied twice over: with 4, the weights change every 16 batches.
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
            and not setup.mentions("set_gradient_accumulation_boundary")
            and holds(matches(setup.accumulation, lambda steps: steps > 1))
        ):
            steps = known(setup.accumulation)
            yield Violation(
                "The loop calls engine.step() on some batches only, and DeepSpeed updates on "
                f"every {steps} calls of it. The weights change far less often than intended, and "
                "nothing fails.",
                "call engine.step() after every engine.backward().",
                [
                    (step.at, "the step"),
                    (gate.at, "the condition"),
                    *label(setup.accumulation, "DeepSpeed accumulates"),
                ],
            )


@rule("warning", "torch")
def loss_divided_twice(setup: Setup) -> Iterator[Violation]:
    """The loss is divided by the accumulation steps, which the framework does as well."""
    for action in setup.did("backward", "engine", "accelerator", "lightning"):
        if (at := action.details["divided_at"]) and matches(
            setup.accumulation, lambda steps: steps > 1
        ) is True:
            steps = known(setup.accumulation)
            yield Violation(
                "The loss is divided for accumulation here, and the framework divides it by "
                f"{steps} again. The gradients are that much too small.",
                "pass the loss on undivided.",
                [
                    (at, "divided here"),
                    (action.at, "and again here"),
                    *label(setup.accumulation, "the accumulation"),
                ],
            )


@rule("error", "accelerate")
def backward_bypasses_framework(setup: Setup) -> Iterator[Violation]:
    """`loss.backward()` is called where Accelerate or Fabric must make the backward pass.

    Under DeepSpeed, Accelerate takes the optimizer's step inside `accelerator.backward`, so the
    weights never change. In fp16 the loss goes unscaled, and the step raises.
    """
    owner = {"accelerate": "accelerator", "fabric": "fabric"}.get(setup.framework or "")
    for action in setup.did("backward", "tensor") if owner else ():
        is_fp16 = matches(setup.precision, ("fp16", "16-mixed").__contains__) is True
        if is_fp16 or holds(on(setup, "deepspeed")):
            is_silent = owner == "accelerator" and on(setup, "deepspeed") is True
            yield Violation(
                f"The backward pass goes around {owner}.backward. "
                + (
                    "Under DeepSpeed that call also takes the step, so the weights never change."
                    if is_silent
                    else "The job raises at its first step."
                ),
                f"call {owner}.backward(loss).",
                [
                    (action.at, "the call"),
                    *label(setup.precision if is_fp16 else setup.engine, "why it matters"),
                ],
            )


@rule("warning", "deepspeed")
def gradients_read_under_zero(setup: Setup) -> Iterator[Violation]:
    """`.grad` is read at ZeRO stage 2 or 3, where it is always None."""
    for action in setup.did("read-gradient"):
        if not setup.mentions("safe_get_full_grad") and holds(
            on(setup, "deepspeed"), matches(setup.zero_stage, lambda stage: stage > 1)
        ):
            yield Violation(
                f"At stage {known(setup.zero_stage)} the gradients live in DeepSpeed's own "
                "buffers, and each parameter's grad is None. Whatever is computed from it here "
                "is empty.",
                "use deepspeed.utils.safe_get_full_grad, or the engine's get_global_grad_norm.",
                [(action.at, "read here"), *label(setup.zero_stage, "the stage")],
            )


@rule("error", "lightning")
def method_bypasses_wrapper(setup: Setup) -> Iterator[Violation]:
    """A method other than `forward` runs the model's layers, around the strategy's wrapper.

    Fabric raises unless the method is marked. Under FSDP1 the layers of the outermost unit are
    then not gathered, which is a warning.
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
                f"{action.name} runs the model's layers, and Fabric routes only forward through "
                "its strategy. It raises a RuntimeError at this call.",
                f'call model.mark_forward_method("{action.name}") after fabric.setup.',
                labels,
            )
        elif (
            on(setup, "fsdp") is True
            and setup.framework != "lightning"
            and not any("summon" in name for name in action.within)
        ):
            yield Violation(
                f"{action.name} goes around FSDP's forward, which is what gathers the outermost "
                "unit's weights. It is likely to fail on a flattened weight.",
                "call it within FSDP.summon_full_params(model, recurse=False), or move its work "
                "into forward.",
                labels,
                "warning",
            )


@rule("error", "lightning")
def fabric_not_launched(setup: Setup) -> Iterator[Violation]:
    """`fabric.launch()` is never called, so `setup` raises on more than one device."""
    by_command = setup.launcher is not None and setup.launcher.tool == "other"
    if (
        setup.framework == "fabric"
        and setup.did("prepare")
        and not by_command
        and on(setup, "other") is False
        and not setup.mentions(r"\.launch\(")
    ) and matches(setup.devices, lambda count: count > 1) is True:
        yield Violation(
            "Fabric is set up for several devices but never launched. It raises a "
            "RuntimeError in setup.",
            "call fabric.launch() first, or start the script with fabric run.",
            [(setup.at, "Fabric"), (setup.did("prepare")[0].at, "setup")],
        )


@rule("error", "deepspeed")
def scheduler_stepped_twice(setup: Setup) -> Iterator[Violation]:
    """The loop steps the scheduler that `engine.step()` steps already."""
    for action in setup.did("step", "scheduler"):
        engine_step = next(
            (step for step in setup.did("step", "engine") if step.loops == action.loops), None
        )
        # Under a further condition, the call may be there for when DeepSpeed is off.
        if engine_step and all(
            guard in engine_step.guards or "modulo" in guard.marks for guard in action.guards
        ):
            yield Violation(
                "DeepSpeed steps this scheduler at each update, and the loop steps it too. The "
                "schedule runs out early, and nothing fails.",
                "remove this call.",
                [(action.at, "stepped here"), (engine_step.at, "and here")],
            )


@rule("error", "deepspeed")
def step_bypasses_engine(setup: Setup) -> Iterator[Violation]:
    """The loop calls `optimizer.step()` and never `engine.step()`.

    Accumulation, the schedule and the clearing of gradients are all in the engine's step.
    """
    backward_calls, steps = setup.did("backward", "engine"), setup.did("step", "optimizer")
    if (
        backward_calls
        and steps
        and steps[0].guards == backward_calls[0].guards
        and not setup.did("step", "engine")
    ):
        yield Violation(
            "The optimizer is stepped around DeepSpeed's engine, which then never counts a step. "
            "Accumulation and the schedule stand still, and the weights may too.",
            "call engine.step() in its place.",
            [(steps[0].at, "the step"), (backward_calls[0].at, "the backward pass")],
        )


@rule("error", "accelerate")
def accumulation_not_applied(setup: Setup) -> Iterator[Violation]:
    """The Accelerator is to accumulate, but the loop is not inside `accelerator.accumulate`.

    The loss is still divided by the number of steps, and the optimizer steps on every batch.
    """
    steps = setup.did("step", "optimizer")
    if (
        setup.framework == "accelerate"
        and steps
        and not any(step.guards for step in steps)
        and not setup.mentions(r"accumulate\(|sync_gradients|no_sync")
    ) and holds(
        matches(setup.asked_accumulation, lambda count: count > 1),
        on(setup, "ddp", "fsdp", "fsdp2", "other"),
    ):
        yield Violation(
            f"The Accelerator is to accumulate {known(setup.asked_accumulation)} steps, which "
            "happens only inside accelerator.accumulate. The optimizer steps on every batch, "
            "and nothing fails.",
            "put the loop's body under with accelerator.accumulate(model).",
            [
                *label(setup.asked_accumulation, "has no effect"),
                (steps[0].at, "the step"),
                *[(a.at, "the backward pass") for a in setup.did("backward")[:1]],
            ],
        )
