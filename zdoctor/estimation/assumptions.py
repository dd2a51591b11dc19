"""Puts into words what an estimate assumes, and what it leaves out."""

from __future__ import annotations

import re
from collections.abc import Iterator

from zdoctor.estimation.estimator import MARGIN, PROCESS_BYTES, Estimator
from zdoctor.estimation.trace import ModelFacts
from zdoctor.memory import gpus, reading
from zdoctor.memory.dtypes import Dtypes
from zdoctor.memory.job import FULL, Job
from zdoctor.memory.optimizers import OPTIMIZERS
from zdoctor.memory.reading.guesses import version_at_least
from zdoctor.model import effective
from zdoctor.model.environment import gibibytes
from zdoctor.model.estimate import Omission
from zdoctor.model.setup import Setup
from zdoctor.model.values import Direction, Known, known_or

_LOADING = {
    "every-rank": "Every rank loads the whole model into host memory before it goes to the GPU.",
    "one-rank": "One rank of each node loads the whole model, and sends the others their shards.",
    "gpu": "Every rank loads the whole model straight onto its GPU.",
    "sharded": "The model is created in shards, so no rank ever holds all of it.",
}
_ATTENTION = {
    "sdpa": "Attention uses SDPA's fused kernels where the model supports SDPA, and no batch has a "
    "padding mask.",
    "flash": "Flash attention keeps no matrix of scores and no mask.",
    "eager": "Eager attention keeps a matrix of scores for every head.",
}
_RECURRENT_LAYER = re.compile("Mamba|DeltaNet|DeltaAttention|Rwkv|mLSTM")
_CONVOLUTION = re.compile(r"Conv(Transpose)?\dd")
_GENERATING_TRAINERS = ("GRPO", "RLOO", "PPO", "OnlineDPO", "GKD", "XPO", "NashMD", "Distillation")
_MODELLED_TRAINERS = ("", "SFTTrainer", "DPOTrainer", "RewardTrainer")
# Settings and names in the code, each with what it does and how that makes the estimate err.
_FEATURES: tuple[tuple[tuple[str, ...], tuple[str, ...], str, Direction], ...] = (
    (
        ("torch_compile", "compile"),
        ("torch.compile",),
        "torch.compile is not modelled, and saved 7 to 15% in published runs",
        "too-high",
    ),
    (
        ("use_liger_kernel", "use_liger", "enable_liger_kernel"),
        ("apply_liger_kernel*", "AutoLigerKernel*"),
        "Of Liger's kernels, only the fused loss is modelled",
        "too-high",
    ),
    (
        ("use_unsloth",),
        ("unsloth.*",),
        "Unsloth's kernels and its offload of activations are not modelled",
        "too-high",
    ),
    (
        ("activation_offloading", "activation_checkpointing.cpu_checkpointing"),
        ("save_on_cpu", "offload_wrapper"),
        "Offloading activations to the host is not modelled",
        "too-high",
    ),
    (
        ("predict_with_generate",),
        ("generate",),
        "Generation and its cache of keys and values are not modelled",
        "too-low",
    ),
    (
        ("label_smoothing_factor", "compute_loss_func"),
        (),
        "The loss is counted as the model's own cross-entropy, and not as the job's",
        "too-low",
    ),
    (
        ("use_ema",),
        (
            "AveragedModel",
            "*EMAModel",
            "ModelEma*",
            "*WeightAveraging",
            "StochasticWeightAveraging",
        ),
        "The averaged copy of the weights is not counted",
        "too-low",
    ),
    (
        ("auto_find_batch_size",),
        ("BatchSizeFinder", "find_executable_batch_size"),
        "The job lowers its batch size by itself if it does not fit",
        "too-high",
    ),
    (
        ("zero_optimization.zero_quantized_weights", "zero_optimization.mics_shard_size"),
        (),
        "ZeRO's quantized weights and MiCS are not modelled",
        "either",
    ),
)


