"""FSDP: what is wrapped, and in which order."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Unknown
from zdoctor.rules.autofix.base import add_beside, change
from zdoctor.rules.base import (
    Violation,
    absent,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    present,
    rule,
)


@rule("error", "torch")
def optimizer_before_sharding(setup: Setup) -> Iterator[Violation]:
    """The optimizer holds parameters that FSDP has since replaced.

    `fully_shard` always replaces them, and FSDP1 does unless `use_orig_params` is true. The
    optimizer then steps on tensors that the model no longer uses.
    """
    for step in setup.did("step", "optimizer"):
        if (at := step.details["taken_at"]) and holds(
            on(setup, "fsdp", "fsdp2"), equals(setup.keeps_parameters, False)
        ):
            yield Violation(
                "The optimizer is given the parameters before FSDP replaces them with shards. "
                "The weights never change, and nothing fails.",
                "build the optimizer after the model is wrapped"
                + (", or set use_orig_params to true." if known(setup.engine) == "fsdp" else "."),
                [
                    (at, "the parameters are taken here"),
                    (step.details["wrapped_at"], "and replaced here"),
                    *label(setup.keeps_parameters, "use_orig_params is off"),
                ],
            )


@rule("error", "lightning")
def optimizer_on_meta_parameters(setup: Setup) -> Iterator[Violation]:
    """Under Fabric's FSDP, an optimizer holds the placeholders of a model on the meta device.

    `init_module(empty_init=True)` builds it there too.
    """
    for action in setup.did("prepare") if setup.framework == "fabric" else ():
        if (at := action.details["taken_at"]) and holds(
            present(setup.trait("built-on-meta")), on(setup, "fsdp")
        ):
            yield Violation(
                "The model is built on the meta device, and the optimizer is made before setup "
                "gives it real parameters. Fabric raises a RuntimeError.",
                "call fabric.setup_module(model) first, then build the optimizer and pass it to "
                "fabric.setup_optimizers.",
                [
                    (at, "the optimizer"),
                    *label(setup.trait("built-on-meta"), "the model"),
                    (action.at, "setup"),
                ],
            )


@rule("warning", "torch", fixes="unsafe")
def fsdp_wraps_nothing(setup: Setup) -> Iterator[Violation]:
    """FSDP has no wrap policy, so the whole model is one unit that every GPU gathers in full.

    It is reported for a model that repeats a block, and for a config that names a layer class but
    no policy.
    """
    named = setup.fsdp["transformer_layer_cls_to_wrap"]
    if not (matches(setup.model_has_blocks) is True or present(named) is True):
        return
    by_hand = "configure_model" in setup.hooks or setup.mentions(
        r"(?s)(FSDP|FullyShardedDataParallel|fully_shard|\bwrap)\(.*(FSDP|"
        r"FullyShardedDataParallel|fully_shard)\(|\bwrap\("
    )
    is_chosen = (
        equals(setup.fsdp.text("auto_wrap_policy"), "NO_WRAP") is True and absent(named) is True
    )
    if not (by_hand or is_chosen) and holds(
        on(setup, "fsdp", "fsdp2"),
        equals(setup.fsdp_wraps_layers, False),
        matches(setup.fsdp_sharding, "NO_SHARD".__ne__),
    ):
        fix = (
            "set fsdp_auto_wrap_policy to TRANSFORMER_BASED_WRAP."
            if setup.fsdp.at
            else "shard each block before the model."
            if known(setup.engine) == "fsdp2"
            else "pass an auto_wrap_policy that names the model's block class."
        )
        yield Violation(
            "FSDP wraps no layer by itself, so the whole model is gathered on every GPU for each "
            "step. Peak memory is no lower than under DDP.",
            fix,
            [
                *label(named, "has no effect"),
                *label(setup.engine, "FSDP"),
                *label(setup.model_has_blocks, "the blocks"),
            ],
            autofix=add_beside(
                named, "transformer_layer_cls_to_wrap", "auto_wrap_policy", "TRANSFORMER_BASED_WRAP"
            ),
        )


@rule("error", "torch")
def fsdp_wrap_class_missing(setup: Setup) -> Iterator[Violation | Unknown]:
    """The wrap policy names a class that is not in the model.

    Transformers and Accelerate raise. Elsewhere nothing is wrapped, without a word.
    """
    for missing in setup.missing_wrap_classes:
        if isinstance(missing, Known):
            raises = setup.framework in ("transformers", "accelerate")
            yield Violation(
                f"The model has no layer of the class {missing.value.name}. "
                + (
                    "Accelerate raises a ValueError once the model is loaded."
                    if raises
                    else "FSDP wraps no layer, so the whole model is gathered on every GPU."
                ),
                "name the block class of this model"
                + (", or remove the setting to get its own default." if raises else "."),
                [(missing.value.at, "the class"), (missing.value.also_at, "the model")],
                "error" if raises else "warning",
            )
        elif isinstance(missing, Unknown):
            yield missing


@rule("error", "lightning")
def fsdp_policy_not_a_set(setup: Setup) -> Iterator[Violation]:
    """A wrap policy is a list or a tuple of classes, where Lightning takes a set."""
    if (
        holds(present(policy := setup.trait("policy-list")))
        and not (setup.at and setup.at.path.endswith((".yaml", ".yml")))
        and not setup.mentions("LightningCLI|hydra")
    ):
        yield Violation(
            f"auto_wrap_policy is a {known(policy)}, which FSDP tries to call. It raises a "
            "TypeError as the model is wrapped.",
            "use a set: {Block}."
            if setup.framework != "torch"
            else "use ModuleWrapPolicy({Block}).",
            label(policy, "the policy"),
        )


@rule("error", "lightning")
def fsdp_hybrid_needs_policy(setup: Setup) -> Iterator[Violation]:
    """Hybrid sharding needs a wrap policy, process groups or a device mesh."""
    given = setup.strategy_arguments
    if holds(
        matches(given.text("sharding_strategy"), lambda name: "HYBRID" in name.upper()),
        *(absent(given[key]) for key in ("auto_wrap_policy", "process_group", "device_mesh")),
    ):
        yield Violation(
            "Hybrid sharding is asked for with no wrap policy, process group or device mesh. The "
            "job raises at start-up.",
            "pass an auto_wrap_policy.",
            label(given["sharding_strategy"], "the strategy"),
        )


@rule("error", "torch", fixes="unsafe")
def fsdp_mixes_frozen_parameters(setup: Setup) -> Iterator[Violation]:
    """FSDP1 cannot flatten frozen and trained parameters together without `use_orig_params`."""
    frozen = setup.trait("partly-frozen")
    for action in (
        setup.did("call", "freeze-some")[:1]
        if not setup.mentions("lambda_auto_wrap|CustomPolicy|ignored_")
        else ()
    ):
        if holds(on(setup, "fsdp"), equals(setup.keeps_parameters, False)):
            yield Violation(
                "Some parameters are frozen and others are not. Where both are in one FSDP unit, "
                "it raises a ValueError as the model is wrapped.",
                "set use_orig_params to true.",
                [*label(setup.engine, "FSDP"), (action.at, "frozen here")],
                "warning",
                autofix=change(setup.keeps_parameters, "use_orig_params", True),
            )
            return
    if holds(
        present(frozen),
        on(setup, "fsdp"),
        equals(setup.keeps_parameters, False),
        equals(setup.fsdp_wraps_layers, False),
        absent(setup.strategy_arguments["ignored_modules"]),
        absent(setup.strategy_arguments["ignored_states"]),
    ):
        yield Violation(
            "A part of the model is frozen, and FSDP flattens it into one unit with the rest. It "
            "raises a ValueError as the model is wrapped.",
            "set use_orig_params to true.",
            [
                *label(setup.engine, "FSDP"),
                *label(setup.keeps_parameters, "use_orig_params is off"),
                *label(frozen, "frozen"),
            ],
            autofix=change(setup.keeps_parameters, "use_orig_params", True),
        )


@rule("error", "torch")
def fsdp2_on_container(setup: Setup) -> Iterator[Violation]:
    """`fully_shard` is applied to a `ModuleList` or `ModuleDict`, which has no forward pass."""
    for action in setup.did("wrap", "fully_shard"):
        if action.details["is_container"]:
            yield Violation(
                "fully_shard is given a container that has no forward. It raises a ValueError.",
                "shard each of its layers.",
                [(action.at, "the call")],
            )


@rule("error", "torch")
def fsdp2_root_first(setup: Setup) -> Iterator[Violation]:
    """`fully_shard` is applied to a model before its layers."""
    for action in setup.did("wrap", "fully_shard"):
        if at := action.details["parent_at"]:
            yield Violation(
                "This layer is sharded after the model that holds it, which has taken its "
                "parameters already. fully_shard raises.",
                "shard the layers first, and the whole model last.",
                [(action.at, "the layer"), (at, "the model")],
            )


@rule("error", "torch")
def fsdp2_scalar_parameter(setup: Setup) -> Iterator[Violation]:
    """`fully_shard` refuses a parameter with no dimensions, such as a learned temperature."""
    for action in setup.did("wrap", "scalar") if not setup.mentions("ignored_params") else ():
        yield Violation(
            "This parameter is a scalar, which fully_shard cannot split. It raises a ValueError.",
            "give it the shape (1,).",
            [(action.at, "the parameter"), *label(setup.engine, "FSDP2")],
        )


@rule("error", "torch")
def weights_left_empty(setup: Setup) -> Iterator[Violation]:
    """`to_empty` gives a model from the meta device memory, and nothing then fills it."""
    for action in setup.did("call", "to_empty"):
        if setup.framework == "torch" and not setup.mentions(
            r"reset_param|init_\w*(weight|param)|\binit\.|load(_state_dict|_checkpoint)?\(|"
            r"set_(model_)?state_dict|(normal|uniform|zero|fill|copy)_\(|_init\b|"
            r"sync_module_states|\.apply\("
        ):
            yield Violation(
                "The model is given memory here, but is never initialised or loaded. It trains "
                "from whatever that memory held.",
                "call reset_parameters on each layer, or load a checkpoint, after to_empty.",
                [(action.at, "the call")],
            )
