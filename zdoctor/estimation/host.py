"""The host memory that the busiest node needs for tensors."""

from __future__ import annotations

from zdoctor.estimation.checkpoint import StateSizes, parts_of
from zdoctor.estimation.trace import Trace
from zdoctor.memory.dtypes import Dtypes
from zdoctor.memory.job import FULL, Job
from zdoctor.memory.optimizers import OPTIMIZERS
from zdoctor.model.estimate import HostPhase

# `save_pretrained` copies one file's worth of weights to the host at a time.
_MAX_FILE_BYTES = 50 * 10**9


def host_phases(
    job: Job, dtypes: Dtypes, trace: Trace, state: StateSizes, saved_bytes: int
) -> list[HostPhase]:
    """`saved_bytes` is the size of one weight in the model's files."""
    offloaded = _offloaded(job, dtypes, state) * job.gpus_per_node // job.shards
    return [
        _loading(job, dtypes, trace, saved_bytes),
        HostPhase("training", offloaded),
        HostPhase("saving", offloaded + _saving(job, dtypes, trace, state)),
    ]


def _loading(job: Job, dtypes: Dtypes, trace: Trace, saved_bytes: int) -> HostPhase:
    files = saved_bytes * sum(each.numel for each in trace.parameters)
    is_pretrained = not job.model.is_factory
    if job.loads in ("gpu", "sharded") and (is_pretrained or job.loads == "sharded"):
        return HostPhase("loading", files * is_pretrained, files * is_pretrained)
    # `from_pretrained` only maps the files, and a weight is copied once it changes its dtype.
    is_cast_here = (
        job.stage is not None or job.strategy == "fsdp2" or job.precision.endswith("true")
    )
    private = mapped = 0
    for each in trace.parameters:
        loaded, stored = (sizes.of(each.is_trainable) for sizes in (dtypes.loaded, dtypes.stored))
        sizes = {loaded, stored} if is_cast_here else {loaded}
        is_new = each.quantized_bytes or (job.adapter and each.is_trainable)
        if is_pretrained and sizes == {saved_bytes} and not is_new:
            mapped += each.numel * saved_bytes
        else:
            private += each.quantized_bytes or each.numel * max(sizes)
    ranks = 1 if job.loads == "one-rank" else job.gpus_per_node
    return HostPhase("loading", ranks * (private + mapped), ranks * mapped)


def _offloaded(job: Job, dtypes: Dtypes, state: StateSizes) -> int:
    """Return what one copy of the model keeps on the hosts of all its shards together."""
    if job.offloads_to_disk:
        return 0
    total = state.weights * job.offloads_parameters
    if job.is_fsdp:
        return total + (state.trainable_weights + state.optimizer) * job.offloads_parameters
    # Beside the fp32 weights and their gradients, DeepSpeed has a buffer in the model's dtype.
    # ZeRO-1 and ZeRO-2 have a second one to accumulate in.
    buffers = 1 + (job.stage != 3 and job.accumulation > 1)
    kept = 2 * state.master + state.optimizer + buffers * state.trainable_weights
    # A torch optimizer that is not fused makes two copies of the flat tensor that it steps on.
    optimizer = OPTIMIZERS[job.optimizer]
    flat = min(
        state.master, FULL * job.zero.sub_group_size * job.gpus if job.stage == 3 else state.master
    )
    kept += 2 * flat * bool(optimizer.copies_of_all or optimizer.copies_of_one)
    return total + kept * job.offloads_optimizer


def _saving(job: Job, dtypes: Dtypes, trace: Trace, state: StateSizes) -> int:
    """Return what a save adds on the node of rank 0."""
    parts = parts_of(job, state)
    weights, optimizer = parts["weights"], parts["optimizer"]
    one_tensor = max(each.numel for each in trace.parameters) * FULL
    exported = min(weights, _MAX_FILE_BYTES) * (job.framework == "transformers")
    if job.stage:
        # Each rank copies its flat tensors to the host, one at a time.
        flat = state.master // job.gpus * (not job.offloads_optimizer)
        if job.stage == 3:
            flat = min(flat, FULL * job.zero.sub_group_size)
            gathered = weights * job.zero.stage3_gather_16bit_weights_on_model_save
        else:
            gathered = state.weights * job.uses_accelerate
        return max(flat * job.gpus_per_node, gathered and gathered + exported)
    if job.is_fsdp and not job.fsdp.gathers_checkpoint:
        return one_tensor * job.gpus_per_node // job.shards
    # Lightning serializes the whole checkpoint in memory before it writes it.
    buffered = (weights + optimizer) * (job.framework == "lightning")
    if not job.is_fsdp:
        return buffered + max(one_tensor, exported)
    if job.uses_accelerate:
        # The whole model is gathered even if only an adapter is written, and then the optimizer.
        return max(state.weights + exported, optimizer)
    return state.weights + optimizer + buffered
