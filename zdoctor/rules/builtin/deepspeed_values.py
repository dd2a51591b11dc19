"""Values in a DeepSpeed config that do not mean what they seem to."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Auto, Known
from zdoctor.rules.autofix.base import change, drop, in_config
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
)

_ONLY_REPORT = ("wall_clock_breakdown", "memory_breakdown", "dump_state")
_SWITCHES = (
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "prescale_gradients"),
    *(*_ONLY_REPORT, "dataloader_drop_last", "disable_allgather"),
)
_DECIDE_TRAINING = ("fp16.enabled", "bf16.enabled", "bfloat16.enabled", "zero_optimization.stage")
_FILLERS = {"transformers": "The Trainer", "accelerate": "Accelerate"}


@rule("error", "deepspeed", fixes="safe")
def auto_not_filled(setup: Setup) -> Iterator[Violation]:
    """Nothing fills in an `"auto"` in the DeepSpeed config.

    Only Transformers and Accelerate do that, and only for the keys that they know; they raise on
    any other. Under plain DeepSpeed, Lightning or ESPnet, an `"auto"` stage or precision falls back
    to stage 0 and fp32 without a word, and an `"auto"` rate or clipping crashes. A bucket size
    falls back to a usable default, and is not reported there.
    """
    for key, value in setup.deepspeed.values.items():
        if not isinstance(value, Auto) or setup.framework is None:
            continue
        fix = f"give {key} a value."
        if filler := _FILLERS.get(setup.framework):
            effect = f"{filler} has nothing to fill it from here, and raises a ValueError."
        elif key in _DECIDE_TRAINING:
            outcome = "ZeRO stays off" if key.endswith("stage") else "that precision stays off"
            effect = (
                f"Only Hugging Face fills that in. Here it is dropped without a word, so {outcome}."
            )
            if key != _DECIDE_TRAINING[-1] and setup.framework == "lightning":
                continue
        elif key == "gradient_clipping" or key.startswith(
            ("optimizer.params.", "scheduler.params.")
        ):
            effect = (
                "Only Hugging Face fills that in. Here DeepSpeed gets the text, and raises a "
                "TypeError."
            )
        else:
            continue
        # Lightning writes gradient_clip_val into a config that has no clipping.
        is_trainers = (setup.framework, key) == ("lightning", "gradient_clipping")
        yield Violation(
            f'{key} is "auto". {effect}',
            fix,
            [(value.at, "the value"), config_label(setup)],
            autofix=drop(value, key, safe=True) if is_trainers else None,
        )


@rule("error", "deepspeed", fixes="safe or unsafe")
def quoted_boolean(setup: Setup) -> Iterator[Violation]:
    """A top-level switch is the text `"false"`, which counts as true.

    DeepSpeed converts text only inside the sections that it validates, such as `fp16`. Python's
    `False` in an Hjson file is text as well.
    """
    for key in _SWITCHES:
        value = setup.deepspeed[key]
        if (
            isinstance(value, Known)
            and isinstance(value.value, str)
            and value.value.strip(" ,").lower() in ("false", "no", "off", "0")
        ):
            yield Violation(
                f"{key} is the text {value.value!r}. DeepSpeed takes any text as true, so the "
                "switch is on.",
                "write false, without quotes.",
                label(value, "the value"),
                autofix=change(value, key, False, safe=key in _ONLY_REPORT),
            )


@rule("warning", "deepspeed", fixes="unsafe")
def precision_not_enabled(setup: Setup) -> Iterator[Violation]:
    """An `fp16` or `bf16` block has no `enabled`, and so does nothing."""
    config, switch = setup.deepspeed, "auto" if setup.framework in _FILLERS else True
    for name, other in (("fp16", setup.bf16), ("bf16", setup.fp16)):
        if (
            holds(present(config[name]), absent(config[f"{name}.enabled"]))
            and matches(other) is False
            and setup.framework != "espnet"
            and hasattr(known(config[name]), "names")
        ):
            yield Violation(
                f'The {name} block has no "enabled", which defaults to false. The job trains in '
                "fp32.",
                f'add "enabled": true to {name}, or remove the block.',
                label(config[name], "the block"),
                autofix=in_config(setup, f"{name}.enabled", switch),
            )


@rule("error", "deepspeed")
def accumulation_dtype_needs_zero(setup: Setup) -> Iterator[Violation]:
    """Without ZeRO, gradients must be accumulated in the model's own precision."""
    asked = setup.deepspeed.text("data_types.grad_accum_dtype")
    for name, switch in (("fp16", setup.fp16), ("bf16", setup.bf16)):
        if holds(matches(asked, name.__ne__), matches(switch), equals(setup.zero_stage, 0)):
            yield Violation(
                f"grad_accum_dtype is {known(asked)} for a model in {name}, at ZeRO stage 0. "
                "DeepSpeed raises a NotImplementedError as it initialises.",
                "use ZeRO stage 1 or above, or remove grad_accum_dtype.",
                [*label(asked, "the accumulation"), *label(switch, "the model's precision")],
            )


@rule("warning", "deepspeed")
def activation_checkpointing_unused(setup: Setup) -> Iterator[Violation]:
    """The config's `activation_checkpointing` block recomputes nothing by itself.

    It only tunes calls of `deepspeed.checkpointing.checkpoint`, which the model must make. It is
    reported where a switch in it is on, and the script that we see makes no such call.
    """
    config = setup.deepspeed
    switches = [
        config.flag(f"activation_checkpointing.{name}")
        for name in ("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization")
    ]
    if setup.framework is None or not any(matches(switch) is True for switch in switches):
        return
    if not setup.mentions(
        r"deepspeed\.checkpointing|activation_checkpointing\b.*import|import.*\bcheckpointing|"
        r"activation_checkpoint_interval|megatron"
    ):
        yield Violation(
            "The activation_checkpointing block takes effect only in calls of "
            "deepspeed.checkpointing.checkpoint, and the model makes none. The block saves no "
            "memory.",
            "wrap the layers in deepspeed.checkpointing.checkpoint, or use the framework's own "
            "checkpointing and remove the block.",
            [*label(config["activation_checkpointing"], "the block"), config_label(setup)],
        )
