"""Estimates a job's GPU, host and disk use, and judges each against what there is."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.estimation import checkpoint, engines, host
from zdoctor.estimation.tracer import Tracer
from zdoctor.memory import gpus
from zdoctor.memory.job import FULL, Job
from zdoctor.model.estimate import (
    VERDICTS,
    CheckpointEstimate,
    GpuEstimate,
    HostEstimate,
    Verdict,
)
from zdoctor.model.launch import Gpu

# What "fits" leaves free for the estimate's error, as a share of the peak.
MARGIN = 0.1
# An allowance for each rank's Python, its libraries and its CUDA context.
PROCESS_BYTES = 2 * gpus.GIB


class Limits(NamedTuple):
    """The hardware that a job is judged against."""

    gpu: Gpu | None
    host_bytes: int | None


class Figures(NamedTuple):
    """The estimates for one job."""

    gpu: GpuEstimate
    host: HostEstimate
    checkpoint: CheckpointEstimate

    @property
    def verdict(self) -> Verdict:
        """The worst verdict. A host or a disk that could not be judged does not count."""
        others = (each.verdict for each in (self.host, self.checkpoint))
        judged = (self.gpu.verdict, *(each for each in others if each != "unknown"))
        return max(judged, key=VERDICTS.index)


class Estimator:
    """Estimates the variants of one job, which share the worker and its traces."""

    def __init__(self, tracer: Tracer, limits: Limits) -> None:
        self.tracer, self.limits = tracer, limits

    def estimate(self, job: Job, *, reserves: bool = True) -> Figures:
        """Without `reserves` it is faster, and the verdict may be too good but never too bad."""
        tracer = self.tracer
        dtypes, trace = tracer.dtypes(job), tracer.training(job)
        state = checkpoint.state_sizes(job, dtypes, trace)
        phases = host.host_phases(job, dtypes, trace, state, tracer.facts(job).saved_bytes)
        peak, capacity = max(each.peak_bytes for each in phases), self.limits.host_bytes
        needed = max(each.peak_bytes - each.mapped_bytes for each in phases)
        wanted = wanted_host_bytes(job, peak)
        return Figures(
            self._gpu(job, reserves),
            HostEstimate(peak, phases, capacity, _judge(needed, wanted, capacity)),
            checkpoint.estimate_checkpoint(job, state),
        )

    def may_keep_scores(self, job: Job) -> bool:
        """Whether SDPA may have no fused kernel: torch documents none for grouped keys in fp32."""
        dtypes = self.tracer.dtypes(job)
        is_fp32 = dtypes.computed.frozen == FULL and not dtypes.autocasts
        return is_fp32 and job.attention == "sdpa" and self.tracer.facts(job).has_grouped_queries

    def _gpu(self, job: Job, reserves: bool) -> GpuEstimate:
        phases = engines.simulate(job, self.tracer, reserves=reserves)
        peak = max(reversed(phases), key=lambda phase: phase.allocated_bytes)
        allocated, reserved = peak.allocated_bytes, max(each.reserved_bytes for each in phases)
        context, gpu = gpus.context_bytes(job.gpus), self.limits.gpu
        if gpu is None:
            return GpuEstimate(
                allocated, reserved, peak.parts, phases, context, None, None, "unknown"
            )
        at_worst = allocated
        if self.may_keep_scores(job):
            eager = engines.simulate(job._replace(attention="eager"), self.tracer, reserves=False)
            at_worst = max(each.allocated_bytes for each in eager)
        # When the GPU is full, the allocator returns its cache and tries again. So a job can run
        # with less than it would reserve, though more slowly.
        wanted = max(reserved, int(at_worst * (1 + MARGIN))) + context
        capacity = min(gpu.sizes) if wanted <= min(gpu.sizes) else max(gpu.sizes)
        verdict = _judge(allocated + context, wanted, capacity)
        if verdict == "fits" and capacity > min(gpu.sizes):
            verdict = "tight"
        return GpuEstimate(
            allocated, reserved, peak.parts, phases, context, gpu.name, capacity, verdict
        )


def wanted_host_bytes(job: Job, peak: int) -> int:
    """Return the memory that a node must have for the job to fit with room to spare."""
    return int(peak * (1 + MARGIN)) + PROCESS_BYTES * job.gpus_per_node


def _judge(needed: int, wanted: int, capacity: int | None) -> Verdict:
    if capacity is None:
        return "unknown"
    return "too-big" if needed > capacity else "tight" if wanted > capacity else "fits"
