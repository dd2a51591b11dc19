"""ESPnet, whose DeepSpeed trainer takes most of its settings from the JSON alone."""

from collections.abc import Iterator

from zdoctor.facts import facts
from zdoctor.model.autofix import autofix, move, put
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, Value, or_default
from zdoctor.rules.autofix.base import drop, in_config, place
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

# Each option of the YAML that DeepSpeed's trainer never sees, and the key that stands for it.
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


def _fixed_batch(setup: Setup) -> Value[int]:
    is_fixed = (
        matches(setup.arguments.text("batch_type"), ("sorted", "unsorted").__contains__) is True
    )
    return setup.arguments.integer("batch_size") if is_fixed else Absent()


@rule("warning", "espnet", fixes="unsafe")
def espnet_option_ignored(setup: Setup) -> Iterator[Violation]:
    """DeepSpeed ignores the YAML's optimizer, scheduler, accumulation, clipping and patience.

    An option that agrees with the JSON is not reported.
    """
    for name, key in _IGNORED.items() if _uses_deepspeed(setup) and setup.deepspeed.at else ():
        asked, used = setup.arguments[name], setup.deepspeed[key] if key else Absent()
        if name == "accum_grad":
            used = or_default(used, 1)
        if not isinstance(asked, Known) or not isinstance(used, Known | Absent):
            continue
        if isinstance(used, Known) and _agree(asked.value, used.value):
            continue
        is_copied = name in ("accum_grad", "grad_clip") and absent(setup.deepspeed[key]) is True
        yield Violation(
            f"{name} is {asked.value}, but ESPnet's DeepSpeed trainer never reads it"
            + (f": the job uses {used.value}." if isinstance(used, Known) else "."),
            f"set {key} in the DeepSpeed JSON, and remove this."
            if key
            else "remove it; there is no early stopping under DeepSpeed.",
            [*label(asked, "ignored"), *label(used, "used")],
            autofix=in_config(setup, key, asked.value) if is_copied else None,
        )


def _agree(one: object, other: object) -> bool:
    try:
        return float(str(one)) == float(str(other))
    except ValueError:
        return str(one).lower().rstrip("w") == str(other).lower().rstrip("w")


@rule("warning", "espnet")
def espnet_batch_conflict(setup: Setup) -> Iterator[Violation]:
    """The JSON's batch size is not the YAML's, and it is the YAML's that is loaded."""
    loaded = _fixed_batch(setup)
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
        meant = stated.value / known(steps) if is_total else stated.value * known(ranks)
        is_derived = (
            is_total
            and isinstance(setup.micro_batch, Known)
            and absent(setup.deepspeed["gradient_accumulation_steps"]) is True
        )
        if meant != loaded.value and not is_derived:
            yield Violation(
                f"The DeepSpeed JSON counts on {meant:g} samples in each batch of all ranks, but "
                f"ESPnet loads the YAML's {loaded.value}. The job trains on {loaded.value}, and "
                "nothing fails.",
                "make the two agree; batch_size in the YAML is the total over the ranks.",
                [*label(stated, "has no effect"), *label(loaded, "what is loaded")],
            )


@rule("warning", "espnet")
def espnet_deepspeed_on_one_process(setup: Setup) -> Iterator[Violation]:
    """With one process, ESPnet falls back to its normal trainer, and the JSON is unused."""
    if (
        setup.framework == "espnet"
        and on(setup, "deepspeed") is True
        and equals(setup.is_distributed, False) is True
    ):
        yield Violation(
            "use_deepspeed is on, but the job has one process. ESPnet switches to its normal "
            "trainer and the YAML's optimizer, with only a log line.",
            "run on more than one GPU, or turn use_deepspeed off.",
            [
                *label(setup.engine, "has no effect"),
                *label(setup.data_parallel_size, "one process"),
            ],
        )


@rule("error", "espnet", fixes="safe")
def espnet_input_dtype(setup: Setup) -> Iterator[Violation]:
    """ESPnet casts its inputs by which precision block is there, not by which is enabled."""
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
        unused = drop(setup.deepspeed[block], block, safe=True) if is_off else None
        respelt = move(place(setup.deepspeed["bfloat16"]), "bfloat16", "bf16")
        yield Violation(
            f"ESPnet casts the inputs to {block}, going by the blocks in the JSON, while the "
            f"weights are in {weights}. The first forward pass raises.",
            'keep only the block that is enabled, and spell it "bf16" or "fp16".',
            [
                *label(setup.deepspeed[block], "decides the inputs"),
                *label(setup.deepspeed["bfloat16"], "not seen by ESPnet"),
                config_label(setup),
            ],
            autofix=unused or autofix("rename bfloat16 to bf16", respelt, safe=True),
        )


