"""The result of a memory estimate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zdoctor.model.values import Direction, Location

Verdict = Literal["fits", "tight", "too-big", "unknown"]
# "other" is what an engine or the optimizer holds for a while: gathered parameters, the buffers of
# collectives, and temporary copies.
PARTS = ("parameters", "gradients", "optimizer", "activations", "other")
# From the best to the worst.
VERDICTS: tuple[Verdict, ...] = ("fits", "unknown", "tight", "too-big")


class GpuPhase(NamedTuple):
    """One rank's peaks in one phase of the job."""

    # "loading", "first-step", "steady-step", "evaluation" or "saving".
    name: str
    allocated_bytes: int
    reserved_bytes: int
    # What is allocated at the peak, by the names in PARTS.
    parts: dict[str, int]
    # Where in a step the peak is, such as "the backward pass".
    moment: str


class GpuEstimate(NamedTuple):
    """One rank's peaks over the whole job, and the GPU that they are judged against."""

    allocated_bytes: int
    reserved_bytes: int
    parts: dict[str, int]
    phases: list[GpuPhase]
    # The allowance for CUDA and NCCL, which is in neither peak.
    context_bytes: int
    name: str | None
    capacity_bytes: int | None
    verdict: Verdict

    @property
    def peak(self) -> GpuPhase:
        return max(reversed(self.phases), key=lambda phase: phase.allocated_bytes)


class HostPhase(NamedTuple):
    """The peak of the busiest node in one phase: "loading", "training" or "saving"."""

    name: str
    peak_bytes: int
    # The share of it that is mapped from the model's files, which the kernel can drop and reread.
    mapped_bytes: int = 0


class HostEstimate(NamedTuple):
    """The host memory of the busiest node, for tensors alone."""

    peak_bytes: int
    phases: list[HostPhase]
    capacity_bytes: int | None
    verdict: Verdict


class CheckpointEstimate(NamedTuple):
    """The disk space of the job's checkpoints."""

    bytes: int
    kept_bytes: int
    # How many are kept, or None if that is not known. `kept_bytes` then counts one.
    kept: int | None
    parts: dict[str, int]
    folder: str | None
    free_bytes: int | None
    verdict: Verdict


class Change(NamedTuple):
    """One edit, in the words of the job's files."""

    what: str
    at: Location | None = None


class Suggestion(NamedTuple):
    """Edits that together make the job fit, and its peaks after them."""

    changes: list[Change]
    verdict: Verdict
    allocated_bytes: int
    reserved_bytes: int
    host_bytes: int
    # The flags of `zdoctor estimate` that stand for the edits, as far as there are any.
    flags: list[str]


class Omission(NamedTuple):
    """Something that the job does and that the estimate leaves out."""

    what: str
    # How the estimate errs because of it.
    direction: Direction

    def __str__(self) -> str:
        effect = {"either": "may be off either way"}.get(self.direction)
        return f"{self.what}, so the estimate {effect or 'is ' + self.direction.replace('-', ' ')}."


@dataclass(frozen=True)
class EstimateResult:
    """Everything that an estimate found. `zdoctor.EstimateReport` adds the methods to print it."""

    verdict: Verdict
    # One sentence for each of the GPU, the host and the disk that could be judged.
    reasons: list[str]
    model: str
    parameters: int
    trainable_parameters: int
    # The job in a few words each, such as "ZeRO-2 on 8 GPUs".
    settings: list[str]
    gpu: GpuEstimate
    host: HostEstimate
    checkpoint: CheckpointEstimate
    assumptions: list[str]
    not_modelled: list[Omission]
    suggestions: list[Suggestion]
    # Where the job is created, if it came from files.
    at: Location | None
    # The files that the settings were read from.
    files: Sequence[str] = ()

    @property
    def status(self) -> Literal["pass", "fail", "unknown"]:
        """The verdict in the words of the other commands."""
        if self.verdict in ("tight", "unknown"):
            return "unknown"
        return "pass" if self.verdict == "fits" else "fail"
