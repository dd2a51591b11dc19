"""Decides for `check` whether a job's lower bound is more than its GPU has."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from zdoctor.memory import gpus
from zdoctor.memory.bound import lower_bound
from zdoctor.memory.job import FULL, HALF, Adapter, Job
from zdoctor.memory.reading import read_job, splits_model_otherwise
from zdoctor.memory.shape import shape_of
from zdoctor.model import effective
from zdoctor.model.launch import Gpu
from zdoctor.model.setup import Setup
from zdoctor.model.values import ABSENT, Absent, Known, Unknown, Value, first_set, known_or

# A job whose samples could be this many times shorter than their limit, and then fit, may run.
_SHORTER = 4
# A wrong guess of one of these could make the bound too high.
_DECISIVE = ("strategy", "precision", "weight_bytes", "adapter", "quantization")
_LEAN_ACTIVATIONS = ("unsloth.*", "save_on_cpu", "offload_wrapper", "*find_executable_batch_size")
_LEAN_SWITCHES = ("use_unsloth", "activation_offloading", "auto_find_batch_size", "torch_compile")
_ESTIMATE = "a run of `zdoctor estimate`"


class Excess(NamedTuple):
    """A lower bound that is more than the GPU has."""

    job: Job
    parts: dict[str, int]
    gpu: Known[Gpu]
    # False if shorter samples would fit, and the data may have them.
    is_certain: bool


def find_excess(setup: Setup) -> Value[Excess]:
    gpu = first_set(setup.gpu, gpus.of_allocation(setup.launcher and setup.launcher.allocation))
    model = setup.model
    if isinstance(gpu, Absent) or isinstance(model.name, Absent):
        return ABSENT
    if not isinstance(gpu, Known):
        return Unknown("the memory of the job's GPU: pass --gpu or --gpu-memory")
    if model.config.at is None:
        return model.config.unseen.get("", Unknown(_ESTIMATE))
    config = {key: known_or(model.config[key], None) for key in model.config}
    shape = shape_of(config)
    is_changed = any(
        key in config or key == "config" for key in model.options if "dtype" not in key
    )
    is_decoder = known_or(model.loader, "").endswith("ForCausalLM")
    if shape is None or is_changed or not is_decoder or splits_model_otherwise(setup):
        return Unknown(f"{_ESTIMATE}, since no formula is known for this model")

    job, guesses = read_job(setup)
    job = _least(job, setup, guesses.keys())
    dtype = str(config.get("dtype") or config.get("torch_dtype") or "16")
    saved_bytes = HALF if dtype.endswith("16") or "quantization_config" in config else FULL
    length = job.sequence_length or 0

    def bound(tokens: int) -> dict[str, int] | None:
        parts = lower_bound(job, shape, saved_bytes, tokens)
        return parts if sum(parts.values()) > max(gpu.value.sizes) else None

    if (parts := bound(length)) is None:
        return ABSENT
    decisive = (*_DECISIVE, *["gpus"] * (job.shards > 1))
    if needs := [guesses[name].needs for name in decisive if name in guesses]:
        return Unknown(needs[0])
    if "quantization_config" in config or (job.stage and "zero" in guesses):
        return Unknown(_ESTIMATE)
    is_full = model.pads_to_length or bool(known_or(setup.arguments.flag("packing"), False))
    is_certain = is_full or bound(length // _SHORTER) is not None
    return Known(Excess(job, bound(0) or parts, gpu, is_certain))


def _least(job: Job, setup: Setup, guessed: Collection[str]) -> Job:
    """Return the job with the smallest reading of everything that is in doubt."""
    name = getattr(known_or(effective.optimizer(setup), None), "name", "")
    if "optimizer" in guessed or "paged" in name.lower():
        job = job._replace(optimizer="sgd")
    freezes = setup.uses("requires_grad=False", "requires_grad_", "freeze*")
    if not job.adapter and not isinstance(first_set(setup.trait("partly-frozen"), freezes), Absent):
        # Frozen layers have no gradients or state, and those at the bottom keep no activations.
        job = job._replace(adapter=Adapter(), sequence_length=None)
    if job.adapter and dict(job.adapter.options).get("layers_to_transform") is not None:
        job = job._replace(sequence_length=None)
    is_lean = any(known_or(setup.arguments.flag(each), False) for each in _LEAN_SWITCHES)
    if (
        is_lean
        or "sequence_length" in guessed
        or not isinstance(setup.uses(*_LEAN_ACTIVATIONS), Absent)
    ):
        job = job._replace(sequence_length=None)
    # Code that is not a Trainer's may checkpoint, or fuse its loss, in ways that are not seen.
    is_own_step = job.framework != "transformers" or "compute_loss" in setup.hooks
    return job._replace(
        checkpointing="full" if is_own_step or "checkpointing" in guessed else job.checkpointing,
        fuses_loss=job.fuses_loss or is_own_step,
    )