@rule("error", "espnet")
def espnet_config_missing(setup: Setup) -> Iterator[Violation]:
    """`use_deepspeed` is on without a `deepspeed_config`."""
    if _uses_deepspeed(setup) and holds(absent(setup.arguments["deepspeed_config"])):
        yield Violation(
            "use_deepspeed is on, and no deepspeed_config is given. ESPnet raises a TypeError "
            "once the model is built.",
            "name a DeepSpeed JSON in deepspeed_config.",
            label(setup.engine, "on"),
            "error" if setup.launcher else "warning",
        )


@rule("error", "espnet")
def espnet_task_has_own_trainer(setup: Setup) -> Iterator[Violation]:
    """The GAN, language-identification and unsupervised tasks refuse DeepSpeed."""
    task = setup.trait("espnet-task")
    if (
        isinstance(task, Known)
        and task.value in facts("espnet")["own_trainer"]
        and _uses_deepspeed(setup)
    ):
        yield Violation(
            f"The task {task.value} has a trainer of its own. ESPnet raises a ValueError under "
            "DeepSpeed.",
            "turn use_deepspeed off.",
            [*label(setup.engine, "on"), *label(task, "the task")],
        )


@rule("warning", "espnet")
def espnet_thread_count_unset(setup: Setup) -> Iterator[Violation]:
    """ESPnet's DeepSpeed start-up reads `OMP_NUM_THREADS`, and raises if it is not set."""
    if (
        setup.launcher
        and _uses_deepspeed(setup)
        and holds(absent(setup.launcher.environment["OMP_NUM_THREADS"]))
    ):
        yield Violation(
            "The script does not export OMP_NUM_THREADS. Unless the calling shell does, ESPnet "
            "raises a KeyError as it starts DeepSpeed.",
            "export OMP_NUM_THREADS=8.",
            [(setup.launcher.at, "the command"), *label(setup.engine, "DeepSpeed is on")],
        )


@rule("error", "espnet")
def espnet_averaging_under_zero3(setup: Setup) -> Iterator[Violation]:
    """At stage 3, averaging the best models reads a file that is never written."""
    kept = or_default(setup.arguments["keep_nbest_models"], 10)
    epochs = or_default(setup.arguments.integer("max_epoch"), 40)
    if (
        _uses_deepspeed(setup)
        and equals(setup.zero_stage, 3) is True
        and isinstance(kept, Known)
        and isinstance(epochs, Known)
    ):
        counts = kept.value if isinstance(kept.value, list) else [kept.value]
        if any(isinstance(count, int) and 1 < count <= epochs.value for count in counts):
            yield Violation(
                "After the last epoch ESPnet averages the best models from "
                "mp_rank_00_model_states.pt, which stage 3 does not write. It raises a "
                "FileNotFoundError.",
                "use stage 2 or below.",
                [*label(setup.zero_stage, "stage 3"), *label(kept, "the averaging")],
            )


@rule("error", "espnet")
def espnet_batch_below_ranks(setup: Setup) -> Iterator[Violation]:
    """ESPnet splits each batch among the ranks, so it cannot be smaller than their number."""
    size, ranks = _fixed_batch(setup), setup.data_parallel_size
    if (
        setup.framework == "espnet"
        and isinstance(size, Known)
        and holds(matches(ranks, size.value.__lt__))
    ):
        yield Violation(
            f"batch_size is {size.value} for {known(ranks)} ranks. ESPnet raises a RuntimeError "
            "as it builds the loader.",
            "raise batch_size; it is the total over the ranks.",
            [*label(size, "the batch"), *label(ranks, "the ranks")],
        )


@rule("error", "espnet")
def espnet_tf32_with_amp(setup: Setup) -> Iterator[Violation]:
    """`use_tf32` and `use_amp` are both on."""
    tf32, amp = setup.arguments.flag("use_tf32"), setup.arguments.flag("use_amp")
    if setup.framework == "espnet" and holds(matches(tf32), matches(amp)):
        yield Violation(
            "use_tf32 and use_amp are both on. ESPnet raises an AssertionError at start-up.",
            "keep one.",
            [*label(tf32, "on"), *label(amp, "on")],
        )


@rule("error", "espnet", fixes="safe")
def espnet_skipped_layers_under_ddp(setup: Setup) -> Iterator[Violation]:
    """Layer drop leaves parameters out of a step, which DDP takes only with `unused_parameters`."""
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
                f"{key} skips whole layers at random, and DDP expects a gradient for each. It "
                "raises a RuntimeError at the first step that skips one.",
                "set unused_parameters to true.",
                [*label(rate, "layers are skipped"), *label(allows, "not allowed for")],
                autofix=autofix(
                    "set unused_parameters to true",
                    put(setup.at, "unused_parameters", True),
                    safe=True,
                ),
            )
