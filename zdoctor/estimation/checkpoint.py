"""The size of a checkpoint as each framework writes it, and the free space for it."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import NamedTuple

from zdoctor.estimation.trace import Trace
from zdoctor.memory.dtypes import Dtypes
from zdoctor.memory.job import FULL, Job
from zdoctor.memory.optimizers import OPTIMIZERS
from zdoctor.model.estimate import CheckpointEstimate, Verdict

# An allowance for the names, shapes and padding of one parameter's tensors.
_METADATA_BYTES = 1024


class StateSizes(NamedTuple):
    """The bytes of a whole, unsharded model's state."""

    weights: int
    trainable_weights: int
    # The second copies of tied weights, which a gathered or distributed state dict has.
    tied_copies: int
    # DeepSpeed's fp32 copy of what trains.
    master: int
    optimizer: int
    tensors: int


def state_sizes(job: Job, dtypes: Dtypes, trace: Trace) -> StateSizes:
    trainable = [each for each in trace.parameters if each.is_trainable]
    cost, count = OPTIMIZERS[job.optimizer], sum(each.numel for each in trainable)
    has_master = bool(job.stage) or (job.stage == 0 and dtypes.stored.trainable < FULL)
    if job.stage:
        optimizer = sum(cost.state_sizes((count,), FULL))
    else:
        element = FULL if has_master else dtypes.stored.trainable
        optimizer = sum(sum(cost.state_sizes(each.shape, element)) for each in trainable)
    return StateSizes(
        sum(each.bytes_in(dtypes.stored) for each in trace.parameters),
        count * dtypes.stored.trainable,
        sum(each.bytes_in(dtypes.stored) * (each.names - 1) for each in trace.parameters),
        count * FULL * has_master,
        optimizer,
        len(trace.parameters),
    )


def parts_of(job: Job, state: StateSizes) -> dict[str, int]:
    """Return the bytes of the weights, of their further copies, and of the optimizer's state."""
    # The Trainer saves only an adapter. So does a plain loop, through `save_pretrained`.
    saves_adapter = job.adapter and job.framework in ("transformers", "torch")
    weights = state.trainable_weights if saves_adapter else state.weights
    native = weights + state.tied_copies * (
        (job.is_fsdp or job.saves_with_dcp) and not saves_adapter
    )
    if job.stage == 3:
        # What trains is in the fp32 shards, and what is frozen is saved beside them.
        native = weights - state.trainable_weights
    # The Trainer adds the files of `save_pretrained` wherever it has the whole weights.
    is_whole = job.fsdp.gathers_checkpoint if job.is_fsdp else job.stage is not None
    if job.stage == 3:
        is_whole = job.zero.stage3_gather_16bit_weights_on_model_save
    exported = weights * (job.framework == "transformers" and is_whole)
    if exported and job.stage != 3 and not saves_adapter:
        exported += state.tied_copies
    if job.saving.weights_only and exported:
        return {"weights": exported, "copies": 0, "optimizer": 0}
    # DeepSpeed's own checkpoint always has the optimizer.
    is_bare = job.saving.weights_only and job.stage is None
    sizes = sorted(filter(None, (native, exported, state.master)))
    return {
        "weights": sizes[0],
        "copies": sum(sizes[1:]),
        "optimizer": state.optimizer * (not is_bare),
    }


def estimate_checkpoint(job: Job, state: StateSizes) -> CheckpointEstimate:
    parts, saving = parts_of(job, state), job.saving
    # Under ZeRO-3, every rank writes a file that describes every parameter.
    parts["metadata"] = _METADATA_BYTES * state.tensors * (job.gpus if job.stage == 3 else 1)
    size = sum(parts.values())
    kept = size * (saving.kept or 1)
    free, is_here = _free_bytes(saving.folder)
    verdict: Verdict = "unknown"
    if free is not None and kept + size * saving.rotates <= free:
        verdict = "fits"
    elif is_here:
        verdict = "too-big"
    return CheckpointEstimate(size, kept, saving.kept, parts, saving.folder, free, verdict)


def _free_bytes(folder: str | None) -> tuple[int | None, bool]:
    """Return the free space where the folder would be made, and whether the folder exists.

    If it does not, the job may be meant for another machine, and this disk proves nothing.
    """
    try:
        path = Path(folder or "/").expanduser()
        found = next(each for each in (path, *path.parents) if each.is_dir())
        if found == Path("/") or (found != path and found == Path()):
            return None, False
        return shutil.disk_usage(found).free, found == path
    except (OSError, ValueError, RuntimeError, StopIteration):
        return None, False
