"""One `zdoctor probe`: the unsharded reference, then each run and its resume."""

from __future__ import annotations

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from zdoctor import machine
from zdoctor.launch.events import Event
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.errors import UsageError
from zdoctor.model.job import Job
from zdoctor.model.runs import ProbeResult, RunResult
from zdoctor.probes import agreement, checks, hardware
from zdoctor.probes.plan import SAVE_AT, STEPS, Config, make_plan, precisions_for, strategies_for
from zdoctor.probes.progress import Progress
from zdoctor.train import driver
from zdoctor.train.code import Code
from zdoctor.train.devices import Devices, choose, missing_package
from zdoctor.train.store import RunFolder
from zdoctor.train.text import text_path

# A run that sends nothing for this long is hung. Imports from a slow disk must fit in it.
_SILENCE_S = 300.0
_LEAST_SILENCE_S = 20.0
# Kept back from the time limit, to question the ranks and to stop them.
_WIND_DOWN_S = 1.5
_REOPENED_STEPS = 3
_TASKS = "zdoctor.train.examination"


def run_probe(
    config: Config,
    *,
    gpus: int | None,
    cpu: int | None,
    strategy: str | Sequence[str] | None,
    precision: str | Sequence[str] | None,
    timeout_s: float | None,
    log_dir: Path | None,
    progress: Progress,
    checkpoint_dir: Path | None = None,
) -> ProbeResult:
    if timeout_s is not None and not timeout_s > 0:
        raise UsageError("the timeout must be more than 0 seconds.")
    deadline = time.monotonic() + (timeout_s or math.inf) - _WIND_DOWN_S
    strategies, precisions = strategies_for(strategy, config), precisions_for(precision, config)
    missing = {name: why for name in strategies if (why := missing_package(name))}
    # With no strategy named, the engines that are installed are enough.
    if missing and (strategy is not None or len(missing) == len(strategies)):
        raise UsageError(next(iter(missing.values())))
    devices = choose(gpus, cpu, deadline)
    plan = make_plan(config, strategies, precisions, devices.count)
    text_path(plan.reference)
    storage = _new_folder(checkpoint_dir, "checkpoints") if checkpoint_dir else None
    logs = _new_folder(log_dir, "logs")
    found = machine.inspect(storage or logs, devices.count if devices.kind == "cuda" else 0)

    progress.say(f"Probing on {devices.description}; logs go to {logs}")
    runs = []
    runnable = [name for name in strategies if name not in missing]
    with devices.supervisor(logs, runnable, deadline, _SILENCE_S) as supervisor:
        prober = _Prober(supervisor, devices, progress, storage or logs)
        reference = prober.train("unsharded", plan.reference, range(1, STEPS + 1))
        exercised = prober.exercise(plan.reference)
        for number, job in enumerate(plan.runs, 1):
            # One hang must leave time for the runs after it.
            if timeout_s and number < len(plan.runs):
                half = (deadline - time.monotonic()) / 2
                supervisor.silence_s = min(_SILENCE_S, max(half, _LEAST_SILENCE_S))
            run = prober.probe(job, reference, missing.get(job.strategy))
            progress.say(
                f"[{number}/{len(plan.runs)}] {job.strategy} {job.precision}: "
                f"{run.status} in {run.duration_s:.1f} s"
            )
            runs.append(run)

    notes = [devices.notice] if devices.notice else []
    if storage:
        shutil.rmtree(storage / "unsharded", ignore_errors=True)
        if any(storage.iterdir()):
            notes.append(f"The checkpoints of the runs that did not pass are in {storage}.")
        else:
            storage.rmdir()
    # The probe builds no op, so `zdoctor env` is the place for what is missing there.
    warnings = (f for f in found.facts if f.severity == "warning" and f.topic != "DeepSpeed ops")
    notes += [f"Warning: {fact.text}." for fact in warnings]
    if devices.kind == "cpu":
        notes.append("CPU ranks test the engines, but not CUDA, NCCL or any GPU.")
    versions: dict[str, str] = {
        name: found.versions[name] for name in ("torch", "deepspeed") if name in found.versions
    }
    once = [
        hardware.machine(found),
        hardware.arithmetic(exercised, devices.count),
        hardware.collectives(exercised, devices.count),
    ]
    return ProbeResult(
        runs, devices.description, versions, notes + plan.notes, str(logs), once, found.facts
    )


@dataclass
class _Prober:
    supervisor: Supervisor
    devices: Devices
    progress: Progress
    storage: Path

    def exercise(self, job: Job) -> Outcome:
        if self.supervisor.out_of_time:
            return Outcome([])
        job = replace(job, strategy="ddp")
        return driver.run_task(
            self.supervisor, "devices", f"{_TASKS}:exercise", job, self.devices, Code(), {}
        )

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
        reopened = None if isinstance(resumed, str) else self._reopen(name, job)
        expected = driver.losses_of(reference)
        result = replace(
            result,
            checks=[
                checks.finished(run),
                checks.loss_falls(run, expected),
                checks.parity(run, reference, job.precision),
                checks.round_trip(run, resumed, job.precision),
                agreement.gradient_norm(run, reference, job.precision),
                agreement.replicas(run, self.devices.count, job.precision),
                agreement.portable(run, reopened, self.devices.count, job.precision),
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
            return self._run(label, "train_and_compare", job, self.devices, name, steps, show)

    def _reopen(self, name: str, job: Job) -> Outcome:
        steps = range(SAVE_AT + 1, SAVE_AT + _REOPENED_STEPS + 1)
        job, alone = replace(job, shard_ranks=0), replace(self.devices, count=1)
        return self._run(f"{name}-reopened", "reopen", job, alone, name, steps, lambda _: None)

    def _run(
        self,
        label: str,
        task: str,
        job: Job,
        devices: Devices,
        name: str,
        steps: range,
        show: Callable[[Event], None],
    ) -> Outcome:
        folder = self._folder(name)
        folder.path.mkdir(exist_ok=True)
        folder.rewind_metrics(steps.start - 1)
        arguments = {"output": folder.path.absolute(), "steps": steps}
        return driver.run_task(
            self.supervisor, label, f"{_TASKS}:{task}", job, devices, Code(), arguments, show
        )

    def _resume(self, name: str, job: Job) -> Outcome | str:
        checkpoint, damaged = self._folder(name).newest_checkpoint()
        if checkpoint is None:
            return damaged[0] if damaged else f"the checkpoint of step {SAVE_AT} is not there"
        return self.train(name, job, range(checkpoint.step + 1, STEPS + 1))

    def _folder(self, name: str) -> RunFolder:
        return RunFolder(self.storage / name)


def _new_folder(parent: Path | None, content: str) -> Path:
    """Always a new folder, so that a probe overwrites nothing and reads nothing stale."""
    try:
        if parent is not None:
            parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="zdoctor-probe-", dir=parent))
    except OSError as error:
        where = parent or tempfile.gettempdir()
        raise UsageError(f"cannot write {content} to {where}: {error.strerror}.") from error
