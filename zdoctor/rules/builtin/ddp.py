"""Rules for DistributedDataParallel (DDP)."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Unknown
from zdoctor.model.versions import Affected
from zdoctor.rules.autofix.base import set_value
from zdoctor.rules.base import (
    Answer,
    Violation,
    absent,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    rule,
    version_at_least,
)

_ALLOW_UNUSED = {
    "lightning": 'use strategy="ddp_find_unused_parameters_true"',
    "fabric": 'use strategy="ddp_find_unused_parameters_true"',
    "transformers": "set ddp_find_unused_parameters to true",
    "accelerate": "pass DistributedDataParallelKwargs(find_unused_parameters=True) as a handler",
}


def _requires_all_gradients(setup: Setup) -> tuple[Answer, ...]:
    """Return the conditions under which DDP requires a gradient for every parameter."""
    # Before version 2.0, Lightning turned find_unused_parameters on by default.
    is_strict = setup.framework != "lightning" or version_at_least(setup, "lightning 2.0")
    return (
        is_strict,
        on(setup, "ddp"),
        equals(setup.finds_unused, False),
        matches(setup.is_distributed),
    )


def _affected(setup: Setup) -> Affected | None:
    """Return the releases with the fault, if only Lightning's default makes DDP strict."""
    is_default = setup.framework == "lightning" and not getattr(setup.finds_unused, "at", None)
    return Affected("lightning", "2.0") if is_default else None


def _has_dynamic_graph(setup: Setup) -> Answer:
    return absent(setup.uses("static_graph=", "ddp_static_graph=", "_set_static_graph"))


def _reduces_gradients_itself(setup: Setup) -> bool:
    return any(call.marks & {"gradient", "parameters"} for call in setup.calls("all_reduce*"))


def _allow_unused_advice(setup: Setup) -> str:
    """Return the advice for turning on `find_unused_parameters` in the job's framework."""
    return _ALLOW_UNUSED.get(setup.framework or "", "pass find_unused_parameters=True")


@rule("error", "torch")
def ddp_unused_layer(setup: Setup) -> Iterator[Violation | Unknown]:
    """A trainable layer does not contribute to the loss, so DDP never receives its gradient.

    Unless `find_unused_parameters` is on, DDP raises at the second step. zdoctor interprets the
    model's forward pass with the settings that it knows. A layer that is used under a condition
    known only at run time is not reported.
    """
    if any(action.details.get("uses_parameters") for action in setup.did("backward")):
        return
    for layer in setup.unused_layers if setup.trains else ():
        if not holds(*_requires_all_gradients(setup)):
            return
        if isinstance(layer, Known):
            yield Violation(
                f"{layer.value.name} has trainable parameters that the forward pass never uses. "
                "DDP raises a RuntimeError at the second step.",
                f"remove or freeze the layer, or {_allow_unused_advice(setup)}.",
                [
                    (layer.value.at, "the layer"),
                    *label(setup.engine, "the engine is DDP"),
                    (setup.at, "the engine is DDP"),
                ],
                affects=_affected(setup),
            )
        elif isinstance(layer, Unknown):
            yield layer


@rule("error", "lightning", fixes="safe")
def ddp_alternating_optimizers(setup: Setup) -> Iterator[Violation]:
    """Under DDP, each of several optimizers has a backward pass that skips the others' parameters.

    This is how a GAN is trained, but DDP expects a gradient for every parameter in every backward
    pass. With `toggle_optimizer` the failure is certain and is reported as an error. With only
    `detach`, it is reported as a warning.
    """
    has_two_passes = len({action.at for action in setup.did("backward", "manual")}) > 1
    toggles = setup.did("call", "toggle_optimizer")
    strategy = setup.arguments["strategy"]
    if (
        setup.did("backward", "manual")
        and (toggles or (has_two_passes and setup.calls("detach")))
        and holds(
            matches(setup.optimizer_count, lambda count: count > 1), *_requires_all_gradients(setup)
        )
    ):
        yield Violation(
            "Each backward pass reaches only one optimizer's parameters, but DDP expects "
            "gradients for all parameters. It raises a RuntimeError within the first few steps.",
            f"{_allow_unused_advice(setup)}.",
            [
                *label(setup.engine, "the strategy is DDP"),
                (setup.at, "the Trainer"),
                *label(setup.optimizer_count, "the optimizers"),
                *[(a.at, "the other optimizers' parameters are frozen here") for a in toggles[:1]],
            ],
            "error" if toggles else "warning",
            affects=_affected(setup),
            autofix=set_value(strategy, "strategy", "ddp_find_unused_parameters_true", safe=True)
            if equals(strategy, "ddp") is True
            else None,
        )


