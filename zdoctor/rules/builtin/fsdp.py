"""Rules for what FSDP wraps, and in which order."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Unknown
from zdoctor.rules.autofix.base import add_beside, set_value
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

# The calls that write values into a model's parameters.
_FILLS_WEIGHTS = (
    *("reset_parameters", "*init*weight*", "*init*param*", "post_init", "nn.init.*", "apply"),
    *("load_state_dict", "load_checkpoint*", "load_model*", "checkpoint*.load*", "set_*state_dict"),
    *("normal_", "uniform_", "zero_", "fill_", "copy_", "data=", "sync_module_states="),
)


@rule("error", "torch")
def optimizer_before_sharding(setup: Setup) -> Iterator[Violation]:
    """The optimizer is created before FSDP replaces the model's parameters.

    `fully_shard` always replaces the parameters, and FSDP1 does unless `use_orig_params` is true.
    The optimizer then updates tensors that the model no longer uses, so the model does not train.
    """
    for step in setup.did("step", "optimizer"):
        if (at := step.details["taken_at"]) and holds(
            on(setup, "fsdp", "fsdp2"), equals(setup.keeps_parameters, False)
        ):
            yield Violation(
                "The optimizer is given the parameters before FSDP replaces them with shards. The "
                "job runs without an error, but the model's weights never change.",
                "create the optimizer after the model is wrapped"
                + (", or set use_orig_params to true." if known(setup.engine) == "fsdp" else "."),
                [
                    (at, "the optimizer gets the parameters here"),
                    (step.details["wrapped_at"], "FSDP replaces the parameters here"),
                    *label(setup.keeps_parameters, "use_orig_params is off"),
                ],
            )


@rule("error", "lightning")
def optimizer_on_meta_parameters(setup: Setup) -> Iterator[Violation]:
    """Under Fabric's FSDP, the optimizer is created while the model is still on the meta device.

    The optimizer then holds placeholder parameters, which Fabric rejects.
    `init_module(empty_init=True)` also builds the model on the meta device.
    """
    for action in setup.did("prepare") if setup.framework == "fabric" else ():
        if (at := action.details["taken_at"]) and holds(
            present(setup.trait("built-on-meta")), on(setup, "fsdp")
        ):
            yield Violation(
                "The model is built on the meta device, and the optimizer is created before "
                "fabric.setup materializes the parameters. Fabric raises a RuntimeError.",
                "call fabric.setup_module(model) first, then create the optimizer and pass it to "
                "fabric.setup_optimizers.",
                [
                    (at, "the optimizer"),
                    *label(setup.trait("built-on-meta"), "the model"),
                    (action.at, "the setup call"),
                ],
            )


@rule("warning", "torch", fixes="unsafe")
def fsdp_wraps_nothing(setup: Setup) -> Iterator[Violation]:
    """FSDP has no wrap policy, so the whole model is one unit that every GPU gathers in full.

    Peak memory is then no lower than under DDP. This is reported for a model that repeats a block,
    and for a config that names a layer class to wrap but sets no policy.
    """
    named = setup.fsdp["transformer_layer_cls_to_wrap"]
    has_blocks = matches(setup.model_has_blocks) is True or present(named) is True
    if not has_blocks or on(setup, "fsdp", "fsdp2") is False:
        return
    wraps = setup.calls("FullyShardedDataParallel", "fully_shard")
    wraps_manually = (
        "configure_model" in setup.hooks
        or len({call.at for call in wraps}) > 1
        or any(call.loops for call in wraps)
        or setup.calls("fsdp*.wrap")
    )
    is_deliberate = (
        equals(setup.fsdp.text("auto_wrap_policy"), "NO_WRAP") is True and absent(named) is True
    )
    if not (wraps_manually or is_deliberate) and holds(
        on(setup, "fsdp", "fsdp2"),
        equals(setup.fsdp_wraps_layers, False),
        matches(setup.fsdp_sharding, "NO_SHARD".__ne__),
        absent(setup.uses("fsdp*.wrap")),
    ):
        fix = (
            "set fsdp_auto_wrap_policy to TRANSFORMER_BASED_WRAP."
            if setup.fsdp.at
            else "call fully_shard on each block, and then on the whole model."
            if known(setup.engine) == "fsdp2"
            else "pass an auto_wrap_policy that names the model's block class."
        )
        yield Violation(
            "FSDP wraps no layer separately, so the whole model is gathered on every GPU at each "
            "step. Peak memory is no lower than under DDP.",
            fix,
            [
                *label(named, "the layer class, which needs a wrap policy"),
                *label(setup.engine, "the engine is FSDP"),
                *label(setup.model_has_blocks, "the model's repeated blocks"),
            ],
            autofix=add_beside(
                named, "transformer_layer_cls_to_wrap", "auto_wrap_policy", "TRANSFORMER_BASED_WRAP"
            ),
        )


@rule("error", "torch")
def fsdp_wrap_class_missing(setup: Setup) -> Iterator[Violation | Unknown]:
    """The FSDP wrap policy names a class that is not in the model.

    Transformers and Accelerate raise. In other frameworks, FSDP silently wraps no layer, which is
    reported as a warning.
    """
    for missing in setup.missing_wrap_classes:
        if isinstance(missing, Known):
            raises = setup.framework in ("transformers", "accelerate")
            yield Violation(
                f"The wrap policy names the class {missing.value.name}, but the model has no such "
                "layer. "
                + (
                    "Accelerate raises a ValueError after the model has loaded."
                    if raises
                    else "FSDP wraps no layer, so the whole model is gathered on every GPU."
                ),
                "name this model's block class"
                + (", or remove the setting to use the model's default." if raises else "."),
                [(missing.value.at, "the class"), (missing.value.also_at, "the model")],
                "error" if raises else "warning",
            )
        elif isinstance(missing, Unknown):
            yield missing


@rule("error", "lightning")
def fsdp_policy_not_a_set(setup: Setup) -> Iterator[Violation]:
    """`auto_wrap_policy` is a list or tuple of classes, but Lightning expects a set.

    FSDP treats a list or tuple as a callable policy, and raises when it wraps the model.
    """
    if holds(present(policy := setup.trait("policy-list"))):
        yield Violation(
            f"auto_wrap_policy is a {known(policy)}, which FSDP tries to call as a function. It "
            "raises a TypeError when the model is wrapped.",
            "use a set: {Block}."
            if setup.framework != "torch"
            else "use ModuleWrapPolicy({Block}).",
            label(policy, "the policy"),
        )


@rule("error", "lightning")
def fsdp_hybrid_needs_policy(setup: Setup) -> Iterator[Violation]:
    """Hybrid sharding is selected without a wrap policy, process groups or a device mesh."""
    given = setup.strategy_arguments
    if holds(
        matches(given.text("sharding_strategy"), lambda name: "HYBRID" in name.upper()),
        *(absent(given[key]) for key in ("auto_wrap_policy", "process_group", "device_mesh")),
    ):
        yield Violation(
            "sharding_strategy selects hybrid sharding, but none of auto_wrap_policy, "
            "process_group and device_mesh is set. The job raises at start-up.",
            "pass an auto_wrap_policy.",
            label(given["sharding_strategy"], "the sharding strategy"),
        )


@rule("error", "torch", fixes="unsafe")
def fsdp_mixes_frozen_parameters(setup: Setup) -> Iterator[Violation]:
    """FSDP1 cannot flatten frozen and trainable parameters together without `use_orig_params`.

    Each FSDP unit is flattened into one parameter, which has a single `requires_grad`. This is only
    a warning if zdoctor cannot tell whether a unit holds both kinds.
    """
    frozen = setup.trait("partly-frozen")
    for action in setup.did("call", "freeze-some")[:1]:
        # Such a policy can give the trainable parameters FSDP units of their own.
        separates = setup.uses(
            "*lambda_auto_wrap_policy", "CustomPolicy", "fsdp_auto_wrap_policy", "ignored_*="
        )
        if holds(on(setup, "fsdp"), equals(setup.keeps_parameters, False), absent(separates)):
            yield Violation(
                "Some parameters are frozen, and use_orig_params is off. If one FSDP unit holds "
                "both frozen and trainable parameters, FSDP raises a ValueError when the model is "
                "wrapped.",
                "set use_orig_params to true.",
                [*label(setup.engine, "the engine is FSDP"), (action.at, "frozen here")],
                "warning",
                autofix=set_value(setup.keeps_parameters, "use_orig_params", True),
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
            "Part of the model is frozen, and FSDP flattens it into one unit with the trainable "
            "parameters. FSDP raises a ValueError when the model is wrapped.",
            "set use_orig_params to true.",
            [
                *label(setup.engine, "the engine is FSDP"),
                *label(setup.keeps_parameters, "use_orig_params is off"),
                *label(frozen, "the frozen part"),
            ],
            autofix=set_value(setup.keeps_parameters, "use_orig_params", True),
        )


@rule("error", "torch")
def fsdp2_on_container(setup: Setup) -> Iterator[Violation]:
    """`fully_shard` is applied to a `ModuleList` or `ModuleDict`, which has no `forward` method."""
    for action in setup.did("wrap", "fully_shard"):
        if action.details["is_container"]:
            yield Violation(
                "fully_shard is given a container that has no forward method. It raises a "
                "ValueError.",
                "call fully_shard on each layer in the container.",
                [(action.at, "the call")],
            )


@rule("error", "torch")
def fsdp2_root_first(setup: Setup) -> Iterator[Violation]:
    """`fully_shard` is applied to a model before it is applied to the model's layers.

    The first call takes over all parameters that are not sharded yet, so `fully_shard` must be
    applied from the bottom up.
    """
    for action in setup.did("wrap", "fully_shard"):
        if at := action.details["parent_at"]:
            yield Violation(
                "This layer is sharded after its parent module, which has already sharded the "
                "layer's parameters. fully_shard raises.",
                "shard the layers first, and the whole model last.",
                [(action.at, "the layer"), (at, "the parent is sharded here")],
            )


def _ignores_parameters(setup: Setup) -> bool:
    calls = setup.calls("fully_shard")
    return any(absent(call.arguments["ignored_params"]) is not True for call in calls)


@rule("error", "torch")
def fsdp2_scalar_parameter(setup: Setup) -> Iterator[Violation]:
    """`fully_shard` does not support scalar parameters, such as a learned temperature."""
    for action in setup.did("wrap", "scalar") if not _ignores_parameters(setup) else ():
        yield Violation(
            "This parameter is a scalar, which fully_shard cannot shard. It raises a ValueError.",
            "give the parameter the shape (1,).",
            [(action.at, "the parameter"), *label(setup.engine, "the engine is FSDP2")],
        )


@rule("error", "torch")
def weights_left_empty(setup: Setup) -> Iterator[Violation]:
    """A model is moved off the meta device with `to_empty`, and its weights are never initialized.

    `to_empty` allocates memory without filling it, so the model trains from arbitrary values.
    """
    for call in setup.calls("to_empty") if setup.framework == "torch" else ():
        if holds(absent(setup.uses(*_FILLS_WEIGHTS, after=call))):
            yield Violation(
                "to_empty allocates the model's weights here, but they are never initialized or "
                "loaded. The model trains from whatever values that memory held.",
                "call reset_parameters on each layer, or load a checkpoint, after to_empty.",
                [(call.at, "the call")],
            )
