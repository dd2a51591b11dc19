"""Batch sizes and gradient accumulation."""

import math
from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Auto, Known, Unknown
from zdoctor.rules.autofix import owners
from zdoctor.rules.autofix.base import in_config
from zdoctor.rules.base import (
    Violation,
    absent,
    config_label,
    holds,
    is_lightning_deepspeed,
    known,
    label,
    present,
    rule,
)


@rule("error", "deepspeed", fixes="unsafe")
def batch_arithmetic(setup: Setup) -> Iterator[Violation | Unknown]:
    """The global batch is not the micro-batch x accumulation steps x ranks.

    DeepSpeed works out whichever of the three is missing, and refuses to start unless they then
    multiply up exactly. Under Lightning the accumulation is `accumulate_grad_batches`, and the
    micro-batch defaults to the DataLoader's. Without the number of GPUs, only a batch that fits no
    number at all is reported.
    """
    if not holds(present(setup.global_batch)) or known(setup.global_batch) < 1:
        return
    total = known(setup.global_batch)
    factors = [
        (setup.micro_batch, "samples per rank"),
        (setup.accumulation, "accumulation steps"),
        (setup.data_parallel_size, "ranks"),
    ]
    given = [(f, unit) for f, unit in factors if isinstance(f, Known) and f.value > 0]
    product = math.prod(factor.value for factor, _ in given)
    is_complete = len(given) == len(factors)
    if product == total or (total % product == 0 and not is_complete):
        yield from [factor for factor, _ in factors if isinstance(factor, Unknown)][:1]
        if any(isinstance(factor, Auto) for factor, _ in factors):
            yield Unknown('the batch settings that are "auto", which the trainer fills in')
        return

    key = "data.global_batch" if setup.framework == "zdoctor" else "train_batch_size"
    consumer = {"zdoctor": "zdoctor", "transformers": "The Trainer"}.get(
        setup.framework or "", "DeepSpeed"
    )
    sums = " x ".join(f"{factor.value} {unit}" for factor, unit in given)
    if is_complete:
        problem, fits = f"but {sums} is {product}", product
    else:
        problem, fits = (
            f"which is not a multiple of {sums}",
            max(round(total / product), 1) * product,
        )
    fix = f"set {key} to {fits}"
    if is_complete and total % (per_step := product // known(setup.accumulation)) == 0:
        setting = (
            "accumulate_grad_batches"
            if setup.framework == "lightning"
            else "gradient_accumulation_steps"
        )
        fix = f"set {setting} to {total // per_step} to keep a batch of {total}, or {fix}"
    yield Violation(
        f"{key} is {total}, {problem}. {consumer} refuses to start.",
        f"{fix}.",
        [
            *label(setup.global_batch, "the global batch"),
            *(place for factor, unit in given for place in label(factor, f"{factor.value} {unit}")),
        ],
        autofix=owners.batch(setup, total, product) if is_complete else None,
    )


@rule("error", "lightning", fixes="safe or unsafe")
def accumulation_in_config(setup: Setup) -> Iterator[Violation]:
    """Lightning refuses `gradient_accumulation_steps` in the DeepSpeed config.

    Lightning writes the key itself, from `accumulate_grad_batches`, and raises if it is already
    there, even as 1 or `"auto"`. A dictionary that an earlier strategy has used has it too.
    """
    if holds(is_lightning_deepspeed(setup), present(setup.accumulation_in_config)):
        steps = known(setup.accumulation_in_config)
        if steps == "reused":
            yield Violation(
                "An earlier fit wrote gradient_accumulation_steps into this same config "
                "dictionary, and Lightning refuses that key. It raises as this fit starts.",
                "give each strategy its own copy.deepcopy of the config.",
                label(setup.accumulation_in_config, "the second strategy", "the first"),
            )
            return
        instead = f" and set accumulate_grad_batches to {steps} on the Trainer"
        yield Violation(
            "The DeepSpeed config sets gradient_accumulation_steps, a key that Lightning keeps for "
            "itself. It raises a MisconfigurationException as fit starts.",
            f"remove the key{instead if isinstance(steps, int) and steps > 1 else ''}.",
            [
                *label(setup.accumulation_in_config, "the key"),
                (setup.config_given_at, "the config is given to Lightning here"),
            ],
            autofix=owners.accumulation_to_trainer(setup, steps),
        )


@rule("error", "deepspeed", fixes="safe")
def batch_size_missing(setup: Setup) -> Iterator[Violation]:
    """The DeepSpeed config has neither of the two batch sizes.

    Only Lightning and Fabric add one. Transformers and Accelerate fill an `"auto"`, but add no key.
    """
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu")
    is_misspelled = any("batch" in stray.name for stray in setup.stray_keys)
    if (
        (
            setup.framework in ("deepspeed", "transformers", "accelerate", "espnet")
            and setup.deepspeed.at
        )
        and not is_misspelled
        and holds(*(absent(setup.deepspeed[key]) for key in keys))
    ):
        value = (
            '"auto"'
            if setup.framework in ("transformers", "accelerate")
            else "the batch size of one GPU"
        )
        yield Violation(
            "The DeepSpeed config has no batch size. DeepSpeed raises an AssertionError as "
            "it initialises.",
            f"set train_micro_batch_size_per_gpu to {value}.",
            [(setup.deepspeed.at, "the config"), config_label(setup)],
            autofix=in_config(setup, keys[1], "auto", safe=True) if value == '"auto"' else None,
        )


@rule("warning", "deepspeed")
def loader_disagrees_with_config(setup: Setup) -> Iterator[Violation]:
    """The loop's own DataLoader gives batches of another size than the DeepSpeed config counts on.

    DeepSpeed trains on what it is given, so the global batch is not `train_batch_size`.
    """
    loader, micro, total = setup.loader, setup.micro_batch, setup.global_batch
    if (
        setup.framework == "deepspeed"
        and isinstance(loader, Known)
        and isinstance(micro, Known)
        and isinstance(total, Known)
    ):
        size = loader.value.batch_size
        if (
            isinstance(size, Known)
            and size.value != micro.value
            and not setup.mentions(r"\.(split|chunk)\(\w")
        ):
            yield Violation(
                f"The loader gives {size.value} samples to a rank, and the config counts on "
                f"{micro.value}. The global batch is not {total.value}, and nothing fails.",
                "give the loader batch_size=engine.train_micro_batch_size_per_gpu().",
                [*label(size, "what is loaded"), *label(micro, "the config's")],
            )
