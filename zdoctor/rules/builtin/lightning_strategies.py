"""What each of Lightning's strategies refuses or drops."""

import math
from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.rules.autofix.base import fix_typo, in_config
from zdoctor.rules.base import (
    Violation,
    absent,
    config_label,
    equals,
    holds,
    is_lightning_deepspeed,
    known,
    label,
    matches,
    on,
    present,
    rule,
)

_UNSUPPORTED_ENGINES = {
    "GradientAccumulationScheduler": ("deepspeed",),
    "StochasticWeightAveraging": ("deepspeed", "fsdp"),
    "BaseFinetuning": ("deepspeed",),
    "BackboneFinetuning": ("deepspeed",),
}


def _is_lightning(setup: Setup) -> bool:
    return setup.framework in ("lightning", "fabric")


@rule("error", "lightning", fixes="safe")
def unknown_strategy(setup: Setup) -> Iterator[Violation]:
    """A strategy's name is not in Lightning's registry."""
    for unknown in setup.stray_strategies:
        guess = nearest(unknown.name, unknown.valid)
        yield Violation(
            f"Lightning has no strategy {unknown.name!r}. It raises a ValueError, unless another "
            "package registers that name.",
            f"did you mean {guess}?"
            if guess
            else "use a name such as ddp, fsdp or deepspeed_stage_2.",
            [(unknown.at, "the name")],
            "error" if guess else "warning",
            autofix=fix_typo(unknown.at, "strategy", unknown.name, unknown.valid),
        )


@rule("error", "lightning")
def strategy_needs_gpu(setup: Setup) -> Iterator[Violation]:
    """Lightning refuses DeepSpeed and FSDP on the CPU."""
    accelerator = setup.arguments.text("accelerator")
    if (
        setup.framework == "lightning"
        and matches(accelerator, ("cpu", "mps").__contains__) is True
        and holds(on(setup, "deepspeed", "fsdp"))
    ):
        yield Violation(
            f"The accelerator is {known(accelerator)}, and this strategy needs CUDA. Lightning "
            "raises at start-up.",
            'use accelerator="gpu", or strategy="ddp".',
            [*label(accelerator, "the accelerator"), *label(setup.engine, "the strategy")],
        )


