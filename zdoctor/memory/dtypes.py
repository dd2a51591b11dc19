"""Decides the dtypes in which each engine stores a job's weights and computes with them."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.memory.job import FULL, HALF, Job


class Sizes(NamedTuple):
    """The bytes of one frozen and of one trainable parameter."""

    frozen: int
    trainable: int

    def of(self, is_trainable: bool) -> int:
        return self.trainable if is_trainable else self.frozen


class Dtypes(NamedTuple):
    """A job's dtypes, as bytes. fp16 and bf16 take the same memory, so they are not told apart."""

    loaded: Sizes
    # Between steps, and without DeepSpeed's fp32 copy.
    stored: Sizes
    # In the forward pass, before any autocast.
    computed: Sizes
    autocasts: bool


def dtypes_of(job: Job, saved_bytes: int) -> Dtypes:
    """`saved_bytes` is the size of one weight in the model's files."""
    base = job.weight_bytes or saved_bytes
    if job.quantization and job.quantization.upcasts_rest:
        base = FULL
    loaded = Sizes(base, FULL if job.adapter and job.adapter.is_fp32 else base)
    is_mixed, half = job.precision in ("bf16", "fp16"), Sizes(HALF, HALF)
    if job.stage is not None:
        cast = loaded if job.precision == "fp32" else half
        if job.adapter and job.stage == 3 and job.loads == "sharded":
            cast = cast if job.adapter.is_cast_in_zero3 else Sizes(cast.frozen, loaded.trainable)
        return Dtypes(loaded, cast, cast, autocasts=False)
    if job.precision.endswith("-true"):
        # FSDP needs one dtype in a unit, and Lightning casts the whole module.
        is_uniform = job.is_fsdp or job.framework in ("lightning", "fabric")
        cast = Sizes(HALF, loaded.trainable if job.adapter and not is_uniform else HALF)
        return Dtypes(loaded, cast, cast, autocasts=False)
    if job.is_fsdp and is_mixed and job.fsdp.gathers_half:
        # Accelerate keeps the shards of what trains in fp32, however it was loaded.
        stored = loaded._replace(trainable=FULL) if job.uses_accelerate else loaded
        return Dtypes(loaded, stored, half, job.fsdp.autocasts)
    return Dtypes(loaded, loaded, loaded, is_mixed)
