"""Run one `zdoctor probe` from start to finish: global checks, training runs and report notes."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from zdoctor import environment
from zdoctor.environment.devices import Devices, choose_or_join, missing_package
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.environment import EnvironmentReport, gibibytes
from zdoctor.model.errors import UsageError
from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult
from zdoctor.model.train_config import TrainConfig
from zdoctor.model.trainer_spec import TITLES
from zdoctor.probes import checks, hardware, nodes, ops
from zdoctor.probes.plan import Plan, Settings, make_plan, precisions_for, strategies_for
from zdoctor.probes.prober import Prober
from zdoctor.probes.progress import Progress
from zdoctor.probes.task_runner import SILENCE_S, RankTask, TaskRunner
from zdoctor.train import launcher
from zdoctor.train.text_files import text_path

_BUILD_TIMEOUT_S = 900.0
# Reserved from the time limit, for collecting the ranks' stacks and stopping them.
_SHUTDOWN_S = 1.5


@dataclass(frozen=True)
class Request:
    """The arguments of one probe, with its config file already read into `settings`."""

    settings: Settings
    gpus: int | None
    cpu: int | None
    share_gpu: bool
    strategy: str | Sequence[str] | None
    precision: str | Sequence[str] | None
    model: str | None
    timeout_s: float | None
    log_dir: Path | None
    checkpoint_dir: Path | None


def run_probe(
    request: Request, progress: Progress, publish: Callable[[ProbeResult], ProbeResult]
) -> ProbeResult:
    """Plan and run a probe, and return its result.

    Under torchrun or srun, one process calls `publish`. The others receive the result after that
    call returns.
    """
    if request.timeout_s is not None and not request.timeout_s > 0:
        raise UsageError("the timeout must be more than 0 seconds.")
    deadline = time.monotonic() + (request.timeout_s or math.inf) - _SHUTDOWN_S
    strategies = strategies_for(request.strategy, request.settings)
    precisions = precisions_for(request.precision, request.settings)
    missing = {name: why for name in strategies if (why := missing_package(name))}
    # Unless the user named the strategies, skip those whose engine is not installed.
    if missing and (request.strategy is not None or len(missing) == len(strategies)):
        raise UsageError(next(iter(missing.values())))
    devices = choose_or_join(request.gpus, request.cpu, deadline, request.share_gpu)
    on_cpu = devices.kind == "cpu"
    plan = make_plan(request.settings, strategies, precisions, devices.count, on_cpu, request.model)
    if not plan.has_user_model:
        text_path(plan.reference)
    logs = _new_folder(request.log_dir, "logs")

    runnable = [name for name in strategies if name not in missing]
    build_environment = {"TORCH_EXTENSIONS_DIR": str(ops.build_folder(environment.versions()))}
    with launcher.new_supervisor(
        devices,
        logs,
        runnable,
        deadline,
        SILENCE_S,
        plan.modules,
        build_environment if plan.ops else {},
    ) as supervisor:
        probe = _Probe(request, plan, devices, supervisor, progress, deadline, logs, missing)
        if not devices.placement:
            return publish(probe.lead())
        if not devices.is_main:
            return probe.follow(publish)
        supervisor.coordinator = coordinator = nodes.gather(supervisor, devices.placement, deadline)
        try:
            result = publish(probe.lead())
            coordinator.broadcast("end", report=asdict(result))
        except UsageError as error:
            coordinator.broadcast("end", usage_error=str(error))
            raise
        finally:
            coordinator.close()
        return result


@dataclass
class _Probe:
    """The state of one probe in one process."""

    request: Request
    plan: Plan
    devices: Devices
    supervisor: Supervisor
    progress: Progress
    deadline: float
    logs: Path
    # For each strategy that cannot run, the reason.
    missing: dict[str, str]

    def follow(self, publish: Callable[[ProbeResult], ProbeResult]) -> ProbeResult:
        """Take part in a probe that rank 0 coordinates, and return its result."""
        placement, logs = self.devices.placement, self.logs
        assert placement
        result = nodes.follow(
            self.supervisor,
            placement,
            self.devices.kind,
            lambda: self._inspect(logs),
            self.deadline,
        )
        if isinstance(result, ProbeResult):
            return result
        arrival = ProbeCheck("arrival", "fail", result, (0,))
        runs = self._aborted_runs(self._prober(logs), arrival)
        result = ProbeResult(runs, self.devices.description, {}, [], str(logs), [arrival])
        self.progress.log(f"Rank {placement.rank}: {arrival.detail}.")
        return result if placement.local_rank else publish(result)

    def lead(self) -> ProbeResult:
        """Run the probe, as rank 0 or as the only process that the user started."""
        devices, logs, coordinator = self.devices, self.logs, self.supervisor.coordinator
        self.supervisor.workers.start()
        parent = self.request.checkpoint_dir
        if coordinator and parent is None and nodes.has_several_hosts(coordinator):
            # The temporary directory is local to each node, so use the working directory.
            parent = Path()
        storage = _new_folder(parent, "checkpoints") if parent else logs
        try:
            self.progress.log(f"Probing on {devices.description}; logs go to {logs}")
            result = self._run_checks(self._prober(storage))
        except OSError as error:
            if error.filename is None:
                raise
            raise UsageError(f"cannot write to {error.filename}: {error.strerror}.") from error
        finally:
            is_kept = storage != logs and any(storage.iterdir())
            if storage != logs and not is_kept:
                storage.rmdir()
        kept = [f"The checkpoints of the runs that failed are in {storage}."] * is_kept
        return replace(result, notes=result.notes + kept)

    def _run_checks(self, prober: Prober) -> ProbeResult:
        devices, plan, coordinator = self.devices, self.plan, self.supervisor.coordinator
        report, global_checks, notes = self._inspect(prober.storage), [], [*plan.notes]
        if coordinator:
            handshakes = {0: nodes.describe(report, devices.kind), **coordinator.handshakes}
            global_checks += [
                nodes.arrival(coordinator, handshakes),
                nodes.versions(handshakes, plan.packages),
            ]
            report = replace(report, facts=nodes.all_facts(handshakes))
        global_checks.append(hardware.machine(report))
        if coordinator and not coordinator.absent:
            storage_outcome = prober.runner.run(
                _device_task(
                    "storage",
                    "zdoctor.probes.worker.devices:check_storage",
                    folder=prober.storage,
                )
            )
            global_checks.append(
                hardware.storage(storage_outcome, prober.storage.parent, devices.count)
            )
        blockers = (
            c for c in global_checks if c.name in ("arrival", "storage") and c.status == "fail"
        )
        if blocker := next(blockers, None):
            runs = self._aborted_runs(prober, blocker)
        else:
            prober.reference()
            built = [self._build_ops(prober, report)] if plan.ops else []
            runs, device_outcome = self._run_all(prober, notes)
            global_checks.append(
                hardware.arithmetic(device_outcome, devices.count, devices.is_shared)
            )
            global_checks += [hardware.collectives(device_outcome, devices.count), *built]
        versions = {
            name: report.versions[name] for name in plan.packages if name in report.versions
        }
        notes = [
            *self._hardware_notes(report, prober.runner.peak_bytes),
            *notes,
            *dict.fromkeys(prober.notes),
        ]
        logs, peak = str(self.logs), prober.runner.peak_bytes or None
        return ProbeResult(
            runs, devices.description, versions, notes, logs, global_checks, report.facts, peak
        )

    def _prober(self, storage: Path) -> Prober:
        return Prober(TaskRunner(self.supervisor, self.devices, self.progress), storage, self.plan)

    def _run_all(self, prober: Prober, notes: list[str]) -> tuple[list[RunResult], Outcome]:
        """Return the result of every planned run, and the outcome of the device test."""
        plan, spec = self.plan, self.plan.spec and prober.screen_callbacks(self.plan.spec)
        device_task = _device_task("devices", "zdoctor.probes.worker.devices:check_device")
        configs = [config for config in plan.runs if config.strategy not in self.missing]
        if spec or plan.has_user_model:
            # User and framework code may leave global state, so each run gets new processes.
            device_outcome, groups = (
                prober.runner.run(device_task),
                [[config] for config in configs],
            )
            results = [prober.probe(e, spec, is_last=e is groups[-1])[0][0] for e in groups]
        else:
            results, device_outcome = prober.probe(configs, None, device_task)
        runs = []
        for number, config in enumerate(plan.runs, 1):
            if why := self.missing.get(config.strategy):
                run = replace(
                    prober.empty_result(config, spec), checks=checks.not_run("skipped", why)
                )
            else:
                run = results.pop(0)
            self.progress.log(
                f"[{number}/{len(plan.runs)}] {config.strategy} {config.precision}: "
                f"{run.status} in {run.duration_s:.1f} s"
            )
            if spec and run.status == "fail":
                notes[:0] = _control_run_notes(run, prober.probe([config], None)[0][0])
            runs.append(run)
        return runs, device_outcome

    def _build_ops(self, prober: Prober, report: EnvironmentReport) -> ProbeCheck:
        names = self.plan.ops
        if self.devices.kind == "cpu":
            return ops.not_built(names, report.facts)
        self.progress.log(
            f"Building DeepSpeed's {' and '.join(names)}. The first build takes a minute or more."
        )
        outcome = prober.runner.run(
            _device_task("ops", "zdoctor.probes.worker.ops:build", names=names), _BUILD_TIMEOUT_S
        )
        return ops.built(outcome, names, self.devices.count)

    def _aborted_runs(self, prober: Prober, cause: ProbeCheck) -> list[RunResult]:
        """Return the results of runs that did not start because the check `cause` failed."""
        not_run_checks = checks.not_run("unknown", f"the {cause.name} check failed")
        if cause.name == "arrival":
            not_run_checks[0] = replace(cause, name=not_run_checks[0].name)
        return [
            replace(prober.empty_result(config, self.plan.spec), checks=not_run_checks)
            for config in self.plan.runs
        ]

    def _inspect(self, folder: Path) -> EnvironmentReport:
        devices = self.devices
        local_ranks = devices.placement.local_size if devices.placement else devices.count
        count = 0 if devices.kind == "cpu" else 1 if devices.is_shared else local_ranks
        return environment.inspect(folder, count, max(self.supervisor.time_left_s, 0))

    def _hardware_notes(self, report: EnvironmentReport, peak_bytes: int) -> list[str]:
        """Return notes on the machine, and on what this hardware leaves untested."""
        notes = [self.devices.notice] if self.devices.notice else []
        # The `ops` check reports missing build tools, and only if the setup needs an op.
        warnings = (
            f for f in report.facts if f.severity == "warning" and f.topic != "DeepSpeed ops"
        )
        notes += [f"Warning: {fact.text}." for fact in warnings]
        if self.devices.kind == "cpu":
            notes.append("CPU ranks test the engines, but not CUDA, NCCL or any GPU.")
        if self.devices.is_shared:
            notes.append(
                "All ranks shared one GPU (--share-gpu). That tests CUDA and NCCL, but no other "
                "GPU and no link between GPUs. The reported bandwidth is that of loopback."
            )
        return notes + [f"Peak GPU memory per rank: {gibibytes(peak_bytes)}."] * bool(peak_bytes)


def _device_task(label: str, task: str, **arguments: object) -> RankTask:
    return RankTask(label, task, TrainConfig(), arguments)


def _control_run_notes(run: RunResult, control: RunResult) -> list[str]:
    """Say where to look for a failure, given a `control` run under the reference trainer."""
    what = f"With the same settings ({run.strategy}, {run.precision}), the reference trainer"
    if control.status == "pass":
        return [f"{what} passes: look at {TITLES[run.trainer]}, its arguments and its callbacks."]
    failed = ", ".join(check.name for check in control.checks if check.status == "fail")
    return [f"{what} fails too ({failed}): look at the settings or the machine."] * bool(failed)


def _new_folder(parent: Path | None, content: str) -> Path:
    """Create a new directory, so that a probe overwrites nothing and reads nothing stale."""
    try:
        if parent is not None:
            parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="zdoctor-probe-", dir=parent))
    except OSError as error:
        where = parent or tempfile.gettempdir()
        raise UsageError(f"cannot write {content} to {where}: {error.strerror}.") from error
    # Keep a relative path relative, so that each node resolves it in its own working directory.
    return parent / folder.name if parent else folder
