"""DistributedDataParallel."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Unknown
from zdoctor.rules.autofix.base import change
from zdoctor.rules.base import (
    Answer,
    Violation,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    released,
    rule,
)

_ALLOW_UNUSED = {
    "lightning": 'use strategy="ddp_find_unused_parameters_true"',
    "fabric": 'use strategy="ddp_find_unused_parameters_true"',
    "transformers": "set ddp_find_unused_parameters to true",
    "accelerate": "pass DistributedDataParallelKwargs(find_unused_parameters=True) as a handler",
}


def _demands_all(setup: Setup) -> tuple[Answer, ...]:
    # Before 2.0, Lightning looked for unused parameters unless it was told not to.
    is_strict = setup.framework != "lightning" or released(setup, "lightning 2.0")
    return (
        is_strict,
        on(setup, "ddp"),
        equals(setup.finds_unused, False),
        matches(setup.is_distributed),
    )


def _allow(setup: Setup) -> str:
    return _ALLOW_UNUSED.get(setup.framework or "", "pass find_unused_parameters=True")


@rule("error", "torch")
def ddp_unused_layer(setup: Setup) -> Iterator[Violation | Unknown]:
    """A trained layer takes no part in the loss, and DDP waits for its gradient.

    The model's forward pass is followed, with the settings that are known. A layer that is used
    under a condition that only a run decides is not reported.
    """
    if any(action.details.get("uses_parameters") for action in setup.did("backward")):
        return
    for layer in setup.unused_layers if setup.trains else ():
        if not holds(*_demands_all(setup)):
            return
        if isinstance(layer, Known):
            yield Violation(
                f"{layer.value.name} has trained parameters that the forward pass never uses. DDP "
                "raises a RuntimeError at the second step.",
                f"remove or freeze the layer, or {_allow(setup)}.",
                [(layer.value.at, "the layer"), *label(setup.engine, "DDP"), (setup.at, "DDP")],
            )
        elif isinstance(layer, Unknown):
            yield layer


@rule("error", "lightning", fixes="safe")
def ddp_alternating_optimizers(setup: Setup) -> Iterator[Violation]:
    """Each of several optimizers has its own backward pass, which leaves the others' layers out.

    That is how a GAN trains. With `toggle_optimizer` it is certain; with `detach` alone, a warning.
    """
    has_two_passes = len({action.at for action in setup.did("backward", "manual")}) > 1
    toggles = setup.did("call", "toggle_optimizer")
    strategy = setup.arguments["strategy"]
    if (
        setup.did("backward", "manual")
        and (toggles or (has_two_passes and setup.mentions(r"\.detach\(")))
        and holds(matches(setup.optimizer_count, lambda count: count > 1), *_demands_all(setup))
    ):
        yield Violation(
            "Each backward pass reaches only one optimizer's parameters, and DDP expects "
            "gradients for all. It raises a RuntimeError within the first steps.",
            f"{_allow(setup)}.",
            [
                *label(setup.engine, "DDP"),
                (setup.at, "the Trainer"),
                *label(setup.optimizer_count, "the optimizers"),
                *[(a.at, "the others are frozen here") for a in toggles[:1]],
            ],
            "error" if toggles else "warning",
            autofix=change(strategy, "strategy", "ddp_find_unused_parameters_true", safe=True)
            if equals(strategy, "ddp") is True
            else None,
        )


@rule("error", "torch")
def ddp_reentrant_checkpoint(setup: Setup) -> Iterator[Violation]:
    """Reentrant checkpointing clashes with `find_unused_parameters`, or a block used twice."""
    for action in setup.did("recompute", "again")[:1]:
        if not setup.mentions("static_graph") and holds(
            on(setup, "ddp"), matches(setup.is_distributed)
        ):
            yield Violation(
                "One block goes through a reentrant checkpoint more than once in a pass, so DDP "
                "sees its gradients ready twice. The first backward pass raises.",
                "pass use_reentrant=False.",
                [(action.at, "the checkpoint"), *label(setup.engine, "DDP")],
            )
            return
    asked = setup.arguments.flag("gradient_checkpointing_kwargs.use_reentrant")
    places = [(action.at, "the checkpoint") for action in setup.did("recompute")]
    if matches(asked) is True and matches(setup.arguments.flag("gradient_checkpointing")) is True:
        places += label(asked, "reentrant")
    if (
        places
        and not setup.mentions("static_graph")
        and holds(on(setup, "ddp"), matches(setup.finds_unused), matches(setup.is_distributed))
    ):
        yield Violation(
            "A reentrant checkpoint hides its layers from DDP's search for unused parameters, so "
            "they are marked ready twice. The first backward pass raises.",
            "pass use_reentrant=False.",
            [*places[:1], *label(setup.finds_unused, "the search")],
        )


@rule("error", "torch")
def forward_bypasses_wrapper(setup: Setup) -> Iterator[Violation]:
    """The loss comes from the bare model, not from its distributed wrapper.

    Under DDP the gradients are then never averaged, and each rank trains a model of its own. Under
    FSDP2, `model.forward(x)` skips the hooks that gather the weights, and raises.
    """
    # A model that is also trained through its wrapper is called bare on purpose, as a GAN's critic.
    is_deliberate = (
        any(not a.details["bypasses"] and "no_grad" not in a.within for a in setup.did("forward"))
        and on(setup, "ddp") is True
    )
    is_deliberate |= setup.mentions(r"all_reduce\(.*grad")
    for action in (
        setup.did("backward") if setup.framework != "lightning" and not is_deliberate else ()
    ):
        if (at := action.details["bypassed_at"]) and holds(
            on(setup, "ddp", "fsdp2"), matches(setup.is_distributed)
        ):
            is_ddp = known(setup.engine) == "ddp"
            yield Violation(
                "The model is called around its DDP wrapper, so the gradients are not averaged. "
                "The ranks drift apart, and nothing fails."
                if is_ddp
                else "forward is called directly, which skips the hooks that gather FSDP2's "
                "weights. It raises a RuntimeError.",
                "call the wrapped model itself: model(x).",
                [
                    (at, "the call"),
                    (action.at, "the backward pass"),
                    *label(setup.engine, "wrapped here"),
                ],
            )


@rule("error", "torch")
def wrapper_hides_attribute(setup: Setup) -> Iterator[Violation]:
    """An attribute of the model is asked of its DDP wrapper, which does not pass it on."""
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
                f"DistributedDataParallel has no attribute {action.name}; the model inside it "
                "does. This raises an AttributeError when it is reached.",
                f"use {unwrap}.{action.name}.",
                [(action.at, "used here"), *label(setup.engine, "wrapped here")],
            )


@rule("error", "torch")
def gradients_never_synced(setup: Setup) -> Iterator[Violation]:
    """Every backward pass is inside `no_sync()`, so the gradients are never averaged."""
    passes = setup.did("backward")
    if (
        passes
        and all("no_sync" in action.within for action in passes)
        and not setup.mentions("all_reduce|enabled=")
        and holds(on(setup, "ddp"), matches(setup.is_distributed))
    ):
        yield Violation(
            "No backward pass is made outside no_sync, which is when DDP averages the gradients. "
            "The ranks drift apart, and nothing fails.",
            "run the last micro-batch of each step outside no_sync.",
            [
                (passes[0].at, "the backward pass"),
                *[(a.at, "the forward pass") for a in setup.did("forward")[:1]],
            ],
        )


@rule("error", "torch")
def unfrozen_after_wrapping(setup: Setup) -> Iterator[Violation]:
    """A layer that was frozen when DDP wrapped the model is unfrozen later.

    DDP has no hook on it, so its gradients are never averaged. Wrapping the model anew mends that.
    """
    is_wrapped_anew = setup.mentions(
        r"(?s)\b(DDP|DistributedDataParallel)\(.*\b(DDP|DistributedDataParallel)\("
    )
    for action in (
        setup.did("call", "unfreeze")
        if setup.framework in ("torch", "accelerate", "fabric") and not is_wrapped_anew
        else ()
    ):
        if holds(on(setup, "ddp"), matches(setup.is_distributed)):
            yield Violation(
                "These parameters were frozen when DDP was built, so it does not average their "
                "gradients. Each rank trains its own, and nothing fails.",
                "wrap the model in DDP again after unfreezing.",
                [(action.at, "unfrozen here"), *label(setup.engine, "wrapped here")],
            )


@rule("error", "torch")
def weights_loaded_on_one_rank(setup: Setup) -> Iterator[Violation]:
    """Rank 0 alone loads weights after DDP has wrapped the model, and training goes on.

    DDP copies rank 0's weights to the others only once, as it is built.
    """
    for index, action in enumerate(setup.actions):
        if (
            action.name != "into-wrapped"
            or not (guard := action.rank_guard)
            or setup.mentions("broadcast\\(|_sync_module_states")
        ):
            continue
        trains_on = any(later.kind == "backward" for later in setup.actions[index:])
        is_matched = any(a.name == action.name and a.rank_guard != guard for a in setup.actions)
        if trains_on and not is_matched and holds(on(setup, "ddp"), matches(setup.is_distributed)):
            yield Violation(
                "Only one rank loads these weights, after DDP's one broadcast. The others train "
                "from other weights, and nothing fails.",
                "load them before wrapping the model, or on every rank.",
                [
                    (action.at, "loaded here"),
                    (guard.at, "the ranks part here"),
                    (action.details["wrapped_at"], "wrapped here"),
                ],
            )
