"""Says in one sentence each why the GPU, the host and the disk got their verdicts."""

from __future__ import annotations

from collections.abc import Iterator

from zdoctor.estimation.estimator import Figures
from zdoctor.model.environment import gibibytes
from zdoctor.model.estimate import CheckpointEstimate, GpuEstimate, HostEstimate
from zdoctor.model.launch import Gpu

_WHEN = {
    "loading": "while the model loads",
    "first-step": "in {} of the first step",
    "steady-step": "in {}",
    "evaluation": "in evaluation",
    "saving": "while it saves",
    "training": "in training",
}


def reasons(figures: Figures, gpu: Gpu | None) -> Iterator[str]:
    yield _gpu(figures.gpu, gpu)
    if figures.host.capacity_bytes is not None and figures.host.verdict != "fits":
        yield _host(figures.host, figures.host.capacity_bytes)
    if figures.checkpoint.free_bytes is not None and figures.checkpoint.verdict != "fits":
        yield _disk(figures.checkpoint, figures.checkpoint.free_bytes)


def _gpu(estimate: GpuEstimate, gpu: Gpu | None) -> str:
    peak = estimate.peak
    text = (
        f"A rank needs {gibibytes(peak.allocated_bytes)} {_WHEN[peak.name].format(peak.moment)}, "
        f"and {gibibytes(estimate.context_bytes)} for CUDA"
    )
    if gpu is None or estimate.capacity_bytes is None:
        return f"{text}. No GPU is named; pass --gpu NAME or --gpu-memory GIB for a verdict."
    text += f". The {gpu.name} has {' or '.join(map(gibibytes, gpu.sizes))}"
    if estimate.verdict != "tight":
        return f"{text}."
    if len(gpu.sizes) > 1:
        return f"{text}; say which, as in --gpu {gpu.name}-{round(gpu.sizes[-1] / 2**30)}GB."
    if estimate.reserved_bytes + estimate.context_bytes > estimate.capacity_bytes:
        return (
            f"{text}, but the allocator would reserve {gibibytes(estimate.reserved_bytes)}. It has "
            "to free its cache again and again, and fragmentation may still stop the job."
        )
    return f"{text}, which leaves too little for the estimate's error."


def _host(estimate: HostEstimate, capacity: int) -> str:
    peak = max(estimate.phases, key=lambda phase: phase.peak_bytes)
    if estimate.verdict == "too-big":
        peak = max(estimate.phases, key=lambda phase: phase.peak_bytes - phase.mapped_bytes)
    text = (
        f"A node holds {gibibytes(peak.peak_bytes)} {_WHEN[peak.name]}, and the job asks for "
        f"{gibibytes(capacity)}."
    )
    if estimate.verdict == "tight" and peak.mapped_bytes:
        text += (
            f" {gibibytes(peak.mapped_bytes)} of that is mapped from the model's files, which "
            "stops the job only if the cluster adds up the memory of its processes."
        )
    return text


def _disk(estimate: CheckpointEstimate, free: int) -> str:
    text = f"The checkpoints that are kept take {gibibytes(estimate.kept_bytes)}"
    if estimate.kept_bytes <= free:
        text += f", and {gibibytes(estimate.bytes)} more until the oldest is deleted"
    if estimate.verdict == "too-big":
        return f"{text}. {estimate.folder} has {gibibytes(free)} free."
    return (
        f"{text}. {estimate.folder} does not exist here, so it is not judged, but this machine has "
        f"only {gibibytes(free)} free where it would be."
    )
