"""The rule for a job that cannot fit its GPUs."""

from collections.abc import Iterator
from importlib import import_module

from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, Unknown, known_or
from zdoctor.rules.base import Violation, label, rule


@rule("error", "torch")
def gpu_memory_exceeded(setup: Setup) -> Iterator[Violation | Unknown]:
    """Even a lower bound on one rank's memory is more than its GPU has.

    The bound counts only the weights, gradients, optimizer state and activations that must exist at
    one time, from the model's `config.json`. A job that passes may still not fit, and
    `zdoctor estimate` tells. The GPU is that of `--gpu`, or of `--gres` or `--constraint` in the
    sbatch script. Samples may be shorter than their limit, unless they are packed or padded to it.
    So it is a warning if the job would fit with samples of a quarter of that length.
    """
    allocation = setup.launcher and setup.launcher.allocation
    named = (setup.gpu, *((allocation.gpu_type, allocation.constraint) if allocation else ()))
    if not setup.trains or not any(isinstance(each, Known) for each in named):
        return
    # Imported late, to keep a check that knows no GPU fast.
    found = import_module("zdoctor.memory.excess").find_excess(setup)
    if isinstance(found, Absent):
        return
    if isinstance(found, Unknown):
        yield found
        return
    job, parts, gpu, is_certain = found.value
    listed = ", ".join(f"{_gib(size)} for the {name}" for name, size in parts.items() if size)
    samples = f" with samples of {job.sequence_length} tokens" * ("activations" in parts)
    engine = f"Under {job.engine_title} on {job.gpus} GPUs, each" if job.gpus > 1 else "The"
    yield Violation(
        f"{engine} GPU needs at least {_gib(sum(parts.values()))}{samples}: {listed}. The "
        f"{gpu.value.name} has {_gib(max(gpu.value.sizes))}, so the job runs out of memory"
        f"{'' if is_certain else ' unless its samples are much shorter'}.",
        "run `zdoctor estimate` on this job, which lists the least costly changes that fit.",
        [
            *label(gpu, "the GPU"),
            *label(setup.model.name, "the model"),
            *(label(setup.micro_batch, "the micro-batch") if "activations" in parts else ()),
            *(label(setup.model.sequence_length, "the length") if "activations" in parts else ()),
            *label(
                setup.zero_stage if known_or(setup.zero_stage, None) else setup.engine, "the engine"
            ),
        ],
        None if is_certain else "warning",
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