def settings(job: Job, facts: ModelFacts, dtypes: Dtypes) -> list[str]:
    """Describe the job in a few words for each setting."""
    is_alone = job.gpus == 1 and job.strategy == "ddp"
    engine = "1 GPU" if is_alone else f"{job.engine_title} on {job.gpus} GPU{'s' * (job.gpus > 1)}"
    if job.is_fsdp and job.shards < job.gpus:
        engine += f", sharded in groups of {job.shards}"
    parts = ("optimizer", "parameters")
    offloaded = " and ".join(part for part in parts if getattr(job, f"offloads_{part}"))
    length = f" of {job.sequence_length} {facts.length_unit}" * bool(facts.length_unit)
    steps = f", {job.accumulation} to a step" * (job.accumulation > 1)
    is_half = job.precision == "fp32" and dtypes.stored.frozen < FULL
    precision = "half-precision weights" if is_half else job.precision
    checkpointing = job.checkpointing.replace("off", "no")
    rank = dict(job.adapter.options).get("r") if job.adapter else None
    method = job.adapter and job.adapter.method.replace("lora", "LoRA")
    return [
        *filter(None, (engine, offloaded and f"{offloaded} offloaded", precision)),
        f"micro-batches of {job.micro_batch} sample{'s' * (job.micro_batch > 1)}{length}{steps}",
        f"{checkpointing} activation checkpointing",
        *([f"{method} adapter" + f" of rank {rank}" * bool(rank)] if method else []),
        *([f"{job.quantization.bits}-bit weights"] if job.quantization else []),
        OPTIMIZERS[job.optimizer].title,
    ]


def assumptions(job: Job, facts: ModelFacts, dtypes: Dtypes, has_files: bool) -> Iterator[str]:
    if not has_files:
        yield "No file is named, so the job is a plain torch loop with the engine's own defaults."
    if unit := facts.length_unit:
        yield f"Every sample has all {job.sequence_length} {unit}. Shorter ones need less."
    if facts.is_encoder_decoder:
        length = job.target_length or job.sequence_length
        yield f"The decoder's labels have {length} tokens; --target-length sets that."
    if job.model.is_factory:
        yield "The samples have the shape of those in the factory's batch."
    yield _dtypes(job, dtypes)
    if not job.model.is_factory:
        yield _ATTENTION[job.attention]
        if job.fuses_loss:
            yield "The loss is computed over chunks of the logits, as TRL's fused loss does."
        elif job.keeps_outputs:
            yield "The loop holds the model's outputs, with the logits, during the backward pass."
    if facts.has_experts:
        yield "Every expert is on every rank, and the tokens are spread evenly over them."
    if job.sequences_per_sample > 1:
        yield "A sample is two sequences: the chosen answer and the rejected one."
    if job.has_reference_model:
        yield "A frozen copy of the model is held as the reference."
    if job.is_fsdp and not job.fsdp.wraps_blocks:
        yield "FSDP has no wrap policy, so it gathers the whole model at once."
    if job.is_fsdp and job.accumulation > 1 and not job.fsdp.reduces_each_batch:
        yield "Gradients are accumulated under no_sync, so they stay whole until the last batch."
    if job.evaluation_batch != 0:
        size = job.evaluation_batch or job.micro_batch
        yield f"Evaluation runs batches of {size}, and keeps none of their outputs."
    yield _LOADING[job.loads]
    ranks = f"{job.gpus_per_node} rank{'s' * (job.gpus_per_node > 1)}"
    yield (
        f"Host memory counts the tensors of {ranks} on a node, and not the data. The verdict adds "
        f"{gibibytes(PROCESS_BYTES)} for each rank."
    )
    saved = "the weights" if job.saving.weights_only else "the weights and the optimizer's state"
    yield f"A checkpoint holds {saved}. A tokenizer's files are not counted."
    if job.saving.kept is None:
        yield "All checkpoints are kept, and their number is not known, so one is counted."
    yield (
        f"The verdict adds {gibibytes(gpus.context_bytes(job.gpus))} for CUDA"
        f"{' and NCCL' * (job.gpus > 1)}. To fit, the reserved memory must fit beside that, and so "
        f"must {MARGIN:.0%} more than is allocated."
    )
    if job.stage is not None:
        yield (
            "DeepSpeed's figures are the least sure. They follow version 0.20, and match real runs "
            "on CPU ranks, but no run on a GPU has confirmed them."
        )


def _dtypes(job: Job, dtypes: Dtypes) -> str:
    def name(size: int) -> str:
        return "fp32" if size == FULL else "half precision"

    frozen, trainable = dtypes.stored
    text = f"The weights are stored in {name(trainable)}"
    if job.adapter:
        text = f"The frozen weights are stored in {name(frozen)}, the adapter in {name(trainable)}"
    if job.quantization:
        text += f", and the linear layers but the last in {job.quantization.bits} bits"
    if job.stage is not None and trainable < FULL:
        return f"{text}. DeepSpeed steps on an fp32 copy of what trains."
    if dtypes.computed != dtypes.stored:
        return f"{text}, and FSDP gathers them in half precision."
    return f"{text}{', and run under autocast' * dtypes.autocasts}."


