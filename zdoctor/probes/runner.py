"""Run one probe from start to finish: the checks of the hardware, the training runs, the notes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from zdoctor.environment.devices import Devices, choose
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.placement import host_name
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.environment import Fact
from zdoctor.model.errors import UsageError
from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult
from zdoctor.model.train_config import TrainConfig
from zdoctor.probes import blame, checks, hardware, node_checks, notes, ops
from zdoctor.probes.cluster import Cluster
from zdoctor.probes.links import LinkTest
from zdoctor.probes.members import Member, Rank, expected_gpus
from zdoctor.probes.node_checks import Members
from zdoctor.probes.plan import Plan
from zdoctor.probes.prober import Prober, empty_result
from zdoctor.probes.progress import Progress
from zdoctor.probes.request import Prepared, Request, new_folder
from zdoctor.probes.task_runner import SILENCE_S, TaskRunner
from zdoctor.probes.tasks import BUILD_OPS, CHECK_MACHINE, RankTask

_BUILD_TIMEOUT_S = 900.0


def probe_this_machine(request: Request, progress: Progress) -> ProbeResult:
    """Run a probe that no launcher has started."""
    prepared = request.prepare()
    devices = choose(request.gpus, request.cpu, request.deadline, request.share_gpu)
    plan, host = prepared.plan(devices.count, devices.kind == "cpu"), host_name(os.environ, None)
    is_chosen = bool(request.gpus or request.cpu or request.share_gpu)
    expected = (0, "") if is_chosen else expected_gpus(prepared.settings)
    member = Member(host, 0, "", devices.gpus, devices.why_no_gpu, expected)
    gpus = devices.gpus[:1] * devices.count if devices.is_shared else devices.gpus
    ranks = [
        Rank(0, host, n, devices.count, gpus[n] if gpus else None) for n in range(devices.count)
    ]
    found = node_checks.gpus({0: member}, ranks, None)
    failed = [found] if found and found.status == "fail" else []
    with prepared.supervisor(plan, devices) as supervisor:
        if not failed:
            supervisor.workers.start()
        folder = next(e for e in (request.checkpoint_dir, prepared.logs) if e and e.is_dir())
        count = None if failed else len(devices.gpus)
        members = {0: member.inspected(count, folder, supervisor.time_left_s)}
        first = [*failed, node_checks.machine(members, ranks, is_time_cut=False)]
        if failed:
            devices = replace(devices, description="no GPU ranks", kind="cuda")
            return not_started(prepared, devices, first, members, ranks)
        return Probe(prepared, plan, devices, supervisor, progress).run(first, members, ranks)


def not_started(
    prepared: Prepared,
    devices: Devices,
    made: list[ProbeCheck],
    members: Members | None = None,
    ranks: Sequence[Rank] = (),
) -> ProbeResult:
    """Return the result of a probe that one of the checks `made` has stopped before any rank."""
    plan = prepared.plan(devices.count, devices.kind == "cpu")
    cause = next(check for check in made if check.status == "fail")
    facts = node_checks.facts(members) if members else []
    runs = _aborted_runs(plan, devices, cause)
    result = ProbeResult(
        runs, devices.description, {}, notes.warnings(facts), str(prepared.logs), made, facts
    )
    return blame.locate(result, ranks, "SLURM_JOB_ID" in os.environ)


@dataclass
class Probe:
    """A probe, in the process that leads it. `cluster` is None on a single machine."""

    prepared: Prepared
    plan: Plan
    devices: Devices
    supervisor: Supervisor
    progress: Progress
    cluster: Cluster | None = None
    _notes: list[str] = field(default_factory=list)

    def run(self, made: list[ProbeCheck], members: Members, ranks: Sequence[Rank]) -> ProbeResult:
        """`made` are the checks that needed no ranks."""
        logs, parent = self.prepared.logs, self.prepared.request.checkpoint_dir
        hosts = {rank.host for rank in ranks}
        if parent is None and len(hosts) > 1:
            # The temporary directory is local to each node, so use the working directory.
            parent = Path()
        storage = new_folder(parent, "checkpoints") if parent else logs
        runner = TaskRunner(self.supervisor, self.devices, self.progress, self.cluster)
        prober, facts = Prober(runner, storage, self.plan), node_checks.facts(members)
        try:
            self.progress.log(f"Probing on {self.devices.description}; logs go to {logs}")
            runs, later = self._run_checks(prober, made, facts)
        except OSError as error:
            if error.filename is None:
                raise
            raise UsageError(f"cannot write to {error.filename}: {error.strerror}.") from error
        finally:
            is_kept = storage != logs and any(storage.iterdir())
            if storage != logs and not is_kept:
                storage.rmdir()
        said = [
            *notes.on_hardware(self.devices, facts, runner.peak_bytes, len(hosts)),
            *self._notes,
            *notes.on_the_runs(self.plan, runs),
            *dict.fromkeys(prober.notes),
            *[f"The checkpoints of the runs that failed are in {storage}."] * is_kept,
        ]
        versions = {k: v for k in self.plan.packages if (v := members[0].versions.get(k))}
        description, peak = self.devices.description, runner.peak_bytes or None
        result = ProbeResult(
            runs, description, versions, said, str(logs), made + later, facts, peak
        )
        return blame.locate(result, ranks, "SLURM_JOB_ID" in os.environ)

    def _run_checks(
        self, prober: Prober, made: list[ProbeCheck], facts: list[Fact]
    ) -> tuple[list[RunResult], list[ProbeCheck]]:
        devices, found, first = self.devices, list[ProbeCheck](), None
        if self.cluster:
            self.cluster.storage = prober.storage
            found, can_train = self._check_cluster(self.cluster)
            if not can_train:
                stopping = (
                    e for status in ("fail", "unknown") for e in made + found if e.status == status
                )
                cause = min(stopping, key=lambda each: each.name in ("versions", "machine"))
                return _aborted_runs(self.plan, devices, cause), found
        else:
            arguments = {"is_shared": devices.is_shared}
            first = RankTask("devices", CHECK_MACHINE, TrainConfig(), arguments)
        prober.reference()
        built = [self._build_ops(prober, facts)] if self.plan.ops else []
        runs, outcome = self._run_all(prober, first)
        if first:
            least_rate = self.prepared.request.least_rate
            warnings = [] if devices.is_shared else self._notes
            found += hardware.of_devices(outcome, devices, devices.count)
            found.append(hardware.collectives(outcome, devices.count, least_rate, None, warnings))
        return runs, found + built

    def _check_cluster(self, cluster: Cluster) -> tuple[list[ProbeCheck], bool]:
        """Test the nodes that have arrived. Return the checks, and whether all nodes can train."""
        outcome, ranks = node_checks.devices(cluster)
        found = hardware.of_devices(outcome, self.devices, len(cluster.present), is_alone=True)
        if not ranks or not cluster.wait_for_store(min(SILENCE_S, self.supervisor.time_left_s)):
            why = (
                "rank 0 could not start torch's store in time" if ranks else "no node got this far"
            )
            return [*found, ProbeCheck("collectives", "unknown", why)], False
        least_rate = self.prepared.request.least_rate
        test = LinkTest(cluster, ranks, self.devices.kind, least_rate, self.progress, self._notes)
        links, is_connected = test.run()
        storage = node_checks.storage(cluster, ranks)
        is_whole = len(ranks) == self.devices.count and storage.status == "pass"
        return [storage, *found, *links], is_connected and is_whole

    def _run_all(self, prober: Prober, first: RankTask | None) -> tuple[list[RunResult], Outcome]:
        """Return the result of every planned run, and the outcome of the task `first`."""
        plan, spec = self.plan, self.plan.spec and prober.screen_callbacks(self.plan.spec)
        missing = self.prepared.missing
        configs = [config for config in plan.runs if config.strategy not in missing]
        if spec or plan.has_user_model:
            # User and framework code may leave global state, so each run gets new processes.
            outcome = prober.runner.run(first) if first else Outcome([])
            results = [prober.probe([e], spec, is_last=e is configs[-1])[0][0] for e in configs]
        else:
            results, outcome = prober.probe(configs, None, first)
        runs = []
        for number, config in enumerate(plan.runs, 1):
            if why := missing.get(config.strategy):
                run = empty_result(config, spec, self.devices, checks.not_run("skipped", why))
            else:
                run = results.pop(0)
            self.progress.log(
                f"[{number}/{len(plan.runs)}] {config.strategy} {config.precision}: "
                f"{run.status} in {run.duration_s:.1f} s"
            )
            if run.status == "fail" and not prober.runner.start_failure:
                self._notes += self._where_to_look(prober, run, config)
            runs.append(run)
        self._notes[:] = dict.fromkeys(self._notes)
        return runs, outcome

    def _where_to_look(self, prober: Prober, run: RunResult, config: TrainConfig) -> list[str]:
        model = self.prepared.request.model
        if model and prober.reference().first_failure():
            return [f"{model} fails in a single plain process too, so look at its code."]
        control = prober.probe([config], None)[0][0] if self.plan.spec else None
        return notes.on_a_failure(run, control, model)

    def _build_ops(self, prober: Prober, facts: list[Fact]) -> ProbeCheck:
        names = self.plan.ops
        if self.devices.kind == "cpu":
            return ops.not_built(names, facts)
        self.progress.log(
            f"Building DeepSpeed's {' and '.join(names)}. The first build takes a minute or more."
        )
        task = RankTask("ops", BUILD_OPS, TrainConfig(), {"names": names})
        return ops.built(prober.runner.run(task, _BUILD_TIMEOUT_S), names, self.devices.count)


def _aborted_runs(plan: Plan, devices: Devices, cause: ProbeCheck) -> list[RunResult]:
    """Return the results of runs that did not start because of the check `cause`."""
    outcome = "failed" if cause.status == "fail" else "could not be made"
    not_run = checks.not_run("unknown", f"the {cause.name} check {outcome}")
    if cause.name == "arrival":
        not_run[0] = replace(cause, name=not_run[0].name)
    return [empty_result(config, plan.spec, devices, not_run) for config in plan.runs]