@rule("error", "torch")
def ddp_reentrant_checkpoint(setup: Setup) -> Iterator[Violation]:
    """Reentrant activation checkpointing makes DDP mark a parameter as ready twice.

    This happens with `find_unused_parameters=True`, or when the same block is checkpointed more
    than once in a forward pass. The first backward pass raises. Checkpointing with
    `use_reentrant=False` works in both cases.
    """
    for action in setup.did("recompute", "again")[:1]:
        if holds(on(setup, "ddp"), matches(setup.is_distributed), _has_dynamic_graph(setup)):
            yield Violation(
                "The same block runs under reentrant activation checkpointing more than once in a "
                "forward pass, so DDP marks its parameters as ready twice. The first backward "
                "pass raises.",
                "pass use_reentrant=False.",
                [
                    (action.at, "the activation checkpointing"),
                    *label(setup.engine, "the engine is DDP"),
                ],
            )
            return
    asked = setup.arguments.flag("gradient_checkpointing_kwargs.use_reentrant")
    labels = [(action.at, "the activation checkpointing") for action in setup.did("recompute")]
    if matches(asked) is True and matches(setup.arguments.flag("gradient_checkpointing")) is True:
        labels += label(asked, "the use_reentrant setting")
    if labels and holds(
        on(setup, "ddp"),
        matches(setup.finds_unused),
        matches(setup.is_distributed),
        _has_dynamic_graph(setup),
    ):
        yield Violation(
            "Reentrant activation checkpointing hides its layers from DDP's "
            "find_unused_parameters, so their parameters are marked as ready twice. The first "
            "backward pass raises.",
            "pass use_reentrant=False.",
            [*labels[:1], *label(setup.finds_unused, "the find_unused_parameters setting")],
        )


@rule("error", "torch")
def forward_bypasses_wrapper(setup: Setup) -> Iterator[Violation]:
    """The loss is computed by the unwrapped model, bypassing its distributed wrapper.

    Under DDP, the gradients are then never averaged, and each rank trains a separate model. Under
    FSDP2, `model.forward(x)` skips the hooks that gather the parameters, and raises.
    """
    # If the model is also trained through its wrapper, the unwrapped call is deliberate, as it is
    # for a GAN's discriminator.
    is_deliberate = (
        any(not a.details["bypasses"] and "no_grad" not in a.within for a in setup.did("forward"))
        and on(setup, "ddp") is True
    )
    is_deliberate |= _reduces_gradients_itself(setup)
    for action in (
        setup.did("backward") if setup.framework != "lightning" and not is_deliberate else ()
    ):
        if (at := action.details["bypassed_at"]) and holds(
            on(setup, "ddp", "fsdp2"), matches(setup.is_distributed)
        ):
            is_ddp = known(setup.engine) == "ddp"
            yield Violation(
                "This call bypasses the DDP wrapper, so the gradients are not averaged. The "
                "ranks' weights silently diverge."
                if is_ddp
                else "Calling forward directly skips the hooks with which FSDP2 gathers the "
                "parameters. The call raises a RuntimeError.",
                "call the wrapped model itself: model(x).",
                [
                    (at, "the call"),
                    (action.at, "the backward pass"),
                    *label(setup.engine, "wrapped here"),
                ],
            )


