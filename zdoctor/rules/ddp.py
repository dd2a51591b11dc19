"""DistributedDataParallel, and each rank's device."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Unknown
from zdoctor.rules.base import (
    Answer,
    Fault,
    equals,
    holds,
    known,
    on,
    released,
    rule,
    spot,
    test,
)

_ALLOW_UNUSED = {
    "lightning": 'use strategy="ddp_find_unused_parameters_true"',
    "fabric": 'use strategy="ddp_find_unused_parameters_true"',
    "transformers": "set ddp_find_unused_parameters to true",
    "accelerate": "pass kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]",
}


def _demands_all(setup: Setup) -> tuple[Answer, ...]:
    # Before 2.0, Lightning looked for unused parameters unless it was told not to.
    is_strict = setup.framework != "lightning" or released(setup, "lightning 2.0")
    return (
        is_strict,
        on(setup, "ddp"),
        equals(setup.finds_unused, False),
        test(setup.is_distributed),
    )


def _allow(setup: Setup) -> str:
    return _ALLOW_UNUSED.get(setup.framework or "", "pass find_unused_parameters=True")


@rule("error", "torch")
def ddp_unused_layer(setup: Setup) -> Iterator[Fault | Unknown]:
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
            yield Fault(
                f"{layer.value.name} has trained parameters that the forward pass never uses. DDP raises a RuntimeError at the second step.",
                f"remove or freeze the layer, or {_allow(setup)}.",
                [(layer.value.at, "the layer"), *spot(setup.engine, "DDP"), (setup.at, "DDP")],
            )
        elif isinstance(layer, Unknown):
            yield layer


@rule("error", "lightning")
def ddp_alternating_optimizers(setup: Setup) -> Iterator[Fault]:
    """Each of several optimizers has a backward pass of its own, which leaves the others' layers out.

    That is how a GAN trains. With `toggle_optimizer` it is certain; with `detach` alone, a warning.
    """
    toggles = setup.did("call", "toggle_optimizer")
    if setup.did("backward", "manual") and (toggles or setup.mentions(r"\.detach\(")):
        if holds(test(setup.optimizer_count, lambda count: count > 1), *_demands_all(setup)):
            yield Fault(
                "Each backward pass reaches only one optimizer's parameters, and DDP expects gradients for all. It raises a RuntimeError within the first steps.",
                f"{_allow(setup)}.",
                [
                    *spot(setup.engine, "DDP"),
                    (setup.at, "the Trainer"),
                    *spot(setup.optimizer_count, "the optimizers"),
                    *[(a.at, "the others are frozen here") for a in toggles[:1]],
                ],
                "error" if toggles else "warning",
            )


@rule("error", "torch")
def ddp_reentrant_checkpoint(setup: Setup) -> Iterator[Fault]:
    """Reentrant activation checkpointing clashes with `find_unused_parameters`."""
    asked = setup.arguments.flag("gradient_checkpointing_kwargs.use_reentrant")
    places = [(action.at, "the checkpoint") for action in setup.did("recompute")]
    if test(asked) is True and test(setup.arguments.flag("gradient_checkpointing")) is True:
        places += spot(asked, "reentrant")
    if (
        places
        and not setup.mentions("static_graph")
        and holds(on(setup, "ddp"), test(setup.finds_unused), test(setup.is_distributed))
    ):
        yield Fault(
            "A reentrant checkpoint hides its layers from DDP's search for unused parameters, so they are marked ready twice. The first backward pass raises.",
            "pass use_reentrant=False.",
            [*places[:1], *spot(setup.finds_unused, "the search")],
        )


@rule("error", "torch")
def forward_bypasses_wrapper(setup: Setup) -> Iterator[Fault]:
    """The loss comes from the bare model, not from its distributed wrapper.

    Under DDP the gradients are then never averaged, and each rank trains a model of its own. Under
    FSDP2, `model.forward(x)` skips the hooks that gather the weights, and raises.
    """
    for action in setup.did("backward") if setup.framework != "lightning" else ():
        if (at := action.details["bypassed_at"]) and holds(
            on(setup, "ddp", "fsdp2"), test(setup.is_distributed)
        ):
            is_ddp = known(setup.engine) == "ddp"
            yield Fault(
                "The model is called around its DDP wrapper, so the gradients are not averaged. The ranks drift apart, and nothing fails."
                if is_ddp
                else "forward is called directly, which skips the hooks that gather FSDP2's weights. It raises a RuntimeError.",
                "call the wrapped model itself: model(x).",
                [
                    (at, "the call"),
                    (action.at, "the backward pass"),
                    *spot(setup.engine, "wrapped here"),
                ],
            )


@rule("error", "torch")
def wrapper_hides_attribute(setup: Setup) -> Iterator[Fault]:
    """An attribute of the model is asked of its DDP wrapper, which does not pass it on."""
    for action in setup.did("missing-attribute"):
        is_tested = "try" in action.within or any(
            "type-test" in guard.marks for guard in action.guards
        )
        if not is_tested and holds(test(setup.is_distributed)):
            unwrap = (
                "accelerator.unwrap_model(model)"
                if setup.framework == "accelerate"
                else "model.module"
            )
            yield Fault(
                f"DistributedDataParallel has no attribute {action.name}; the model inside it does. This raises an AttributeError when it is reached.",
                f"use {unwrap}.{action.name}.",
                [(action.at, "used here"), *spot(setup.engine, "wrapped here")],
            )


@rule("error", "torch")
def global_rank_as_device(setup: Setup) -> Iterator[Fault]:
    """A GPU is chosen by the global rank, which on a second node is past the last GPU."""
    wrong = [action for action in setup.did("pick-device") if action.details["by"] == "global"]
    if wrong and setup.launcher and holds(test(setup.launcher.nodes, lambda count: count > 1)):
        yield Fault(
            f"The GPU is chosen by the global rank, and the job has {known(setup.launcher.nodes)} nodes. On all but the first, that is an invalid device ordinal.",
            'use the local rank: int(os.environ["LOCAL_RANK"]).',
            [
                *[(action.at, "chosen here") for action in wrong[:3]],
                *spot(setup.launcher.nodes, "the nodes"),
            ],
        )


@rule("error", "torch")
def one_device_for_all_ranks(setup: Setup) -> Iterator[Fault]:
    """Every rank of a node takes the same GPU, by a fixed number."""
    picks, launcher = setup.did("pick-device"), setup.launcher
    if (
        not picks
        or launcher is None
        or launcher.tool in ("python", "other")
        or setup.mentions("CUDA_VISIBLE_DEVICES")
    ):
        return
    if all(a.details["by"] == "number" and not a.guards for a in picks) and holds(
        test(launcher.ranks_per_node, lambda count: count > 1)
    ):
        yield Fault(
            f"All {known(launcher.ranks_per_node)} ranks of a node take the same GPU. NCCL refuses that as a duplicate GPU.",
            'use the local rank: int(os.environ["LOCAL_RANK"]).',
            [
                *[(action.at, "chosen here") for action in picks[:3]],
                *spot(launcher.ranks_per_node, "the ranks"),
            ],
        )
