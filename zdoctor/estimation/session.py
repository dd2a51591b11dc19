"""One run of `zdoctor estimate`, from the job's settings to the result."""

from __future__ import annotations

from collections.abc import Iterator

from zdoctor.environment.gpus import smallest as local_gpu
from zdoctor.estimation import assumptions, options, suggestions, wording
from zdoctor.estimation.estimator import Estimator, Figures, Limits, wanted_host_bytes
from zdoctor.estimation.options import Overrides
from zdoctor.estimation.reasons import reasons
from zdoctor.estimation.tracer import Tracer
from zdoctor.memory import gpus
from zdoctor.memory.job import Job, Quantization, Zero
from zdoctor.memory.reading import Reading, read_job
from zdoctor.model.environment import gibibytes
from zdoctor.model.errors import UsageError
from zdoctor.model.estimate import Change, EstimateResult, Omission, Suggestion
from zdoctor.model.launch import Gpu
from zdoctor.model.setup import Setup
from zdoctor.model.train_config import zero_sizes
from zdoctor.model.values import Known, Unknown, known_or

_NOTHING_FITS = (
    "No change of the batch, the checkpointing, the engine or the number of GPUs makes it fit with "
    "room to spare; try shorter samples, an adapter or larger GPUs."
)
_NO_SUGGESTION = {
    "fits": ["Nothing needs to change."],
    "unknown": [],
    "tight": [_NOTHING_FITS],
    "too-big": [_NOTHING_FITS],
}


def run_estimate(
    setup: Setup | None, given: Overrides, gpu: Gpu | None, suggests: bool
) -> EstimateResult:
    """`setup` is None for a job that is described by flags alone."""
    job, guesses = reading = options.apply(given, read_job(setup) if setup else None)
    _require_complete(reading, setup)
    limits, notes = _limits(setup, gpu)
    with Tracer() as tracer:
        rows = tracer.facts(job).batch_size
        if rows and (guesses.pop("micro_batch", None) or not (setup or given.micro_batch)):
            job = job._replace(micro_batch=rows)
        job = _fitted_to_model(job, given, setup, tracer)
        estimator = Estimator(tracer, limits)
        figures, facts = estimator.estimate(job), tracer.facts(job)
        parameters = tracer.training(job).parameters
        found: list[Suggestion] = []
        if figures.verdict == "too-big" or (suggests and figures.verdict == "tight"):
            found = [*_suggestions(job, figures, estimator, setup)]
        said = [*reasons(figures, limits.gpu)]
        if not found and (suggests or figures.verdict == "too-big"):
            said += _NO_SUGGESTION[figures.verdict]
        left_out = [Omission(each.text, each.direction) for each in guesses.values()]
        return EstimateResult(
            figures.verdict,
            said,
            job.model.name,
            sum(each.numel for each in parameters),
            sum(each.numel for each in parameters if each.is_trainable),
            assumptions.settings(job, facts, tracer.dtypes(job)),
            *figures,
            [*notes, *assumptions.assumptions(job, facts, tracer.dtypes(job), setup is not None)],
            [*left_out, *assumptions.omissions(job, estimator, setup)],
            found,
            setup.at if setup else None,
        )


def _require_complete(reading: Reading, setup: Setup | None) -> None:
    """Raise UsageError for what is too important to guess."""
    job = reading.job
    options.require_valid(job)
    if not job.model.name:
        where = f" of the job at {setup.at} was not found" if setup else " is not named"
        raise UsageError(
            f"the model{where}; pass --model with a name on the Hub, a folder, or MODULE:FACTORY "
            "for a function that returns (model, batch)."
        )
    if "gpus" in reading.guesses and job.shards > 1:
        raise UsageError(
            f"{job.engine_title} shards the model over an unknown number of GPUs; pass --gpus."
        )
    if job.quantization and not job.adapter and not setup:
        raise UsageError("quantized weights cannot be trained; add an adapter with --lora-rank.")