@rule("error", "torch")
def wrapper_hides_attribute(setup: Setup) -> Iterator[Violation]:
    """An attribute of the model is accessed on its DDP wrapper, which does not forward it."""
    for action in setup.did("missing-attribute"):
        is_tested = "try" in action.within or any(
            "type-test" in guard.marks for guard in action.guards
        )
        if not is_tested and holds(matches(setup.is_distributed)):
            unwrap = (
                "accelerator.unwrap_model(model)"
                if setup.framework == "accelerate"
                else "model.module"
            )
            yield Violation(
                f"DistributedDataParallel has no attribute {action.name}; only the model that it "
                "wraps does. This line raises an AttributeError when it is reached.",
                f"use {unwrap}.{action.name}.",
                [(action.at, "used here"), *label(setup.engine, "wrapped here")],
            )


@rule("error", "torch")
def gradients_never_synced(setup: Setup) -> Iterator[Violation]:
    """Every backward pass runs inside `no_sync()`, so DDP never averages the gradients."""
    passes = setup.did("backward")
    if (
        passes
        and all("no_sync" in action.within for action in passes)
        and not _reduces_gradients_itself(setup)
        and holds(on(setup, "ddp"), matches(setup.is_distributed))
    ):
        yield Violation(
            "Every backward pass runs inside no_sync, so DDP never averages the gradients. The "
            "ranks' weights silently diverge.",
            "run the last micro-batch of each step outside no_sync.",
            [
                (passes[0].at, "the backward pass"),
                *[(a.at, "the forward pass") for a in setup.did("forward")[:1]],
            ],
        )


@rule("error", "torch")
def unfrozen_after_wrapping(setup: Setup) -> Iterator[Violation]:
    """A layer that was frozen when DDP wrapped the model is unfrozen later.

    DDP registers its gradient hooks when it is constructed, and skips frozen parameters. The
    layer's gradients are therefore never averaged. Wrapping the model again after unfreezing fixes
    this.
    """
    is_wrapped_again = bool(setup.did("wrap", "again"))
    for action in (
        setup.did("call", "unfreeze")
        if setup.framework in ("torch", "accelerate", "fabric") and not is_wrapped_again
        else ()
    ):
        if holds(on(setup, "ddp"), matches(setup.is_distributed)):
            yield Violation(
                "These parameters were frozen when DDP wrapped the model, so DDP does not average "
                "their gradients. Each rank silently trains its own copy of them.",
                "wrap the model in DDP again after unfreezing.",
                [(action.at, "unfrozen here"), *label(setup.engine, "wrapped here")],
            )


@rule("error", "torch")
def weights_loaded_on_one_rank(setup: Setup) -> Iterator[Violation]:
    """Only rank 0 loads weights after DDP has wrapped the model, and training then continues.

    DDP broadcasts rank 0's weights only once, when it is constructed, so the other ranks keep their
    old weights.
    """
    for index, action in enumerate(setup.actions):
        if action.name != "into-wrapped" or not (guard := action.rank_guard):
            continue
        is_sent = any(call.marks & {"parameters", "weights"} for call in setup.calls("*broadcast*"))
        if is_sent or setup.calls("_sync_module_states", "_sync_params_and_buffers"):
            return
        continues_training = any(later.kind == "backward" for later in setup.actions[index:])
        is_matched = any(a.name == action.name and a.rank_guard != guard for a in setup.actions)
        if (
            continues_training
            and not is_matched
            and holds(on(setup, "ddp"), matches(setup.is_distributed))
        ):
            yield Violation(
                "Only one rank loads these weights, and DDP has already done its initial "
                "broadcast. The other ranks silently train from different weights.",
                "load the weights before wrapping the model, or load them on every rank.",
                [
                    (action.at, "loaded here"),
                    (guard.at, "the condition on the rank"),
                    (action.details["wrapped_at"], "wrapped here"),
                ],
            )
