"""Rules for DeepSpeed config values that do not have the effect that they appear to have."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Auto, Known
from zdoctor.rules.autofix.base import remove_key, set_in_config, set_value
from zdoctor.rules.base import (
    Violation,
    absent,
    config_label,
    equals,
    holds,
    known,
    label,
    matches,
    present,
    rule,
    version_at_least,
)

# These do not affect training, so changing them is a safe fix.
_LOGGING_OPTIONS = ("wall_clock_breakdown", "memory_breakdown", "dump_state")
_BOOLEAN_OPTIONS = (
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "prescale_gradients"),
    *(*_LOGGING_OPTIONS, "dataloader_drop_last", "disable_allgather"),
)
_PRECISION_AND_STAGE_KEYS = (
    "fp16.enabled",
    "bf16.enabled",
    "bfloat16.enabled",
    "zero_optimization.stage",
)
_BF16_NEEDS_ZERO_SINCE = "deepspeed 0.17.6"
_FILLS_AUTO = {"transformers": "The Trainer", "accelerate": "Accelerate"}


@rule("error", "deepspeed", fixes="safe")
def auto_not_filled(setup: Setup) -> Iterator[Violation]:
    """Nothing fills in an `"auto"` value in the DeepSpeed config.

    Only Transformers and Accelerate fill in `"auto"`, and they raise on a key that they have no
    value for. Under plain DeepSpeed, Lightning or ESPnet, an `"auto"` stage or precision silently
    falls back to stage 0 or fp32, and an `"auto"` learning rate or gradient clipping crashes the
    job. Before DeepSpeed 0.17.1, an `"auto"` precision is on. An `"auto"` bucket size falls back to
    a usable default there, and is not reported.
    """
    for key, value in setup.deepspeed.values.items():
        if not isinstance(value, Auto) or setup.framework is None:
            continue
        fix = f"set {key} to an explicit value."
        if filler := _FILLS_AUTO.get(setup.framework):
            effect = (
                f"{filler} has no value to fill in for it in this job, and raises a ValueError."
            )
        elif key in _PRECISION_AND_STAGE_KEYS:
            outcome = "ZeRO stays off" if key.endswith("stage") else "that precision stays off"
            effect = (
                "Only Transformers and Accelerate fill that in. In this job it is silently "
                f"ignored, so {outcome}."
            )
            if key.endswith("enabled") and not version_at_least(setup, "deepspeed 0.17.1"):
                effect = (
                    "Only Transformers and Accelerate fill that in. This DeepSpeed version takes "
                    "the string for true, so that precision is silently on."
                )
            if key != _PRECISION_AND_STAGE_KEYS[-1] and setup.framework == "lightning":
                continue
        elif key == "gradient_clipping" or key.startswith(
            ("optimizer.params.", "scheduler.params.")
        ):
            effect = (
                "Only Transformers and Accelerate fill that in. In this job DeepSpeed receives "
                "the string, and raises a TypeError."
            )
        else:
            continue
        # Lightning writes gradient_clip_val into a config that has no gradient_clipping key.
        is_set_by_lightning = (setup.framework, key) == ("lightning", "gradient_clipping")
        yield Violation(
            f'{key} is "auto". {effect}',
            fix,
            [(value.at, "the value"), config_label(setup)],
            autofix=remove_key(value, key, safe=True) if is_set_by_lightning else None,
        )


@rule("error", "deepspeed", fixes="safe or unsafe")
def quoted_boolean(setup: Setup) -> Iterator[Violation]:
    """A top-level boolean in the DeepSpeed config is the string `"false"`, which counts as true.

    DeepSpeed converts strings to booleans only inside the sections that it validates, such as
    `fp16`. Python's `False` is also parsed as a string in an Hjson file.
    """
    for key in _BOOLEAN_OPTIONS:
        value = setup.deepspeed[key]
        if (
            isinstance(value, Known)
            and isinstance(value.value, str)
            and value.value.strip(" ,").lower() in ("false", "no", "off", "0")
        ):
            yield Violation(
                f"{key} is the string {value.value!r}. DeepSpeed treats any non-empty string as "
                "true, so the option is on.",
                "write false, without quotes.",
                label(value, "the value"),
                autofix=set_value(value, key, False, safe=key in _LOGGING_OPTIONS),
            )


@rule("warning", "deepspeed", fixes="unsafe")
def precision_not_enabled(setup: Setup) -> Iterator[Violation]:
    """An `fp16` or `bf16` block in the DeepSpeed config has no `enabled` key.

    `enabled` defaults to false, so the block has no effect and the job trains in fp32.
    """
    config, switch = setup.deepspeed, "auto" if setup.framework in _FILLS_AUTO else True
    for name, other in (("fp16", setup.bf16), ("bf16", setup.fp16)):
        if (
            holds(present(config[name]), absent(config[f"{name}.enabled"]))
            and matches(other) is False
            and setup.framework != "espnet"
            and hasattr(known(config[name]), "names")
        ):
            yield Violation(
                f'The {name} block has no "enabled" key, and the default is false. The job trains '
                "in fp32.",
                f'add "enabled": true to {name}, or remove the block.',
                label(config[name], "the block"),
                autofix=set_in_config(setup, f"{name}.enabled", switch),
            )


@rule("error", "deepspeed")
def accumulation_dtype_needs_zero(setup: Setup) -> Iterator[Violation]:
    """`grad_accum_dtype` differs from the model's precision, and ZeRO is off.

    At ZeRO stage 0, DeepSpeed can accumulate gradients only in the model's own dtype.
    """
    asked = setup.deepspeed.text("data_types.grad_accum_dtype")
    for name, switch in (("fp16", setup.fp16), ("bf16", setup.bf16)):
        # Earlier releases gave this one combination an optimizer of its own.
        is_dated = name == "bf16" and equals(asked, "fp32") is True
        if is_dated and not version_at_least(setup, _BF16_NEEDS_ZERO_SINCE):
            continue
        if holds(matches(asked, name.__ne__), matches(switch), equals(setup.zero_stage, 0)):
            yield Violation(
                f"data_types.grad_accum_dtype is {known(asked)}, but the model is in {name} and "
                "the ZeRO stage is 0. DeepSpeed raises a NotImplementedError during "
                "initialization.",
                "use ZeRO stage 1 or above, or remove grad_accum_dtype.",
                [*label(asked, "the accumulation dtype"), *label(switch, "the model's precision")],
                since=_BF16_NEEDS_ZERO_SINCE if is_dated else None,
            )


@rule("warning", "deepspeed")
def activation_checkpointing_unused(setup: Setup) -> Iterator[Violation]:
    """The DeepSpeed config's `activation_checkpointing` block does not turn checkpointing on.

    The block only configures `deepspeed.checkpointing.checkpoint`, which the model must call
    itself. This is reported when an option in the block is on, and the checked code makes no such
    call.
    """
    config = setup.deepspeed
    switches = [
        config.flag(f"activation_checkpointing.{name}")
        for name in ("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization")
    ]
    if setup.framework is None or not any(matches(switch) is True for switch in switches):
        return
    calls = setup.uses("deepspeed*checkpointing*", "activation_checkpoint_interval=", "megatron*")
    # A use in code that was not interpreted is most likely in a forward pass, which does run.
    if absent(calls) is True:
        yield Violation(
            "The activation_checkpointing block only configures "
            "deepspeed.checkpointing.checkpoint, which the model never calls. The block saves no "
            "memory.",
            "wrap the layers in deepspeed.checkpointing.checkpoint, or use the framework's own "
            "activation checkpointing and remove the block.",
            [*label(config["activation_checkpointing"], "the block"), config_label(setup)],
        )