@rule("error", "lightning")
def deepspeed_device_indices(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, `devices` may list only the first GPUs, in order."""
    listed = setup.arguments["devices"]
    is_reordered_or_sparse = matches(
        listed, lambda given: isinstance(given, list) and given != list(range(len(given)))
    )
    if _is_lightning(setup) and is_reordered_or_sparse is True and holds(on(setup, "deepspeed")):
        yield Violation(
            f"devices is {known(listed)}, and DeepSpeed puts each rank on the GPU of its local "
            "rank. Lightning raises a RuntimeError.",
            "choose the GPUs with CUDA_VISIBLE_DEVICES, and give devices as a count.",
            [*label(listed, "the devices"), *label(setup.engine, "the strategy is DeepSpeed")],
        )


@rule("error", "lightning")
def callback_refuses_strategy(setup: Setup) -> Iterator[Violation]:
    """A callback of Lightning's refuses to run under DeepSpeed or FSDP.

    These are the finetuning callbacks, `GradientAccumulationScheduler` and
    `StochasticWeightAveraging`, and their subclasses.
    """
    for callback in setup.callbacks:
        if callback.name in _UNSUPPORTED_ENGINES and holds(
            matches(setup.engine, _UNSUPPORTED_ENGINES[callback.name].__contains__)
        ):
            yield Violation(
                f"{callback.name} does not work under this strategy. Lightning raises as fit "
                "starts.",
                "remove the callback, or use DDP.",
                [(callback.at, "the callback"), *label(setup.engine, "the strategy")],
            )


@rule("warning", "lightning")
def sync_batchnorm_ignored(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, `sync_batchnorm=True` converts no layer."""
    asked = setup.arguments.flag("sync_batchnorm")
    if (
        matches(asked) is True
        and not setup.mentions("convert_sync_batchnorm")
        and holds(is_lightning_deepspeed(setup))
    ):
        yield Violation(
            "The DeepSpeed strategy ignores sync_batchnorm. Each rank keeps statistics of its "
            "own, and nothing fails.",
            "convert the model with torch.nn.SyncBatchNorm.convert_sync_batchnorm.",
            [*label(asked, "ignored"), *label(setup.engine, "the strategy is DeepSpeed")],
        )


@rule("error", "lightning", fixes="safe")
def zero3_evaluation_key_missing(setup: Setup) -> Iterator[Violation]:
    """`test`, `validate` and `predict` need `zero_allow_untested_optimizer` in a stage-3 config."""
    for action in setup.did("evaluate")[:1]:
        if holds(
            is_lightning_deepspeed(setup),
            equals(setup.zero_stage, 3),
            absent(setup.deepspeed["zero_allow_untested_optimizer"]),
        ):
            yield Violation(
                f"At stage 3, {action.name} looks up zero_allow_untested_optimizer, which this "
                "config lacks. It raises a KeyError, after any training.",
                'add "zero_allow_untested_optimizer": true to the DeepSpeed config.',
                [(action.at, "the call"), *label(setup.zero_stage, "stage 3"), config_label(setup)],
                autofix=in_config(setup, "zero_allow_untested_optimizer", True, safe=True),
            )


@rule("error", "lightning")
def fsdp_precision_plugin(setup: Setup) -> Iterator[Violation]:
    """FSDP takes no precision plugin but `FSDPPrecision`."""
    if holds(present(plugin := setup.trait("foreign-precision-plugin"))):
        yield Violation(
            f"FSDP is given {known(plugin)}. Lightning raises a TypeError.",
            "use precision= alone, or FSDPPrecision.",
            label(plugin, "the plugin"),
        )


@rule("error", "lightning")
def model_parallel_needs_hook(setup: Setup) -> Iterator[Violation]:
    """`ModelParallelStrategy` shards nothing by itself, and demands a `configure_model`."""
    if (
        setup.framework == "lightning"
        and "training_step" in setup.hooks
        and "configure_model" not in setup.hooks
        and on(setup, "model-parallel") is True
    ):
        yield Violation(
            "The module has no configure_model, in which to shard it. Lightning raises a "
            "TypeError as fit starts.",
            "add configure_model, and apply fully_shard or parallelize_module there.",
            label(setup.engine, "the strategy"),
        )


@rule("error", "lightning")
def model_parallel_mesh_size(setup: Setup) -> Iterator[Violation]:
    """The data-parallel and tensor-parallel sizes do not multiply up to the number of ranks."""
    sizes = [
        setup.strategy_arguments.integer(f"{name}_parallel_size") for name in ("data", "tensor")
    ]
    if on(setup, "model-parallel") is True and holds(*map(present, sizes)):
        product, ranks = math.prod(map(known, sizes)), setup.data_parallel_size
        if holds(matches(ranks, product.__ne__)):
            yield Violation(
                f"The mesh has {known(sizes[0])} x {known(sizes[1])} = {product} places, and the "
                f"job has {known(ranks)} ranks. Lightning raises a RuntimeError.",
                f"make the two sizes multiply to {known(ranks)}.",
                [
                    *label(sizes[0], "data-parallel"),
                    *label(sizes[1], "tensor-parallel"),
                    *label(ranks, "the ranks"),
                ],
            )


@rule("error", "lightning")
def model_parallel_precision(setup: Setup) -> Iterator[Violation]:
    """`ModelParallelStrategy` refuses `16-mixed` and `64-true`."""
    if on(setup, "model-parallel") is True and holds(
        matches(setup.precision, ("16-mixed", "64-true").__contains__)
    ):
        yield Violation(
            f"ModelParallelStrategy does not take the precision {known(setup.precision)}. "
            "Lightning raises a ValueError.",
            'use "bf16-mixed" or "bf16-true".',
            [*label(setup.precision, "the precision"), *label(setup.engine, "the strategy")],
        )


@rule("error", "lightning")
def spawn_without_main_guard(setup: Setup) -> Iterator[Violation]:
    """A script that spawns its ranks has no `__main__` guard, so each rank would start it anew."""
    if holds(present(call := setup.trait("unguarded-main")), matches(setup.is_distributed)):
        yield Violation(
            "The strategy spawns its ranks, which import this script and reach fit again. "
            "Lightning raises a RuntimeError.",
            'move the call under if __name__ == "__main__".',
            [*label(call, "the call"), *label(setup.spawns, "the strategy spawns")],
        )


@rule("error", "lightning")
def model_parallel_shards_nothing(setup: Setup) -> Iterator[Violation]:
    """`ModelParallelStrategy` averages the gradients only of what `configure_model` shards."""
    size = setup.strategy_arguments.integer("data_parallel_size")
    if (
        "configure_model" in setup.hooks
        and on(setup, "model-parallel") is True
        and matches(size, lambda n: n > 1) is True
    ) and not setup.mentions("fully_shard|replicate|DataParallel|apply_fsdp"):
        yield Violation(
            f"data_parallel_size is {known(size)}, and configure_model neither shards nor "
            "replicates. Each rank trains a model of its own, and nothing fails.",
            'call fully_shard(..., mesh=self.device_mesh["data_parallel"]) there.',
            [(setup.hooks["configure_model"], "the hook"), *label(size, "the size")],
        )


@rule("warning", "lightning")
def model_parallel_default_mesh(setup: Setup) -> Iterator[Violation]:
    """By default all GPUs of a node are tensor-parallel, and so are given the same batches."""
    is_default = all(
        matches(setup.strategy_arguments[f"{name}_parallel_size"]) is False
        for name in ("data", "tensor")
    )
    if (
        on(setup, "model-parallel") is True
        and is_default
        and setup.mentions("fully_shard")
        and not setup.mentions("parallelize_module")
    ) and holds(matches(setup.is_distributed)):
        yield Violation(
            "The mesh is left to its default, in which a node's GPUs are tensor-parallel, "
            "but the model is only sharded for data parallelism. Those GPUs all train on the "
            "same batches.",
            "pass data_parallel_size, and tensor_parallel_size=1.",
            label(setup.engine, "the strategy"),
        )