def omissions(job: Job, estimator: Estimator, setup: Setup | None) -> Iterator[Omission]:
    facts, classes = estimator.tracer.facts(job), {*estimator.tracer.training(job).classes.values()}
    if estimator.may_keep_scores(job):
        text = "In fp32, SDPA may keep attention's scores for grouped keys"
        yield Omission(f"{text}, which only the verdict counts", "too-low")
    if facts.is_multimodal:
        yield Omission("The batch has only text, and no images or audio", "too-low")
    if any(map(_RECURRENT_LAYER.search, classes)):
        text = "The recurrent layers run in plain torch here, and not in a package's fused kernels"
        yield Omission(text, "too-high")
    if facts.quantization and facts.quantization[0] != "bitsandbytes":
        counted = "those of bitsandbytes" if job.quantization else "not quantized"
        yield Omission(f"The {facts.quantization[0]} weights are counted as {counted}", "either")
    if job.quantization and job.quantization.bits == 8:
        yield Omission("The activations that 8-bit layers quantize are not counted", "too-low")
    if job.quantization and job.is_fsdp:
        text = "Published QLoRA runs of a 70B model under FSDP took 4 to 6 GiB more than is counted"
        yield Omission(text, "too-low")
    if job.has_reference_model:
        yield Omission("The reference model's forward pass is not counted", "too-low")
    if job.offloads_to_disk:
        yield Omission(
            "The host buffers and the disk space of NVMe offload are not counted", "too-low"
        )
    if facts.length_unit != "tokens" and any(map(_CONVOLUTION.search, classes)):
        yield Omission("cuDNN's workspace for the convolutions is not counted", "too-low")
    if setup:
        yield from _in_files(job, setup)


def _in_files(job: Job, setup: Setup) -> Iterator[Omission]:
    sources = (setup.arguments, setup.trainer_arguments, setup.deepspeed)
    for keys, names, what, direction in _FEATURES:
        values = (known_or(source[key], None) for key in keys for source in sources)
        is_set = any(
            str(value).lower() not in ("none", "false", "0", "0.0", "-1") for value in values
        )
        if is_set or (names and isinstance(setup.uses(*names), Known)):
            yield Omission(what, direction)
    if reading.splits_model_otherwise(setup):
        yield Omission("Splitting layers or sequences over the GPUs is not modelled", "too-high")
    trainer = reading.trainer_of(setup)
    if trainer.startswith(_GENERATING_TRAINERS):
        yield Omission(f"{trainer}'s generation and its other models are not counted", "too-low")
    elif trainer not in _MODELLED_TRAINERS or {"compute_loss", "training_step"} & {
        *(setup.hooks if job.framework == "transformers" else ())
    }:
        yield Omission(
            "The trainer's own step is counted as one pass with the model's loss", "either"
        )
    elif trainer and not job.fuses_loss:
        yield Omission(
            f"The copies of the logits for {trainer}'s metrics are not counted", "too-low"
        )
    keeps_logits = job.evaluation_batch != 0 and known_or(
        setup.trainer_arguments["compute_metrics"], None
    )
    if keeps_logits and not any(
        known_or(source[key], None)
        for key in (
            "preprocess_logits_for_metrics",
            "eval_accumulation_steps",
            "batch_eval_metrics",
        )
        for source in sources
    ):
        text = "For compute_metrics, the GPU collects the logits of the whole evaluation set"
        yield Omission(f"{text}, whose size is not known", "too-low")
    name = getattr(known_or(effective.optimizer(setup), None), "name", "")
    if "paged" in name.lower():
        yield Omission(
            "A paged optimizer can move its state to the host when the GPU is full", "too-high"
        )
    if (
        known_or(setup.deepspeed["data_types.grad_accum_dtype"], "") == "fp32"
        and job.precision != "fp32"
    ):
        yield Omission("DeepSpeed's fp32 accumulation of gradients is not modelled", "too-low")
    if (
        known_or(setup.optimizer_count, 1) > 1
        or len(_loaded_models(setup)) > 1 + job.has_reference_model
    ):
        yield Omission(
            "The job has several models or optimizers, of which one is counted", "too-low"
        )
    if job.stage is not None and not version_at_least(setup, "deepspeed", "0.20"):
        yield Omission("The job's DeepSpeed is older than the one that is modelled", "either")


def _loaded_models(setup: Setup) -> set[object]:
    calls = setup.calls("*Model*.from_pretrained", "*For*.from_pretrained")
    return {call.at for call in calls if not call.guards and not call.name.startswith("peft.")}
