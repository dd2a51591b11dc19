"""What each engine allocates around the model's own forward and backward pass.

They follow the source of torch 2.13 and DeepSpeed 0.20, and tests compare them with real runs.
"""

from __future__ import annotations

from zdoctor.estimation.allocator import CachingAllocator, ExpandableAllocator
from zdoctor.estimation.device import Device
from zdoctor.estimation.engines.base import Engine
from zdoctor.estimation.engines.fsdp import Fsdp1, Fsdp2
from zdoctor.estimation.engines.replicated import Ddp, Zero0
from zdoctor.estimation.engines.zero3 import Zero3
from zdoctor.estimation.engines.zero12 import Zero12
from zdoctor.estimation.tracer import Tracer
from zdoctor.memory.job import Job
from zdoctor.model.estimate import GpuPhase

_ENGINES: dict[str, type[Engine]] = {
    **{"ddp": Ddp, "fsdp1": Fsdp1, "fsdp2": Fsdp2},
    **{"zero0": Zero0, "zero1": Zero12, "zero2": Zero12, "zero3": Zero3},
}


def simulate(job: Job, tracer: Tracer, *, reserves: bool = True) -> list[GpuPhase]:
    """Return one rank's peaks in each phase. Without `reserves`, only allocations are counted."""
    allocator = ExpandableAllocator if job.has_expandable_segments else CachingAllocator
    job = job._replace(zero=job.zero.for_hidden_size(tracer.facts(job).hidden_size))
    engine = _ENGINES[job.strategy](
        job, tracer.dtypes(job), tracer.training(job), Device(allocator() if reserves else None)
    )
    return engine.run(tracer.evaluation(job))
