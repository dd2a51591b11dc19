"""Rules for ESPnet, whose DeepSpeed trainer reads most settings only from the DeepSpeed JSON."""

from collections.abc import Iterator

from zdoctor.facts import facts
from zdoctor.model import run_length
from zdoctor.model.autofix import autofix, move, put
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, Value, or_default
from zdoctor.rules.autofix.base import location_of, remove_key, set_in_config
from zdoctor.rules.base import (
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

# The ESPnet options that its DeepSpeed trainer ignores, each with its key in the DeepSpeed JSON.
_IGNORED = {
    "optim_conf.lr": "optimizer.params.lr",
    "optim": "optimizer.type",
    "scheduler": "scheduler.type",
    "accum_grad": "gradient_accumulation_steps",
    "grad_clip": "gradient_clipping",
    "patience": "",
}


def _uses_deepspeed(setup: Setup) -> bool:
    return setup.framework == "espnet" and holds(
        on(setup, "deepspeed"), matches(setup.is_distributed)
    )


def _fixed_batch_size(setup: Setup) -> Value[int]:
    """Return the YAML's `batch_size`, if the batch type uses a fixed number of samples."""
    is_fixed = (
        matches(setup.arguments.text("batch_type"), ("sorted", "unsorted").__contains__) is True
    )
    return setup.arguments.integer("batch_size") if is_fixed else Absent()


@rule("warning", "espnet", fixes="unsafe")
def espnet_option_ignored(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, ESPnet ignores the optimization settings in its YAML config.

    The optimizer, learning rate, scheduler, gradient accumulation and clipping come from the
    DeepSpeed JSON, and `patience` has no effect. An option that agrees with the JSON is not
    reported.
    """
    for name, key in _IGNORED.items() if _uses_deepspeed(setup) and setup.deepspeed.at else ():
        asked, used = setup.arguments[name], setup.deepspeed[key] if key else Absent()
        if name == "accum_grad":
            used = or_default(used, 1)
        if not isinstance(asked, Known) or not isinstance(used, Known | Absent):
            continue
        if isinstance(used, Known) and _values_agree(asked.value, used.value):
            continue
        can_copy_to_json = (
            name in ("accum_grad", "grad_clip") and absent(setup.deepspeed[key]) is True
        )
        yield Violation(
            f"{name} is {asked.value} in the ESPnet config, but ESPnet's DeepSpeed trainer never "
            "reads it"
            + (
                f". The job uses DeepSpeed's {key}, which is {used.value}."
                if isinstance(used, Known)
                else "."
            ),
            f"set {key} in the DeepSpeed JSON, and remove {name} from the ESPnet config."
            if key
            else f"remove {name}; ESPnet has no early stopping under DeepSpeed.",
            [*label(asked, "the ignored value"), *label(used, "the value that is used")],
            autofix=set_in_config(setup, key, asked.value) if can_copy_to_json else None,
        )


def _values_agree(one: object, other: object) -> bool:
    """Compare two settings as numbers, or else as names, counting Adam and AdamW as the same."""
    try:
        return float(str(one)) == float(str(other))
    except ValueError:
        return str(one).lower().rstrip("w") == str(other).lower().rstrip("w")


@rule("warning", "espnet")
def espnet_batch_conflict(setup: Setup) -> Iterator[Violation]:
    """The batch size in the DeepSpeed JSON differs from `batch_size` in the ESPnet config.

    ESPnet builds its batches from its own `batch_size`, which is the total over all ranks. The size
    in the JSON does not change what is loaded.
    """
    loaded = _fixed_batch_size(setup)
    if not (isinstance(loaded, Known) and _uses_deepspeed(setup)):
        return
    steps, ranks = (
        or_default(
            setup.accumulation if setup.accumulation != setup.asked_accumulation else Absent(), 1
        ),
        setup.data_parallel_size,
    )
    stated, is_total = setup.global_batch, True
    if not isinstance(stated, Known):
        stated, is_total = setup.micro_batch, False
    if isinstance(stated, Known) and holds(present(steps if is_total else ranks)):
        implied = stated.value / known(steps) if is_total else stated.value * known(ranks)
        is_derived = (
            is_total
            and isinstance(setup.micro_batch, Known)
            and absent(setup.deepspeed["gradient_accumulation_steps"]) is True
        )
        if implied != loaded.value and not is_derived:
            yield Violation(
                f"The DeepSpeed JSON implies {implied:g} samples per batch over all ranks, but "
                f"batch_size is {loaded.value} in the ESPnet config. The job silently trains on "
                f"batches of {loaded.value}.",
                "make the two agree; batch_size in the ESPnet config is the total over all ranks.",
                [
                    *label(stated, "the DeepSpeed JSON's batch size"),
                    *label(loaded, "ESPnet's batch size"),
                ],
            )


@rule("warning", "espnet")
def espnet_deepspeed_on_one_process(setup: Setup) -> Iterator[Violation]:
    """With a single process, ESPnet falls back to its default trainer and does not use DeepSpeed.

    The DeepSpeed JSON is ignored, and the optimizer comes from the ESPnet config.
    """
    if (
        setup.framework == "espnet"
        and on(setup, "deepspeed") is True
        and equals(setup.is_distributed, False) is True
    ):
        yield Violation(
            "use_deepspeed is on, but the job has only one process. ESPnet falls back to its "
            "default trainer and the optimizer in the ESPnet config, and only logs the change.",
            "run on more than one GPU, or turn use_deepspeed off.",
            [
                *label(setup.engine, "the ignored setting"),
                *label(setup.data_parallel_size, "the number of processes"),
            ],
        )


@rule("error", "espnet", fixes="safe")
def espnet_input_dtype(setup: Setup) -> Iterator[Violation]:
    """ESPnet casts the inputs to a different dtype than DeepSpeed uses for the weights.

    ESPnet picks the input dtype by whether the DeepSpeed JSON has a `bf16` or `fp16` block, even a
    disabled one, and does not recognize the spelling `bfloat16`. DeepSpeed uses the block that is
    enabled.
    """
    if not (_uses_deepspeed(setup) and setup.deepspeed.at):
        return
    block = next(
        (name for name in ("bf16", "fp16") if present(setup.deepspeed[name]) is True), "fp32"
    )
    weights = (
        "bf16" if matches(setup.bf16) is True else "fp16" if matches(setup.fp16) is True else "fp32"
    )
    if block != weights:
        is_off = equals(setup.deepspeed.flag(f"{block}.enabled"), False) is True
        unused = remove_key(setup.deepspeed[block], block, safe=True) if is_off else None
        rename = move(location_of(setup.deepspeed["bfloat16"]), "bfloat16", "bf16")
        yield Violation(
            f"ESPnet casts the inputs to {block}, based on which precision blocks the DeepSpeed "
            f"JSON contains, but the weights are in {weights}. The first forward pass raises.",
            'keep only the precision block that is enabled, and name it "bf16" or "fp16".',
            [
                *label(setup.deepspeed[block], "the block that sets the input dtype"),
                *label(setup.deepspeed["bfloat16"], "the block that ESPnet does not recognize"),
                config_label(setup),
            ],
            autofix=unused or autofix("rename bfloat16 to bf16", rename, safe=True),
        )


@rule("error", "espnet")
def espnet_config_missing(setup: Setup) -> Iterator[Violation]:
    """ESPnet's `use_deepspeed` is on, but `deepspeed_config` is not set."""
    if _uses_deepspeed(setup) and holds(absent(setup.arguments["deepspeed_config"])):
        yield Violation(
            "use_deepspeed is on, but deepspeed_config is not set. ESPnet raises a TypeError "
            "after the model is built.",
            "set deepspeed_config to the path of a DeepSpeed JSON.",
            label(setup.engine, "the use_deepspeed setting"),
            "error" if setup.launcher else "warning",
        )


@rule("error", "espnet")
def espnet_task_has_own_trainer(setup: Setup) -> Iterator[Violation]:
    """ESPnet's GAN, language identification and unsupervised tasks do not support DeepSpeed.

    These tasks have their own trainers, and `use_deepspeed` works only with the default trainer.
    """
    task = setup.trait("espnet-task")
    if (
        isinstance(task, Known)
        and task.value in facts("espnet")["own_trainer"]
        and _uses_deepspeed(setup)
    ):
        yield Violation(
            f"The task {task.value} has its own trainer, which does not support DeepSpeed. ESPnet "
            "raises a ValueError.",
            "turn use_deepspeed off.",
            [*label(setup.engine, "the use_deepspeed setting"), *label(task, "the task")],
        )


@rule("warning", "espnet")
def espnet_thread_count_unset(setup: Setup) -> Iterator[Violation]:
    """ESPnet raises while it initializes DeepSpeed if `OMP_NUM_THREADS` is not set.

    This is only a warning, because the shell that starts the script may export the variable.
    """
    if (
        setup.launcher
        and _uses_deepspeed(setup)
        and holds(absent(setup.launcher.environment["OMP_NUM_THREADS"]))
    ):
        yield Violation(
            "The script does not export OMP_NUM_THREADS. Unless the calling shell does, ESPnet "
            "raises a KeyError while it initializes DeepSpeed.",
            "export OMP_NUM_THREADS=8.",
            [(setup.launcher.at, "the launch command"), *label(setup.engine, "DeepSpeed is on")],
        )


@rule("error", "espnet")
def espnet_averaging_under_zero3(setup: Setup) -> Iterator[Violation]:
    """At ZeRO stage 3, ESPnet fails to average the best checkpoints after the last epoch.

    The averaging reads `mp_rank_00_model_states.pt`, which stage 3 does not write.
    """
    kept = or_default(setup.arguments["keep_nbest_models"], 10)
    epochs = run_length.espnet_epochs(setup)
    if (
        _uses_deepspeed(setup)
        and equals(setup.zero_stage, 3) is True
        and isinstance(kept, Known)
        and isinstance(epochs, Known)
    ):
        counts = kept.value if isinstance(kept.value, list) else [kept.value]
        if any(isinstance(count, int) and 1 < count <= epochs.value for count in counts):
            yield Violation(
                "After the last epoch, ESPnet averages the best checkpoints by reading "
                "mp_rank_00_model_states.pt, which ZeRO stage 3 does not write. It raises a "
                "FileNotFoundError.",
                "use ZeRO stage 2 or below.",
                [
                    *label(setup.zero_stage, "ZeRO stage 3"),
                    *label(kept, "the number of checkpoints to average"),
                ],
            )


@rule("error", "espnet")
def espnet_batch_below_ranks(setup: Setup) -> Iterator[Violation]:
    """ESPnet's `batch_size` is smaller than the number of ranks.

    ESPnet splits each batch across the ranks, and needs at least one sample for each.
    """
    size, ranks = _fixed_batch_size(setup), setup.data_parallel_size
    if (
        setup.framework == "espnet"
        and isinstance(size, Known)
        and holds(matches(ranks, size.value.__lt__))
    ):
        yield Violation(
            f"batch_size is {size.value} in the ESPnet config, but each batch is split across "
            f"{known(ranks)} ranks. ESPnet raises a RuntimeError when it builds the loader.",
            "increase batch_size; it is the total over all ranks.",
            [*label(size, "the batch size"), *label(ranks, "the number of ranks")],
        )


@rule("error", "espnet")
def espnet_tf32_with_amp(setup: Setup) -> Iterator[Violation]:
    """ESPnet does not allow `use_tf32` and `use_amp` to be on together."""
    tf32, amp = setup.arguments.flag("use_tf32"), setup.arguments.flag("use_amp")
    if setup.framework == "espnet" and holds(matches(tf32), matches(amp)):
        yield Violation(
            "use_tf32 and use_amp are both on. ESPnet raises an AssertionError at start-up.",
            "turn off either use_tf32 or use_amp.",
            [*label(tf32, "use_tf32"), *label(amp, "use_amp")],
        )


@rule("error", "espnet", fixes="safe")
def espnet_skipped_layers_under_ddp(setup: Setup) -> Iterator[Violation]:
    """An ESPnet model uses layer drop under DDP, but `unused_parameters` is off.

    `layer_drop_rate` and `stochastic_depth_rate` skip layers at random. A skipped layer gets no
    gradient, which DDP accepts only with `unused_parameters: true`.
    """
    allows = or_default(setup.arguments.flag("unused_parameters"), False)
    for key in setup.arguments if setup.framework == "espnet" else ():
        rate = setup.arguments.number(key)
        if (
            key.endswith((".layer_drop_rate", ".stochastic_depth_rate"))
            and matches(rate) is True
            and holds(
                on(setup, "ddp"),
                equals(allows, False),
                matches(setup.data_parallel_size, lambda ranks: ranks > 1),
            )
        ):
            yield Violation(
                f"{key} skips whole layers at random, but DDP expects a gradient for every "
                "parameter. It raises a RuntimeError the first time that a layer is skipped.",
                "set unused_parameters to true.",
                [
                    *label(rate, "the layer drop rate"),
                    *label(allows, "the unused_parameters setting"),
                ],
                autofix=autofix(
                    "set unused_parameters to true",
                    put(setup.at, "unused_parameters", True),
                    safe=True,
                ),
            )
