"""`zdoctor.estimate`: predict a job's GPU memory, host memory and disk space."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

from zdoctor.api.check import Names, listed, split_words
from zdoctor.api.checker import Checker, CheckOptions
from zdoctor.estimation.options import Overrides, require_valid
from zdoctor.estimation.session import run_estimate
from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.workspace import Workspace
from zdoctor.memory.gpus import choose
from zdoctor.memory.reading import read_job
from zdoctor.model.errors import UsageError
from zdoctor.model.estimate import EstimateResult
from zdoctor.model.setup import Setup
from zdoctor.reports import formats


class EstimateReport(EstimateResult):
    """The result of `zdoctor.estimate`, with methods that render it or assert that the job fits."""

    def to_text(self) -> str:
        return self.render("text")

    def to_json(self) -> str:
        return self.render("json")

    def render(self, format: str) -> str:
        """Return the report in any format that `zdoctor estimate --format` accepts."""
        return formats.render_estimate(self, format)

    def assert_ok(self) -> None:
        """Raise AssertionError with the text report if the job is too big, or no GPU is named."""
        __tracebackhide__ = True
        if self.verdict == "too-big" or self.gpu.verdict == "unknown":
            raise AssertionError(self.to_text())


def estimate(
    entry: str | os.PathLike[str] | None = None,
    *,
    gpus: int | None = None,
    gpu: str | None = None,
    gpu_memory: float | None = None,
    model: str | os.PathLike[str] | None = None,
    strategy: str | None = None,
    shard_gpus: int | None = None,
    offload: str | None = None,
    precision: str | None = None,
    weight_dtype: str | None = None,
    quantization: str | None = None,
    optimizer: str | None = None,
    micro_batch: int | None = None,
    accumulation: int | None = None,
    sequence_length: int | None = None,
    target_length: int | None = None,
    activation_checkpointing: bool | str | None = None,
    attention: str | None = None,
    fused_loss: bool | None = None,
    expandable_segments: bool | None = None,
    lora_rank: int | None = None,
    lora_targets: str | Sequence[str] | None = None,
    trust_remote_code: bool = False,
    suggest: bool = False,
    target: Names = (),
    arguments: str | Sequence[str | os.PathLike[str]] = (),
) -> EstimateReport:
    """Predict one rank's peak GPU memory, a node's host memory and the checkpoints' size.

    `entry` is a script, config or folder to take the settings from, and `arguments` are the
    script's own. The other keywords are the flags of `zdoctor estimate`, and take precedence.
    `gpu_memory` is in GiB, and `activation_checkpointing` may also be "selective".

    Raises UsageError if the model cannot be found or built, or a needed setting is not known.
    """
    keywords = locals()
    given = Overrides(*(keywords[name] for name in Overrides._fields))
    require_valid(given)
    card = choose(gpu, gpu_memory)
    if arguments and entry is None:
        raise UsageError("arguments are a script's, so name the script too.")
    options = CheckOptions(gpus, target=listed(target), arguments=split_words(arguments))
    workspace = Checker(options).new_workspace()
    setup = None if entry is None else _only_job(os.fspath(entry), workspace)
    result = run_estimate(setup, given, card, suggest)
    return EstimateReport(**vars(dataclasses.replace(result, files=[*workspace.kinds])))


def _only_job(path: str, workspace: Workspace) -> Setup:
    jobs = [each for each in find_setups([path], workspace) if each.at and each.trains]
    for fault in workspace.faults.unparsable_files:
        raise UsageError(f"{fault.at.path}:{fault.at.line}: {fault.message}.")
    for fault in workspace.faults.missing_files:
        raise UsageError(f"{fault.at.path}:{fault.at.line}: {fault.message} does not exist.")
    if not jobs:
        raise UsageError(
            f"{path} contains no training job that the estimate can take settings from."
        )
    if len(jobs) > 1 and len({read_job(each).job for each in jobs}) > 1:
        places = (job.launcher.at if job.launcher and job.launcher.at else job.at for job in jobs)
        lines = ", ".join(dict.fromkeys(f"{at.path}:{at.line}" for at in places if at))
        raise UsageError(
            f"{path} contains {len(jobs)} jobs with different settings ({lines}); pass just one, "
            "with its arguments after '--'."
        )
    return jobs[0]
