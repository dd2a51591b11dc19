"""Reads a `Job` from a `Setup`, as each framework would configure it."""

from __future__ import annotations

import re
from typing import NamedTuple

from zdoctor.memory import optimizers
from zdoctor.memory.job import Job, Saving
from zdoctor.memory.reading import engines, models
from zdoctor.memory.reading.guesses import Guess, Guesses, version_at_least
from zdoctor.model import effective, run_length
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Auto, Known, Value, all_equal, first_set, known_or

GPUS_PER_NODE = 8
_PARALLEL_SIZE = re.compile(
    r"(tp|(?<![a-z])[cs]p|(tensor|context|sequence|pipeline|expert)_(model_)?parallel)_(size|degree)$"
)
_OPTIONS = ("momentum", "fused")
_PAIRED_TRAINERS = ("DPOTrainer", "RewardTrainer", "ORPOTrainer", "CPOTrainer")
_TRAINERS_WITH_REFERENCE = ("DPOTrainer", "KTOTrainer", "BCOTrainer")
# The first version of TRL in which a trainer never holds the logits of a whole batch.
_FUSED_LOSS_FROM = {"SFTTrainer": "1.7", "DPOTrainer": "1.14"}
_FUSED_LOSS_SWITCHES = (
    *("use_liger_kernel", "use_liger", "enable_liger_kernel"),
    *("liger_fused_linear_cross_entropy", "cut_cross_entropy"),
)


class Reading(NamedTuple):
    """A job, and what had to be guessed of it, by the field of `Job`."""

    job: Job
    guesses: dict[str, Guess]


def read_job(setup: Setup) -> Reading:
    guesses, values = Guesses(), effective.likely_values(setup)
    if setup.framework == "zdoctor":
        values = effective.describe(setup).values
    trainer = trainer_of(setup)
    is_alone = known_or(setup.engine, "") == "other" or not known_or(setup.is_distributed, True)
    gpus = setup.data_parallel_size
    count = known_or(gpus, 1) if is_alone else guesses.take("gpus", gpus, 2, "The number of GPUs")
    job = Job(
        framework=setup.framework or ("deepspeed" if setup.deepspeed.at else "accelerate"),
        gpus=count,
        gpus_per_node=_gpus_per_node(setup, count),
        precision=_precision(setup, values["precision"], guesses),
        optimizer=_optimizer(setup, guesses),
        micro_batch=guesses.count("micro_batch", _micro_batch(setup, values), "The micro-batch"),
        accumulation=guesses.count("accumulation", values["accumulation"], "The accumulation"),
        sequences_per_sample=1 + (trainer in _PAIRED_TRAINERS),
        evaluation_batch=_evaluation_batch(setup),
        fuses_loss=_fuses_loss(setup, trainer),
        keeps_outputs=setup.framework not in ("transformers", "lightning", "zdoctor"),
        has_expandable_segments=_has_expandable_segments(setup),
        saves_with_dcp=bool(setup.calls("torch.distributed.checkpoint.*save")),
        saving=_saving(setup),
    )
    job = engines.with_engine(models.with_model(job, setup, guesses), setup, guesses)
    # With an adapter, TRL turns it off to get the reference model's answers.
    has_reference = trainer in _TRAINERS_WITH_REFERENCE and not (
        job.adapter or known_or(setup.arguments.flag("precompute_ref_log_probs"), False)
    )
    return Reading(job._replace(has_reference_model=has_reference), guesses)


def trainer_of(setup: Setup) -> str:
    """Return the name of the job's TRL trainer, or "" if it has none."""
    name: str = known_or(setup.trainer_class, "")
    return name.rpartition(".")[2] if name.startswith("trl.") else ""


def splits_model_otherwise(setup: Setup) -> bool:
    """Return whether the job may use tensor, pipeline, expert or sequence parallelism."""
    sources = [setup.arguments, setup.strategy_arguments, setup.deepspeed]
    sources += [setup.launcher.options] if setup.launcher else []
    sources += [call.arguments for call in setup.calls("ParallelismConfig")]
    sizes = (source[key] for source in sources for key in source if _PARALLEL_SIZE.search(key))
    if any(str(known_or(size, 1)) not in ("0", "1", "auto") for size in sizes):
        return True
    traits = (setup.trait("pipeline"), setup.trait("moe"))
    used = setup.uses("parallelize_module", "context_parallel", "tp_plan=", "mpu=", "pipelining.*")
    # A device map that is not one device spreads the layers of a single process over all GPUs.
    is_spread = str(known_or(setup.trait("device-map"), "")) in ("auto", "balanced", "sequential")
    return is_spread or any(isinstance(each, Known) for each in (*traits, used))


