"""The flags of `zdoctor estimate` that describe the job, and how they change a `Job`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from zdoctor.memory.job import FULL, HALF, PRECISIONS, Adapter, Fsdp, Job, Model, Quantization
from zdoctor.memory.optimizers import OPTIMIZERS
from zdoctor.memory.reading import GPUS_PER_NODE, Reading
from zdoctor.memory.reading.engines import switched, with_quantized_loading
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import STRATEGIES

CHOICES = {
    "strategy": STRATEGIES,
    "precision": PRECISIONS,
    "weight_dtype": ("fp32", "bf16", "fp16"),
    "quantization": ("4bit", "8bit"),
    "optimizer": tuple(OPTIMIZERS),
    "attention": ("sdpa", "flash", "eager"),
    "offload": ("none", "optimizer", "all"),
}
# The largest value of each number.
LIMITS = {
    **dict.fromkeys(("gpus", "shard_gpus", "micro_batch", "accumulation", "lora_rank"), 1 << 17),
    **dict.fromkeys(("sequence_length", "target_length"), 1 << 24),
}
MAX_TOKENS = 1 << 25
_FACTORY = re.compile(r"(?:[\w.]+|.+\.py):[\w.]+")
# Without files, the job is a plain loop that follows the tutorials of torch and DeepSpeed.
_PLAIN_JOB = Job(fsdp=Fsdp(reduces_half=False), weight_bytes=FULL)


class Overrides(NamedTuple):
    """Each is None unless it is given, and then takes precedence over the job's files."""

    gpus: int | None = None
    model: str | os.PathLike[str] | None = None
    strategy: str | None = None
    shard_gpus: int | None = None
    offload: str | None = None
    precision: str | None = None
    weight_dtype: str | None = None
    quantization: str | None = None
    optimizer: str | None = None
    micro_batch: int | None = None
    accumulation: int | None = None
    sequence_length: int | None = None
    target_length: int | None = None
    activation_checkpointing: bool | str | None = None
    attention: str | None = None
    fused_loss: bool | None = None
    expandable_segments: bool | None = None
    lora_rank: int | None = None
    lora_targets: str | Sequence[str] | None = None
    trust_remote_code: bool = False


def require_valid(values: Overrides | Job) -> None:
    """Raise UsageError for a choice that does not exist or a number that is out of range."""
    for name, value in values._asdict().items():
        flag = f"--{name.replace('_', '-')}"
        if (
            name in CHOICES
            and isinstance(values, Overrides)
            and value not in (None, *CHOICES[name])
        ):
            raise UsageError(f"{flag} must be one of {', '.join(CHOICES[name])}, not {value!r}.")
        is_count = type(value) is int and 0 < value <= LIMITS.get(name, 0)
        if name in LIMITS and value is not None and not is_count:
            what = flag if isinstance(values, Overrides) else f"the job's {name.replace('_', ' ')}"
            raise UsageError(f"{what} must be from 1 to {LIMITS[name]:,}, not {value!r}.")
    if (values.micro_batch or 1) * (values.sequence_length or 1) > MAX_TOKENS:
        raise UsageError(f"a micro-batch has over {MAX_TOKENS:,} tokens, which is the limit.")


def apply(given: Overrides, reading: Reading | None) -> Reading:
    """Return the job with the flags applied, and without the guesses that they settle."""
    job = reading.job if reading else _PLAIN_JOB
    same = ("optimizer", "micro_batch", "accumulation", "sequence_length", "target_length")
    changes: dict[str, Any] = {name: getattr(given, name) for name in (*same, "attention")}
    changes |= {"precision": given.precision, "fuses_loss": given.fused_loss}
    changes["has_expandable_segments"] = given.expandable_segments
    if given.gpus and given.gpus != job.gpus:
        changes |= {"gpus": given.gpus, "gpus_per_node": min(given.gpus, GPUS_PER_NODE)}
    if (asked := given.activation_checkpointing) is not None:
        changes["checkpointing"] = asked if asked == "selective" else "full" if asked else "off"
    if given.quantization:
        changes["quantization"] = Quantization(int(given.quantization[0]))
    adapter = changes["adapter"] = _adapter(given, job.adapter)
    if given.weight_dtype:
        changes["weight_bytes"] = FULL if given.weight_dtype == "fp32" else HALF
    elif given.precision:
        # Mixed precision keeps in fp32 what trains. A frozen model need not be.
        is_half = given.precision.endswith("-true") or bool(adapter or job.adapter)
        is_cast = (given.strategy or job.strategy).startswith("zero")
        changes["weight_bytes"] = (
            HALF if given.precision != "fp32" and (is_half or is_cast) else FULL
        )
    changes = {name: value for name, value in changes.items() if value is not None}
    job = switched(
        job._replace(model=_model(given, job.model), **changes), given.strategy or job.strategy
    )
    if given.precision:
        job = job._replace(fsdp=job.fsdp._replace(gathers_half=True))
    settled = {*changes, *(name for name in ("gpus", "strategy") if getattr(given, name))}
    guesses = {k: v for k, v in (reading.guesses if reading else {}).items() if k not in settled}
    return Reading(with_quantized_loading(_with_engine_flags(job, given)), guesses)


def _model(given: Overrides, model: Model) -> Model:
    if given.model is not None:
        name = os.fspath(given.model)
        is_factory = bool(_FACTORY.fullmatch(name)) and not os.path.exists(name)
        # The class that the script names still applies, and its other arguments may not.
        model = Model(name, model.loader * model.loader.startswith("Auto"), (), is_factory)
    return model._replace(may_run_remote_code=given.trust_remote_code)


def _adapter(given: Overrides, adapter: Adapter | None) -> Adapter | None:
    if given.lora_rank is None and given.lora_targets is None:
        return None
    adapter = adapter if adapter and adapter.method == "lora" else Adapter()
    options = dict(adapter.options)
    if given.lora_rank:
        options["r"] = given.lora_rank
    if (targets := given.lora_targets) is not None:
        listed = targets.split(",") if isinstance(targets, str) else targets
        if not (names := tuple(filter(None, (each.strip() for each in listed)))):
            raise UsageError("--lora-targets names no layer.")
        options["target_modules"] = "all-linear" if names == ("all-linear",) else names
    return adapter._replace(options=tuple(options.items()))


def _with_engine_flags(job: Job, given: Overrides) -> Job:
    if given.shard_gpus:
        if not job.is_fsdp or job.gpus % given.shard_gpus:
            raise UsageError("--shard-gpus needs FSDP, and must divide the number of GPUs.")
        job = job._replace(fsdp=job.fsdp._replace(shard_gpus=given.shard_gpus))
    if given.offload is None:
        return job
    allowed = {"optimizer": bool(job.stage), "all": job.is_fsdp or job.stage == 3}
    if not allowed.get(given.offload, True):
        engines = "zero3, fsdp1 or fsdp2" if given.offload == "all" else "zero1, zero2 or zero3"
        raise UsageError(f"--offload {given.offload} needs {engines}, and not {job.strategy}.")
    return job._replace(
        offloads_optimizer=given.offload != "none",
        offloads_parameters=given.offload == "all",
        offloads_to_disk=False,
    )
