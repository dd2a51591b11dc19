"""Rules for batch sizes and gradient accumulation."""

import math
from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Auto, Known, Unknown
from zdoctor.rules.autofix import conflicts
from zdoctor.rules.autofix.base import set_in_config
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
    """The global batch size is not micro-batch size x accumulation steps x ranks.

    DeepSpeed derives whichever batch setting is missing, and fails at start-up unless the product
    then matches exactly. Under Lightning, the accumulation steps come from
    `accumulate_grad_batches`, and the micro-batch size defaults to the DataLoader's batch size. If
    the number of GPUs is unknown, only a batch size that is wrong for every number of GPUs is
    reported.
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
            yield Unknown('the values that the trainer fills in for the "auto" batch settings')
        return

    key = "data.global_batch" if setup.framework == "zdoctor" else "train_batch_size"
    consumer = {"zdoctor": "zdoctor", "transformers": "The Trainer"}.get(
        setup.framework or "", "DeepSpeed"
    )
    formula = " x ".join(f"{factor.value} {unit}" for factor, unit in given)
    if is_complete:
        problem, valid_total = f"but {formula} is {product}", product
    else:
        problem, valid_total = (
            f"which is not a multiple of {formula}",
            max(round(total / product), 1) * product,
        )
    fix = f"set {key} to {valid_total}"
    if is_complete and total % (per_step := product // known(setup.accumulation)) == 0:
        setting = (
            "accumulate_grad_batches"
            if setup.framework == "lightning"
            else "gradient_accumulation_steps"
        )
        fix = f"set {setting} to {total // per_step} to keep a batch of {total}, or {fix}"
    yield Violation(
        f"{key} is {total}, {problem}. {consumer} rejects this at start-up.",
        f"{fix}.",
        [
            *label(setup.global_batch, "the global batch size"),
            *(each for factor, unit in given for each in label(factor, f"{factor.value} {unit}")),
        ],
        autofix=conflicts.fix_batch_size(setup, total, product) if is_complete else None,
    )


@rule("error", "lightning", fixes="safe or unsafe")
def accumulation_in_config(setup: Setup) -> Iterator[Violation]:
    """Lightning rejects `gradient_accumulation_steps` in the DeepSpeed config.

    Lightning sets that key itself, from `accumulate_grad_batches`, and raises if it is already
    present, even as 1 or `"auto"`. Lightning writes the key into the config dictionary that it is
    given, so reusing that dictionary for a second strategy raises too.
    """
    if holds(is_lightning_deepspeed(setup), present(setup.accumulation_in_config)):
        steps = known(setup.accumulation_in_config)
        if steps == "reused":
            yield Violation(
                "An earlier fit wrote gradient_accumulation_steps into this DeepSpeed config "
                "dictionary, and Lightning rejects a config that has that key. It raises when "
                "this fit starts.",
                "give each strategy its own copy.deepcopy of the config.",
                label(setup.accumulation_in_config, "the second strategy", "the first strategy"),
            )
            return
        instead = f" and set accumulate_grad_batches to {steps} on the Trainer"
        yield Violation(
            "The DeepSpeed config sets gradient_accumulation_steps, which Lightning sets itself "
            "from accumulate_grad_batches. Lightning raises a MisconfigurationException when fit "
            "starts.",
            f"remove the key{instead if isinstance(steps, int) and steps > 1 else ''}.",
            [
                *label(setup.accumulation_in_config, "the key"),
                (setup.config_given_at, "the config is given to Lightning here"),
            ],
            autofix=conflicts.accumulation_to_trainer(setup, steps),
        )


@rule("error", "deepspeed", fixes="safe")
def batch_size_missing(setup: Setup) -> Iterator[Violation]:
    """The DeepSpeed config has neither `train_batch_size` nor `train_micro_batch_size_per_gpu`.

    DeepSpeed needs at least one of them, and only Lightning and Fabric add one. Transformers and
    Accelerate fill in a key that is `"auto"`, but do not add a missing key. Accelerate by itself
    computes an `"auto"` `train_batch_size` from the other key, so it needs that one too.
    """
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu")
    is_computed = any(f.key == keys[0] and isinstance(f.written, Auto) for f in setup.fills)
    if is_computed and setup.framework != "accelerate":
        return
    is_misspelled = any("batch" in unknown.name for unknown in setup.stray_keys)
    if (
        (
            setup.framework in ("deepspeed", "transformers", "accelerate", "espnet")
            and setup.deepspeed.at
        )
        and not is_misspelled
        and holds(*(absent(setup.deepspeed[key]) for key in keys[is_computed:]))
    ):
        value = (
            '"auto"'
            if setup.framework in ("transformers", "accelerate")
            else "the batch size per GPU"
        )
        yield Violation(
            f'{keys[0]} is "auto", but the DeepSpeed config has no {keys[1]} to compute it from. '
            "accelerator.prepare raises a ValueError."
            if is_computed
            else "The DeepSpeed config has no batch size. DeepSpeed raises an AssertionError "
            "during initialization.",
            f"set train_micro_batch_size_per_gpu to {value}.",
            [(setup.deepspeed.at, "the DeepSpeed config"), config_label(setup)],
            autofix=set_in_config(setup, keys[1], "auto", safe=True) if value == '"auto"' else None,
        )


@rule("warning", "deepspeed")
def loader_disagrees_with_config(setup: Setup) -> Iterator[Violation]:
    """The DataLoader's batch size differs from the micro-batch size in the DeepSpeed config.

    DeepSpeed trains on whatever batches the loop gives it, so the real global batch size is not
    `train_batch_size`.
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
            and not any("batch" in call.marks for call in setup.calls("*split", "chunk"))
        ):
            yield Violation(
                f"The DataLoader's batch_size is {size.value}, but the DeepSpeed config expects "
                f"{micro.value} samples per rank. The job silently trains with a global batch "
                f"size other than the configured {total.value}.",
                "pass batch_size=engine.train_micro_batch_size_per_gpu() to the DataLoader.",
                [
                    *label(size, "the DataLoader's batch size"),
                    *label(micro, "the DeepSpeed config's micro-batch size"),
                ],
            )