def _gpus_per_node(setup: Setup, gpus: int) -> int:
    launcher = setup.launcher
    allocation = launcher and launcher.allocation
    stated = [setup.devices, *([launcher.ranks_per_node] if launcher else [])]
    stated += [allocation.gpus_per_node] if allocation else []
    nodes = known_or(first_set(setup.nodes, *[allocation.nodes] if allocation else []), 1)
    if nodes == 1:
        is_one_node = any(known_or(each, 0) == gpus for each in stated)
        return gpus if is_one_node else min(gpus, GPUS_PER_NODE)
    return min(gpus, max(known_or(each, 0) for each in stated) or -(-gpus // int(nodes)))


def _micro_batch(setup: Setup, values: dict[str, Value[object]]) -> Value[object]:
    """Where the training loader was not followed, all loaders may still have one size."""
    if isinstance(stated := values["micro_batch"], Known):
        return stated
    sizes = [call.arguments.integer("batch_size") for call in setup.calls("DataLoader")]
    return sizes[0] if sizes and isinstance(sizes[0], Known) and all_equal(sizes) else stated


def _precision(setup: Setup, stated: Value[object], guesses: Guesses) -> str:
    # These are the words of LLaMA-Factory's and Axolotl's recipes.
    if known_or(setup.arguments.flag("pure_bf16"), False):
        return "bf16-true"
    if not setup.has_script and _is_auto(setup.arguments["bf16"]):
        return "bf16"
    if isinstance(stated, Absent):
        return "fp32"
    name = str(guesses.take("precision", stated, "fp32", "The precision"))
    # Half-precision weights without autocast are told by their dtype.
    if name.endswith("weights") or not any(e in name for e in ("16", "fp8", "transformer-engine")):
        return "fp32"
    kind = "fp16" if "16" in name and "bf16" not in name else "bf16"
    return f"{kind}-true" if name.endswith("-true") else kind


def _is_auto(value: Value[object]) -> bool:
    return isinstance(value, Auto) or known_or(value, None) == "auto"


def _optimizer(setup: Setup, guesses: Guesses) -> str:
    stated = effective.optimizer(setup)
    if setup.framework == "zdoctor" and (
        path := known_or(setup.arguments["optimizer.factory"], "")
    ):
        if (kind := optimizers.kind_of(path.rpartition(":")[2], {})) is None:
            guesses["optimizer"] = Guess(f"The optimizer {path} is counted as AdamW", "either")
        return kind or "adamw"
    if setup.framework == "zdoctor":
        options = {key: known_or(setup.arguments[f"optimizer.{key}"], 0) for key in _OPTIONS}
        return optimizers.kind_of(known_or(setup.arguments["optimizer.name"], ""), options) or ""
    if not isinstance(stated, Known):
        guesses.take("optimizer", stated, "AdamW", "The optimizer")
        return "adamw-fused" if setup.framework == "transformers" else "adamw"
    name, options = stated.value.name, stated.value.options
    if effective.uses_config_optimizer(setup):
        keys = (*_OPTIONS, "torch_adam")
        options = {key: known_or(setup.deepspeed[f"optimizer.params.{key}"], 0) for key in keys}
        options["fused"] = not options["torch_adam"]
    if (kind := optimizers.kind_of(name, options)) is None:
        guesses["optimizer"] = Guess(f"The optimizer {name} is counted as AdamW", "either")
    return kind or "adamw"


def _evaluation_batch(setup: Setup) -> int | None:
    arguments = setup.arguments
    if setup.framework == "zdoctor":
        return None if {"validation.path", "validation.factory"} & {*arguments} else 0
    if setup.framework == "lightning":
        return None if not setup.has_script or "validation_step" in setup.hooks else 0
    if setup.framework != "transformers":
        return None
    evaluates = known_or(arguments.text("eval_strategy"), "no").lower() not in ("no", "false")
    if not (evaluates or known_or(arguments.flag("do_eval"), False) or setup.did("evaluate")):
        return 0
    size: int | None = known_or(arguments.integer("per_device_eval_batch_size"), None)
    return size if size is None or size > 0 else None


def _fuses_loss(setup: Setup, trainer: str) -> bool:
    if any(known_or(setup.arguments.flag(name), False) for name in _FUSED_LOSS_SWITCHES):
        return True
    if isinstance(setup.uses("apply_liger_kernel*", "AutoLigerKernel*", "cce_patch"), Known):
        return True
    loss = known_or(setup.arguments.text("loss_type"), "")
    if trainer == "SFTTrainer" and loss and not version_at_least(setup, "trl", "1.15"):
        return bool(loss == "chunked_nll")
    return trainer in _FUSED_LOSS_FROM and version_at_least(setup, "trl", _FUSED_LOSS_FROM[trainer])


def _has_expandable_segments(setup: Setup) -> bool:
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    values = (setup.launcher.environment.text(name) for name in names if setup.launcher)
    return any("expandable_segments:True" in known_or(each, "") for each in values)


def _saving(setup: Setup) -> Saving:
    if setup.framework == "zdoctor":
        return Saving(kept=known_or(setup.arguments["checkpoint.keep"], 1), rotates=True)
    spec, lengths = setup.saving, run_length.values(setup, uses_config_schedule=False)
    strategy, interval = known_or(spec.strategy, ""), known_or(spec.interval, 0)
    folder = known_or(spec.folder, None)
    if strategy == "no":
        # A script that takes no checkpoints still saves its result.
        return Saving(weights_only=True, folder=folder)
    length = known_or(lengths["epochs" if strategy == "epoch" else "steps"], None)
    count = None
    if 0 < interval < 1:
        count = int(-(-1 // interval))
    elif interval > 0 and isinstance(length, int | float):
        # The Trainer also saves after its last step.
        count = max(int(-(-length // interval)), 1)
    limit = known_or(spec.kept, 0)
    if limit > 0 and (count is None or count > limit):
        return Saving(known_or(spec.weights_only, False), limit, True, folder)
    return Saving(known_or(spec.weights_only, False), count, False, folder)
