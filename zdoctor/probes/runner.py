"""One `zdoctor probe`: the unsharded reference, then each run and its resume."""

from __future__ import annotations

import math
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from zdoctor.launch.outcome import Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.errors import UsageError
from zdoctor.model.job import Job
from zdoctor.model.runs import ProbeResult, RunResult
from zdoctor.probes import checks
from zdoctor.probes.plan import SAVE_AT, STEPS, make_plan, precisions_for, strategies_for
from zdoctor.probes.progress import Progress
from zdoctor.train import driver
from zdoctor.train.devices import Devices, choose, missing_package
from zdoctor.train.store import RunFolder
from zdoctor.train.text import text_path

# A run that sends nothing for this long is hung. Imports from a slow disk must fit in it.
_SILENCE_S = 300.0


def run_probe(
    config: Job | None,
    *,
    gpus: int | None,
    cpu: int | None,
    strategy: str | Sequence[str] | None,
    precision: str | Sequence[str] | None,
    timeout_s: float | None,
    log_dir: Path | None,
    progress: Progress,
) -> ProbeResult:
    if timeout_s is not None and not timeout_s > 0:
        raise UsageError("the timeout must be more than 0 seconds.")
    deadline = time.monotonic() + (timeout_s or math.inf)
    strategies, precisions = strategies_for(strategy, config), precisions_for(precision, config)
    missing = {name: why for name in strategies if (why := missing_package(name))}
    # With no strategy named, the engines that are installed are enough.
    if missing and (strategy is not None or len(missing) == len(strategies)):
        raise UsageError(next(iter(missing.values())))
    devices = choose(gpus, cpu, deadline)
    plan = make_plan(config, strategies, precisions, devices.count)
    text_path(plan.reference)
    logs = _new_log_dir(log_dir)

    progress.say(f"Probing on {devices.description}; logs go to {logs}")
    runs = []
    runnable = [name for name in strategies if name not in missing]
    with devices.supervisor(logs, runnable, deadline, _SILENCE_S) as supervisor:
        prober = _Prober(supervisor, devices, progress)
        reference = prober.train("unsharded", plan.reference, range(1, STEPS + 1))
        for number, job in enumerate(plan.runs, 1):
            run = prober.probe(job, reference, missing.get(job.strategy))
            progress.say(
                f"[{number}/{len(plan.runs)}] {job.strategy} {job.precision}: "
                f"{run.status} in {run.duration_s:.1f} s"
            )
            runs.append(run)

    notes = [devices.notice] if devices.notice else []
    if devices.kind == "cpu":
        notes.append("CPU ranks test the engines, but not CUDA, NCCL or any GPU.")
    return ProbeResult(runs, devices.description, _versions(), notes + plan.notes, str(logs))


@dataclass
class _Prober:
    supervisor: Supervisor
    devices: Devices
    progress: Progress

    def probe(self, job: Job, reference: Outcome, missing: str | None) -> RunResult:
        result = RunResult(job.strategy, job.precision, self.devices.kind, self.devices.count, [])
        if missing:
            return replace(result, checks=checks.not_run("skipped", missing))
        if self.supervisor.out_of_time:
            why = "the time limit passed before this run began"
            if reference.failure:
                why += f"; in the unsharded run, {reference.failure.detail}"
            return replace(result, checks=checks.not_run("unknown", why))

        started, name = time.monotonic(), f"{job.strategy}-{job.precision}"
        run = self.train(name, job, range(1, STEPS + 1))
        if reason := driver.unsupported(run):
            return replace(result, checks=checks.not_run("unknown", reason))
        resumed = "the run did not finish" if run.failure else self._resume(name, job)
        expected = driver.losses_of(reference)
        result = replace(
            result,
            checks=[
                checks.finished(run),
                checks.loss_falls(run, expected),
                checks.parity(run, reference, job.precision),
                checks.round_trip(run, resumed, job.precision),
            ],
            losses=list(driver.losses_of(run).values()),
            reference_losses=list(expected.values()),
            resumed_losses=[]
            if isinstance(resumed, str)
            else [*driver.losses_of(resumed).values()],
            duration_s=round(time.monotonic() - started, 2),
        )
        if result.status == "pass":
            shutil.rmtree(self._folder(name).path, ignore_errors=True)
        return result

    def train(self, name: str, job: Job, steps: range) -> Outcome:
        label = name if steps.start == 1 else f"{name}-resumed"
        with self.progress.steps(label, len(steps)) as show:
            return driver.run_ranks(
                self.supervisor,
                label,
                job,
                self.devices,
                self._folder(name),
                steps,
                save_last=False,
                on_event=show,
            )

    def _resume(self, name: str, job: Job) -> Outcome | str:
        checkpoint, damaged = self._folder(name).newest_checkpoint()
        if checkpoint is None:
            return damaged[0] if damaged else f"the checkpoint of step {SAVE_AT} is not there"
        return self.train(name, job, range(checkpoint.step + 1, STEPS + 1))

    def _folder(self, name: str) -> RunFolder:
        return RunFolder(self.supervisor.log_dir / name)


def _new_log_dir(parent: Path | None) -> Path:
    """Always a new folder, so that a probe overwrites nothing and reads nothing stale."""
    try:
        if parent is not None:
            parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="zdoctor-probe-", dir=parent))
    except OSError as error:
        where = parent or tempfile.gettempdir()
        raise UsageError(f"cannot write logs to {where}: {error.strerror}.") from error


def _versions() -> dict[str, str]:
    versions = {}
    for package in ("torch", "deepspeed"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
