"""Searches for the least costly changes that make a job fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from zdoctor.estimation.estimator import MARGIN, Estimator, Figures
from zdoctor.memory import bound, gpus
from zdoctor.memory.job import Job
from zdoctor.memory.reading import GPUS_PER_NODE
from zdoctor.memory.reading.engines import switched

MAX_SUGGESTIONS = 3
_MAX_GPU_DOUBLINGS = 6
# A rough order of what each change costs in time or in hardware. A smaller micro-batch does the
# same work in smaller pieces, checkpointing adds a third to it, sharding the parameters adds half
# to the traffic, and offload moves the optimizer to the CPU.
_SMALLER_BATCH, _CHECKPOINTING, _MORE_GPUS = 2, 3, 20
_SHARDED_GRADIENTS, _SHARDED_PARAMETERS, _OFFLOADED_OPTIMIZER, _OFFLOADED_ALL = 1, 4, 10, 14


class _Candidate(NamedTuple):
    cost: int
    # How far it goes in the batch, the checkpointing, the engine and the GPUs.
    steps: tuple[int, int, int, int]
    job: Job

    def is_within(self, other: _Candidate) -> bool:
        """Whether `other` makes all of these changes, or is one more way to use more GPUs."""
        if other.steps[3]:
            return bool(self.steps[3]) or all(map(int.__le__, self.steps[1:], other.steps[1:]))
        return all(map(int.__le__, self.steps, other.steps))


def search(job: Job, estimator: Estimator) -> list[tuple[Job, Figures]]:
    """Return jobs that fit, the cheapest first. None makes every change of an earlier one.

    They have the job's global batch, unless nothing with that batch fits.
    """
    for keeps_batch in (True, False):
        found: list[_Candidate] = []
        for candidate in sorted(_candidates(job, keeps_batch), key=lambda each: each[:2]):
            is_needless = any(each.is_within(candidate) for each in found)
            if not is_needless and _fits(_with_free_changes(candidate.job), estimator):
                found.append(candidate)
                if len(found) == MAX_SUGGESTIONS or not any(candidate.steps):
                    break
        if found:
            jobs = [_least(each, job, estimator) for each in found[: None if keeps_batch else 1]]
            return [(each, estimator.estimate(each)) for each in jobs if each != job]
    return []


def _candidates(job: Job, keeps_batch: bool) -> Iterator[_Candidate]:
    for doublings in range(_MAX_GPU_DOUBLINGS + 1):
        factor, samples = 1 << doublings, job.micro_batch * job.accumulation
        if (samples % factor == 0) != keeps_batch:
            continue
        count, samples = job.gpus * factor, max(samples // factor, 1)
        per_node = (
            max(job.gpus_per_node, min(count, GPUS_PER_NODE))
            if job.gpus == job.gpus_per_node
            else job.gpus_per_node
        )
        wider = _split(job._replace(gpus=count, gpus_per_node=per_node), samples, job.micro_batch)
        batches = [wider, *[_split(wider, samples, 1)] * (wider.micro_batch > 1)]
        kinds = dict.fromkeys((job.checkpointing, "full"))
        for (smaller, batched), (more, kind) in itertools.product(
            enumerate(batches), enumerate(kinds)
        ):
            for step, (cost, changed) in enumerate(_engines(batched._replace(checkpointing=kind))):
                cost += smaller * _SMALLER_BATCH + more * _CHECKPOINTING + doublings * _MORE_GPUS
                yield _Candidate(cost, (smaller, more, step, doublings), changed)


def _split(job: Job, samples: int, largest: int) -> Job:
    """Split a rank's samples of one step into micro-batches of at most `largest`."""
    size = max(each for each in _divisors(samples) if each <= largest)
    return job._replace(micro_batch=size, accumulation=samples // size)


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _engines(job: Job) -> Iterator[tuple[int, Job]]:
    """Yield the job, and then the job with ever more sharded or offloaded, in its own engine."""
    yield 0, job
    if job.stage is None:
        is_lightning = job.framework in ("lightning", "fabric")
        sharded = job if job.is_fsdp else switched(job, "fsdp1" if is_lightning else "fsdp2")
        sharded = sharded._replace(fsdp=sharded.fsdp._replace(shard_gpus=0, reshards=True))
        if sharded != job:
            yield _SHARDED_PARAMETERS, sharded
        # zdoctor's own trainer offloads only under ZeRO.
        if not job.offloads_parameters and job.framework != "zdoctor":
            yield (
                _OFFLOADED_ALL,
                sharded._replace(offloads_optimizer=True, offloads_parameters=True),
            )
        return
    two, three = switched(job, f"zero{max(job.stage, 2)}"), switched(job, "zero3")
    for cost, changed in (
        (_SHARDED_GRADIENTS, two),
        (_SHARDED_PARAMETERS, three),
        (_OFFLOADED_OPTIMIZER, three._replace(offloads_optimizer=True)),
        (_OFFLOADED_ALL, three._replace(offloads_optimizer=True, offloads_parameters=True)),
    ):
        if changed != job:
            job = changed
            yield cost, job


def _smaller_evaluation(job: Job) -> Job:
    return job._replace(
        evaluation_batch=job.evaluation_batch and min(job.evaluation_batch, job.micro_batch)
    )


def _leaner_loading(job: Job) -> Job:
    if job.quantization:
        return job
    if job.stage == 3:
        return job._replace(loads="sharded")
    if not job.is_fsdp or job.loads == "sharded":
        return job
    return job._replace(loads="one-rank" if job.uses_accelerate else "sharded")


def _fsdp(**options: bool) -> Callable[[Job], Job]:
    return lambda job: job._replace(fsdp=job.fsdp._replace(**options)) if job.is_fsdp else job  # type: ignore[arg-type]


# Changes that cost next to nothing. Each is kept in a suggestion only if it is needed.
_FREE_CHANGES: tuple[Callable[[Job], Job], ...] = (
    lambda job: job._replace(attention="sdpa") if job.attention == "eager" else job,
    lambda job: job._replace(optimizer="adamw-fused") if job.optimizer == "adamw" else job,
    _fsdp(gathers_checkpoint=False, gathers_on_gpu=False),
    _fsdp(reduces_each_batch=True),
    _fsdp(wraps_blocks=True),
    _leaner_loading,
    _smaller_evaluation,
    lambda job: job._replace(has_expandable_segments=True),
)


def _with_free_changes(job: Job, changes: tuple[Callable[[Job], Job], ...] = _FREE_CHANGES) -> Job:
    for change in changes:
        job = change(job)
    return job


def _least(candidate: _Candidate, original: Job, estimator: Estimator) -> Job:
    """Raise a candidate's micro-batch as far as it fits, and drop the free changes it can spare."""
    job, changes = candidate.job, _FREE_CHANGES
    if candidate.steps[0]:
        samples = job.micro_batch * job.accumulation
        sizes = [each for each in _divisors(samples) if 1 < each < original.micro_batch]
        while sizes:
            middle = (len(sizes) - 1) // 2
            larger = _split(job, samples, sizes[middle])
            if _fits(_with_free_changes(larger), estimator):
                job, sizes = larger, sizes[middle + 1 :]
            else:
                sizes = sizes[:middle]
    for change in _FREE_CHANGES:
        fewer = tuple(each for each in changes if each is not change)
        if change(job) != job and _fits(_with_free_changes(job, fewer), estimator):
            changes = fewer
    return _with_free_changes(job, changes)


def _fits(job: Job, estimator: Estimator) -> bool:
    """Try the cheapest test first: a formula, then the allocations, then the allocator."""
    gpu = estimator.limits.gpu
    facts = estimator.tracer.facts(job)
    if gpu and facts.shape:
        least = bound.lower_bound(job, facts.shape, facts.saved_bytes, job.sequence_length or 0)
        if sum(least.values()) * (1 + MARGIN) + gpus.context_bytes(job.gpus) > min(gpu.sizes):
            return False
    for reserves in (False, True):
        figures = estimator.estimate(job, reserves=reserves)
        if {figures.gpu.verdict, figures.host.verdict} - {"fits", "unknown"}:
            return False
    return True