def _limits(setup: Setup | None, gpu: Gpu | None) -> tuple[Limits, list[str]]:
    """Return the hardware, and a sentence on where its GPU comes from."""
    allocation = setup.launcher.allocation if setup and setup.launcher else None
    memory = known_or(allocation.memory_per_node, None) if allocation else None
    asked = gpus.of_allocation(allocation)
    if gpu:
        return Limits(gpu, memory), []
    if isinstance(asked, Unknown):
        raise UsageError(f"{getattr(allocation and allocation.gpu_type, 'at', '')}: {asked.needs}")
    if isinstance(asked, Known):
        return Limits(asked.value, memory), [f"The GPU is the {asked.value.name} of {asked.at}."]
    gpu = local_gpu()
    return Limits(gpu, memory), [f"The GPU is this machine's {gpu.name}."] if gpu else []


def _fitted_to_model(job: Job, given: Overrides, setup: Setup | None, tracer: Tracer) -> Job:
    """Complete the settings that depend on the model."""
    facts = tracer.facts(job)
    if facts.length_unit and job.sequence_length is None:
        where = f"the job at {setup.at} does not tell" if setup else "nothing says"
        raise UsageError(
            f"{where} how many {facts.length_unit} a sample has, and the activations depend on "
            "it; pass --sequence-length."
        )
    if job.model.is_factory and given.sequence_length:
        raise UsageError("the factory's batch decides the sequence length; leave the flag out.")
    if not job.adapter:
        job = job._replace(quantization=None)
    elif facts.quantization and not job.quantization:
        job = job._replace(quantization=Quantization(facts.quantization[1]))
    if setup and job.framework == "zdoctor":
        sizes = zero_sizes(sum(each.numel for each in tracer.training(job).parameters))
        stated = {key.removeprefix("zero_optimization.") for key in setup.deepspeed}
        defaults = {key: sizes[key] for key in Zero._fields if key in sizes.keys() - stated}
        job = job._replace(zero=job.zero._replace(**defaults))  # type: ignore[arg-type]
    return job


def _suggestions(
    job: Job, figures: Figures, estimator: Estimator, setup: Setup | None
) -> Iterator[Suggestion]:
    disk: list[Change] = []
    if figures.checkpoint.verdict == "too-big":
        fitting = (figures.checkpoint.free_bytes or 0) // figures.checkpoint.bytes - 1
        key = {"transformers": "save_total_limit", "lightning": "save_top_k"}.get(job.framework)
        fewer = f"set {key or 'the number of kept checkpoints'} to {fitting}, or " * (fitting > 0)
        at = getattr(setup and setup.saving.folder, "at", None)
        disk = [Change(f"{fewer}save to a disk with more room", at)]
    found = [(job, figures)]
    if {figures.gpu.verdict, figures.host.verdict} & {"tight", "too-big"}:
        found = suggestions.search(job, estimator)
    more_memory = not found and estimator.limits.host_bytes is not None
    if more_memory:
        roomy = Estimator(estimator.tracer, estimator.limits._replace(host_bytes=None))
        is_enough = figures.gpu.verdict in ("fits", "unknown")
        found = [(job, figures)] if is_enough else suggestions.search(job, roomy)
    for changed, after in found:
        changes = [*wording.changes(job, changed, setup), *disk]
        if more_memory and setup and setup.launcher and setup.launcher.allocation:
            wanted = gibibytes(wanted_host_bytes(changed, after.host.peak_bytes))
            at = getattr(setup.launcher.allocation.memory_per_node, "at", None)
            changes.append(Change(f"ask for {wanted} of host memory with --mem", at))
        gpu = after.gpu
        peaks = gpu.allocated_bytes, gpu.reserved_bytes, after.host.peak_bytes
        yield Suggestion(changes, gpu.verdict, *peaks, wording.flags(job, changed))
