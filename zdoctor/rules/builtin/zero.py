"""Rules for ZeRO stages and offloading, and the features that each stage does not support."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Known, Value
from zdoctor.rules.autofix import conflicts
from zdoctor.rules.autofix.base import remove_key, set_in_config, set_value
from zdoctor.rules.base import (
    Label,
    Violation,
    absent,
    config_label,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    present,
    rule,
)

_ZERO = "zero_optimization"
_OFFLOADS = ("offload_optimizer", "offload_param")


def _device(setup: Setup, block: str) -> Value[str]:
    return setup.deepspeed.text(f"{_ZERO}.{block}.device")


def _offloads(setup: Setup, block: str) -> bool:
    return holds(matches(_device(setup, block), ("cpu", "nvme").__contains__))


def _is_missing_key(setup: Setup, section: str, key: str) -> bool:
    """Return whether a non-empty section has no `key`. A misspelling is left to `unknown-key`."""
    if any(
        unknown.section == section and nearest(unknown.name, [key]) for unknown in setup.stray_keys
    ):
        return False
    has_keys = matches(setup.deepspeed[section], lambda block: getattr(block, "names", ()))
    return holds(has_keys, absent(setup.deepspeed[f"{section}.{key}"]))


def _stage_labels(setup: Setup) -> list[Label]:
    return label(setup.zero_stage, f"stage {known(setup.zero_stage)}")


@rule("warning", "deepspeed")
def zero_stage_missing(setup: Setup) -> Iterator[Violation]:
    """A `zero_optimization` block has no `stage`, so nothing is sharded."""
    if _is_missing_key(setup, _ZERO, "stage"):
        yield Violation(
            "zero_optimization has no stage, and the default is 0. The job silently runs without "
            "sharding or offloading.",
            'add "stage": 1, 2 or 3.',
            label(setup.deepspeed[_ZERO], "the block"),
        )


@rule("error", "deepspeed", fixes="safe or unsafe")
def zero_section_missing(setup: Setup) -> Iterator[Violation]:
    """Transformers and Accelerate reject a DeepSpeed config without `zero_optimization`."""
    is_wrapped = (
        setup.framework in ("transformers", "accelerate") or setup.accelerate.at is not None
    )
    # DeepSpeed's autotuner writes the block itself.
    is_tuned = setup.launcher is not None and present(setup.launcher.options["autotuning"]) is True
    if is_wrapped and not is_tuned and setup.deepspeed.at and holds(absent(setup.deepspeed[_ZERO])):
        yield Violation(
            "The DeepSpeed config has no zero_optimization. Accelerate raises a ValueError at "
            "start-up.",
            'add "zero_optimization": {"stage": 0}, or the stage that you want.',
            [(setup.deepspeed.at, "the config"), config_label(setup)],
            autofix=conflicts.add_zero_section(setup),
        )


@rule("warning", "deepspeed", fixes="safe")
def zero_stage_left_to_default(setup: Setup) -> Iterator[Violation]:
    """The ZeRO stage is `"auto"` and nothing sets it, so it defaults to 2.

    The Trainer has no argument for the stage. Only Accelerate's `zero_stage` fills it in.
    """
    for fill in setup.fills:
        if (
            fill.argument == "zero_stage"
            and setup.framework
            and isinstance(fill.asked, Known)
            and fill.asked.at is None
        ) and (
            at := getattr(fill.written, "at", None) if not isinstance(fill.written, Known) else None
        ):
            yield Violation(
                'The DeepSpeed config\'s stage is "auto", and Accelerate is given no zero_stage. '
                "The job runs at stage 2.",
                "write the stage as a number.",
                [(at, "the stage")],
                autofix=set_value(fill.written, fill.key, 2, safe=True),
            )


@rule("warning", "deepspeed")
def parameter_offload_needs_stage_3(setup: Setup) -> Iterator[Violation]:
    """Parameter offload works only at ZeRO stage 3, and is silently ignored at lower stages."""
    if _offloads(setup, "offload_param") and holds(
        matches(setup.zero_stage, lambda stage: stage < 3)
    ):
        yield Violation(
            f"Parameter offload is configured at ZeRO stage {known(setup.zero_stage)}, but only "
            "stage 3 supports it. The parameters silently stay on the GPU.",
            "use stage 3, or remove the parameter offload.",
            [
                *label(_device(setup, "offload_param"), "the offload"),
                *label(setup.deepspeed[f"{_ZERO}.offload_param"], "the block"),
                *_stage_labels(setup),
            ],
        )


@rule("warning", "deepspeed")
def optimizer_offload_needs_zero(setup: Setup) -> Iterator[Violation]:
    """Optimizer offload has no effect at stage 0, which has no ZeRO optimizer."""
    if holds(
        matches(setup.offloads_optimizer),
        equals(setup.zero_stage, 0),
        present(setup.deepspeed[f"{_ZERO}.stage"]),
    ):
        yield Violation(
            "Optimizer offload is configured at stage 0, which builds no ZeRO optimizer. The "
            "optimizer state stays on the GPU.",
            "use stage 1 or above.",
            [*label(setup.offloads_optimizer, "the offload"), *_stage_labels(setup)],
        )


@rule("warning", "deepspeed", fixes="unsafe")
def offload_device_missing(setup: Setup) -> Iterator[Violation]:
    """An offload block has no `device`, so nothing is offloaded."""
    for name in _OFFLOADS:
        block = setup.deepspeed[f"{_ZERO}.{name}"]
        if _is_missing_key(setup, f"{_ZERO}.{name}", "device"):
            has_path = present(setup.deepspeed[f"{_ZERO}.{name}.nvme_path"]) is True
            yield Violation(
                f'{name} has no device, and the default is "none". Nothing is offloaded.',
                'add "device": "cpu".',
                label(block, "the block"),
                autofix=None if has_path else set_in_config(setup, f"{_ZERO}.{name}.device", "cpu"),
            )


@rule("warning", "deepspeed")
def nvme_needs_stage_3(setup: Setup) -> Iterator[Violation]:
    """Below ZeRO stage 3, optimizer state that is offloaded to NVMe goes to host memory instead."""
    device = _device(setup, "offload_optimizer")
    if holds(equals(device, "nvme"), matches(setup.zero_stage, (1, 2).__contains__)):
        yield Violation(
            f"NVMe offload is configured at ZeRO stage {known(setup.zero_stage)}, but only stage "
            "3 supports it. The optimizer state goes to host memory, and the disk is not used.",
            'use stage 3, or set the device to "cpu".',
            [*label(device, "the offload"), *_stage_labels(setup)],
        )


@rule("error", "deepspeed")
def nvme_path_missing(setup: Setup) -> Iterator[Violation]:
    """NVMe offload has no `nvme_path`."""
    for name in _OFFLOADS:
        if holds(
            equals(_device(setup, name), "nvme"),
            equals(setup.zero_stage, 3),
            absent(setup.deepspeed[f"{_ZERO}.{name}.nvme_path"]),
        ):
            yield Violation(
                f'{name} uses the device "nvme", but has no nvme_path. DeepSpeed raises a '
                "TypeError at initialization.",
                "set nvme_path to a folder on the node's local disk.",
                label(_device(setup, name), "the offload"),
            )


@rule("error", "deepspeed")
def partial_offload_needs_stage_3(setup: Setup) -> Iterator[Violation]:
    """DeepSpeed accepts an offload `ratio` below 1 only at ZeRO stage 3."""
    ratio = setup.deepspeed.number(f"{_ZERO}.offload_optimizer.ratio")
    if holds(
        matches(ratio, lambda fraction: fraction < 1),
        matches(setup.zero_stage, lambda stage: stage != 3),
    ):
        yield Violation(
            f"offload_optimizer.ratio is {known(ratio):g} at ZeRO stage "
            f"{known(setup.zero_stage)}, but only stage 3 supports partial offload. DeepSpeed "
            "rejects the config.",
            "use stage 3, or remove ratio.",
            [*label(ratio, "the ratio"), *_stage_labels(setup)],
        )


@rule("error", "deepspeed", fixes="safe or unsafe")
def old_and_new_key(setup: Setup) -> Iterator[Violation]:
    """A deprecated key is set together with the key that replaced it.

    DeepSpeed accepts either one alone.
    """
    for old, new in (
        ("cpu_offload", "offload_optimizer"),
        ("cpu_offload_param", "offload_param"),
        ("stage3_gather_fp16_weights_on_model_save", "stage3_gather_16bit_weights_on_model_save"),
    ):
        old_value, new_value = (setup.deepspeed[f"{_ZERO}.{key}"] for key in (old, new))
        if present(old_value) is True and holds(present(new_value)):
            replacement = (
                equals(_device(setup, new), "cpu") if new in _OFFLOADS else known(new_value)
            )
            yield Violation(
                f"{old} is set together with {new}, which replaced it. DeepSpeed rejects the "
                "config.",
                f"remove {old}.",
                [*label(old_value, "the old key"), *label(new_value, "the new key")],
                autofix=remove_key(old_value, old, safe=known(old_value) == replacement),
            )


@rule("error", "deepspeed")
def pipeline_with_sharded_gradients(setup: Setup) -> Iterator[Violation]:
    """DeepSpeed rejects a `PipelineModule` at ZeRO stages 2 and 3."""
    if holds(present(setup.trait("pipeline")), matches(setup.zero_stage, lambda stage: stage > 1)):
        yield Violation(
            f"The model is a PipelineModule, which ZeRO stage {known(setup.zero_stage)} does not "
            "support. DeepSpeed raises an AssertionError at initialization.",
            "use stage 0 or 1.",
            [*_stage_labels(setup), *label(setup.trait("pipeline"), "the pipeline")],
        )


@rule("error", "deepspeed")
def moe_with_stage_3(setup: Setup) -> Iterator[Violation]:
    """DeepSpeed rejects its own mixture-of-experts layer at ZeRO stage 3."""
    if holds(present(setup.trait("moe")), equals(setup.zero_stage, 3)):
        yield Violation(
            "The model has a deepspeed.moe layer, which ZeRO stage 3 does not support. DeepSpeed "
            "raises an error at initialization.",
            "use stage 2 or below.",
            [*_stage_labels(setup), *label(setup.trait("moe"), "the layer")],
        )


@rule("error", "deepspeed")
def moe_parameter_groups(setup: Setup) -> Iterator[Violation]:
    """Under ZeRO, an optimizer from the code needs separate parameter groups for the experts."""
    groups = setup.trait("plain-parameter-groups")
    if holds(present(setup.trait("moe")), present(groups), equals(setup.zero_stage, 2)):
        yield Violation(
            "The model has a deepspeed.moe layer, but none of the optimizer's parameter groups is "
            "marked as an expert group. DeepSpeed raises an AssertionError at initialization.",
            "build the groups with "
            "deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer.",
            [*label(groups, "the optimizer"), *label(setup.trait("moe"), "the layer")],
        )


@rule("error", "deepspeed")
def zero_init_needs_stage_3(setup: Setup) -> Iterator[Violation]:
    """A model built under `zero.Init` is sharded, and only stage 3 gathers its parameters."""
    built = setup.trait("built-under-zero-init")
    if holds(
        present(built), on(setup, "deepspeed"), matches(setup.zero_stage, lambda stage: stage < 3)
    ):
        yield Violation(
            "The model is built under deepspeed.zero.Init but trained at ZeRO stage "
            f"{known(setup.zero_stage)}. Its parameters are empty, so the job crashes no later "
            "than the first forward pass.",
            "use stage 3, or build the model outside zero.Init.",
            [*label(built, "the model"), *_stage_labels(setup)],
        )
