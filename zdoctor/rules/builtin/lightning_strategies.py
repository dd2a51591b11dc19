"""Rules for settings that a Lightning strategy rejects or ignores."""

import math
from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.rules.autofix.base import fix_typo, set_in_config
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

# The engines that each of Lightning's callbacks does not support.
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
    """The strategy's name is not in Lightning's registry."""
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
    """Lightning does not support DeepSpeed or FSDP on the CPU."""
    accelerator = setup.arguments.text("accelerator")
    if (
        setup.framework == "lightning"
        and matches(accelerator, ("cpu", "mps").__contains__) is True
        and holds(on(setup, "deepspeed", "fsdp"))
    ):
        yield Violation(
            f"The Trainer's accelerator is {known(accelerator)}, but the strategy needs CUDA. "
            "Lightning raises an error at start-up.",
            'use accelerator="gpu", or strategy="ddp".',
            [*label(accelerator, "the accelerator"), *label(setup.engine, "the strategy")],
        )


@rule("error", "lightning")
def deepspeed_device_indices(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, a `devices` list must start at GPU 0 and count up without gaps."""
    listed = setup.arguments["devices"]
    differs_from_ranks = matches(
        listed, lambda given: isinstance(given, list) and given != list(range(len(given)))
    )
    if _is_lightning(setup) and differs_from_ranks is True and holds(on(setup, "deepspeed")):
        yield Violation(
            f"devices is {known(listed)}, but DeepSpeed puts each rank on the GPU whose index is "
            "its local rank. Lightning raises a RuntimeError.",
            "choose the GPUs with CUDA_VISIBLE_DEVICES, and give devices as a count.",
            [*label(listed, "the devices"), *label(setup.engine, "the strategy is DeepSpeed")],
        )


@rule("error", "lightning")
def callback_refuses_strategy(setup: Setup) -> Iterator[Violation]:
    """One of Lightning's callbacks does not support DeepSpeed or FSDP.

    This covers the finetuning callbacks, `GradientAccumulationScheduler`,
    `StochasticWeightAveraging`, and their subclasses.
    """
    for callback in setup.callbacks:
        if callback.name in _UNSUPPORTED_ENGINES and holds(
            matches(setup.engine, _UNSUPPORTED_ENGINES[callback.name].__contains__)
        ):
            yield Violation(
                f"{callback.name} does not support this strategy. Lightning raises an error when "
                "fit starts.",
                "remove the callback, or use DDP.",
                [(callback.at, "the callback"), *label(setup.engine, "the strategy")],
            )


@rule("warning", "lightning")
def sync_batchnorm_ignored(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, `sync_batchnorm=True` does not convert any BatchNorm layer."""
    asked = setup.arguments.flag("sync_batchnorm")
    if matches(asked) is True and holds(
        is_lightning_deepspeed(setup), absent(setup.uses("convert_sync_batchnorm"))
    ):
        yield Violation(
            "The DeepSpeed strategy silently ignores sync_batchnorm. Each rank keeps its own "
            "BatchNorm statistics.",
            "convert the model with torch.nn.SyncBatchNorm.convert_sync_batchnorm.",
            [*label(asked, "ignored"), *label(setup.engine, "the strategy is DeepSpeed")],
        )


@rule("error", "lightning", fixes="safe")
def zero3_evaluation_key_missing(setup: Setup) -> Iterator[Violation]:
    """At ZeRO stage 3, `test`, `validate` and `predict` need `zero_allow_untested_optimizer`.

    Lightning looks the key up in the DeepSpeed config, and raises a KeyError if it is missing.
    """
    for action in setup.did("evaluate")[:1]:
        if holds(
            is_lightning_deepspeed(setup),
            equals(setup.zero_stage, 3),
            absent(setup.deepspeed["zero_allow_untested_optimizer"]),
        ):
            yield Violation(
                f"At ZeRO stage 3, {action.name} looks up zero_allow_untested_optimizer, which "
                "the DeepSpeed config does not have. It raises a KeyError, after any training has "
                "finished.",
                'add "zero_allow_untested_optimizer": true to the DeepSpeed config.',
                [(action.at, "the call"), *label(setup.zero_stage, "stage 3"), config_label(setup)],
                autofix=set_in_config(setup, "zero_allow_untested_optimizer", True, safe=True),
            )


@rule("error", "lightning")
def fsdp_precision_plugin(setup: Setup) -> Iterator[Violation]:
    """The FSDP strategy accepts no precision plugin other than `FSDPPrecision`."""
    if holds(present(plugin := setup.trait("foreign-precision-plugin"))):
        yield Violation(
            f"The FSDP strategy is combined with the precision plugin {known(plugin)}. Lightning "
            "raises a TypeError.",
            "remove the plugin and set precision=, or use FSDPPrecision.",
            label(plugin, "the plugin"),
        )


@rule("error", "lightning")
def model_parallel_needs_hook(setup: Setup) -> Iterator[Violation]:
    """`ModelParallelStrategy` shards nothing by itself, and requires a `configure_model` hook."""
    if (
        setup.framework == "lightning"
        and "training_step" in setup.hooks
        and "configure_model" not in setup.hooks
        and on(setup, "model-parallel") is True
    ):
        yield Violation(
            "ModelParallelStrategy needs a configure_model hook that shards the model, and the "
            "module has none. Lightning raises a TypeError when fit starts.",
            "add configure_model, and apply fully_shard or parallelize_module there.",
            label(setup.engine, "the strategy"),
        )


@rule("error", "lightning")
def model_parallel_mesh_size(setup: Setup) -> Iterator[Violation]:
    """The product of the data-parallel and tensor-parallel sizes is not the number of ranks."""
    sizes = [
        setup.strategy_arguments.integer(f"{name}_parallel_size") for name in ("data", "tensor")
    ]
    if on(setup, "model-parallel") is True and holds(*map(present, sizes)):
        product, ranks = math.prod(map(known, sizes)), setup.data_parallel_size
        if holds(matches(ranks, product.__ne__)):
            yield Violation(
                f"The strategy's data_parallel_size x tensor_parallel_size is {known(sizes[0])} x "
                f"{known(sizes[1])} = {product}, but the job has {known(ranks)} ranks. Lightning "
                "raises a RuntimeError.",
                f"make the two sizes multiply to {known(ranks)}.",
                [
                    *label(sizes[0], "data-parallel"),
                    *label(sizes[1], "tensor-parallel"),
                    *label(ranks, "the ranks"),
                ],
            )


@rule("error", "lightning")
def model_parallel_precision(setup: Setup) -> Iterator[Violation]:
    """`ModelParallelStrategy` does not support the precisions `16-mixed` and `64-true`."""
    if on(setup, "model-parallel") is True and holds(
        matches(setup.precision, ("16-mixed", "64-true").__contains__)
    ):
        yield Violation(
            f"ModelParallelStrategy does not support the precision {known(setup.precision)}. "
            "Lightning raises a ValueError.",
            'use "bf16-mixed" or "bf16-true".',
            [*label(setup.precision, "the precision"), *label(setup.engine, "the strategy")],
        )


@rule("error", "lightning")
def spawn_without_main_guard(setup: Setup) -> Iterator[Violation]:
    """A script that spawns its ranks has no `__main__` guard, so each rank would run it again."""
    if holds(present(call := setup.trait("unguarded-main")), matches(setup.is_distributed)):
        yield Violation(
            "The strategy spawns its ranks, and each one imports this script and calls fit again. "
            "Lightning raises a RuntimeError.",
            'move the call under if __name__ == "__main__".',
            [*label(call, "the call"), *label(setup.spawns, "the strategy spawns")],
        )


@rule("error", "lightning")
def model_parallel_shards_nothing(setup: Setup) -> Iterator[Violation]:
    """`ModelParallelStrategy` averages gradients only for what `configure_model` shards."""
    size = setup.strategy_arguments.integer("data_parallel_size")
    if (
        "configure_model" in setup.hooks
        and on(setup, "model-parallel") is True
        and matches(size, lambda n: n > 1) is True
    ) and holds(absent(setup.uses("fully_shard", "replicate", "*DataParallel", "apply_fsdp*"))):
        yield Violation(
            f"The strategy's data_parallel_size is {known(size)}, but configure_model neither "
            "shards nor replicates the model. Each rank silently trains its own separate model.",
            'call fully_shard(..., mesh=self.device_mesh["data_parallel"]) in configure_model.',
            [(setup.hooks["configure_model"], "the hook"), *label(size, "the size")],
        )


@rule("warning", "lightning")
def model_parallel_default_mesh(setup: Setup) -> Iterator[Violation]:
    """By default `ModelParallelStrategy` makes a node's GPUs tensor-parallel, on the same data."""
    is_default = all(
        matches(setup.strategy_arguments[f"{name}_parallel_size"]) is False
        for name in ("data", "tensor")
    )
    if (
        on(setup, "model-parallel") is True and is_default and setup.calls("fully_shard")
    ) and holds(matches(setup.is_distributed), absent(setup.uses("parallelize_module"))):
        yield Violation(
            "The strategy's default mesh makes the GPUs of a node tensor-parallel, but the model "
            "is sharded only for data parallelism. Those GPUs all train on the same batches.",
            "pass data_parallel_size and tensor_parallel_size=1 to the strategy.",
            label(setup.engine, "the strategy"),
        )
