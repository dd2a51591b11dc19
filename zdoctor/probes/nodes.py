"""Run a probe under a launcher: the processes meet, the first leads, and all get its report."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from zdoctor.environment.devices import Devices, find_gpus
from zdoctor.launch import coordinator
from zdoctor.launch.events import Event
from zdoctor.launch.placement import Placement, host_name
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.errors import UsageError
from zdoctor.model.probe import ProbeCheck, ProbeResult
from zdoctor.probes import node_checks
from zdoctor.probes.cluster import Cluster
from zdoctor.probes.members import Member, Rank, assign_ranks, expected_gpus
from zdoctor.probes.orders import Orders
from zdoctor.probes.progress import Progress
from zdoctor.probes.request import Prepared, Request
from zdoctor.probes.runner import Probe, not_started

# How long the processes get to connect, and then to list and inspect their GPUs. Under --timeout,
# each gets at most this share of it.
_ARRIVAL_S, _ARRIVAL_SHARE = 120.0, 0.5
_INSPECTION_S, _INSPECTION_SHARE = 320.0, 0.6
# How long rank 0 waits for the others if it only has an error to tell them.
_ERROR_WAIT_S = 10.0
# How long the other processes wait for the report after the time limit.
_GRACE_S = 30.0
Publish = Callable[[ProbeResult], ProbeResult]


class Process:
    """One of the processes that a launcher started."""

    def __init__(self, request: Request, placement: Placement, progress: Progress) -> None:
        self._request, self._placement, self._progress = request, placement, progress
        now, left_s = time.monotonic(), request.deadline - time.monotonic()
        self._arrive_by = now + min(_ARRIVAL_S, left_s * _ARRIVAL_SHARE)
        self._inspect_by = now + min(_INSPECTION_S, left_s * _INSPECTION_SHARE)
        self._is_time_cut = left_s * _INSPECTION_SHARE < _INSPECTION_S
        self._member = Member(host_name(os.environ, placement), placement.local_rank)
        self._prepared: Prepared | None = None

    def lead(self, publish: Publish) -> ProbeResult:
        placement = self._placement
        try:
            peers = coordinator.Coordinator(placement)
        except OSError as error:
            where = f"{placement.address}:{placement.port}"
            raise UsageError(f"rank 0 cannot listen at {where}: {error.strerror}.") from None
        try:
            if placement.has_store:
                self._share_port(peers.port)
            self._describe()
            if not self._prepared:
                soon = min(time.monotonic() + _ERROR_WAIT_S, self._arrive_by)
                peers.accept_peers(soon, soon)
                raise UsageError(self._member.error)
            peers.accept_peers(self._arrive_by, self._inspect_by)
            result = publish(self._probe(peers, self._prepared))
            problems = [fact for fact in result.environment if fact.severity]
            peers.broadcast("end", report=asdict(replace(result, environment=problems)))
        except UsageError as error:
            peers.broadcast("end", usage_error=str(error))
            raise
        finally:
            peers.close()
        return result

    def follow(self, publish: Publish) -> ProbeResult:
        placement, host = self._placement, self._member.host
        try:
            port = self._share_port(None) if placement.has_store else placement.port
            greeting = {"host": host, "local_rank": placement.local_rank}
            connection = coordinator.join(placement, port, greeting, self._arrive_by)
        except OSError as error:
            where = f"{placement.address}:{placement.port}"
            why = f"rank 0 never arrived at {where}, or cannot be reached from {host} ({error})"
            return self._alone(why, publish)
        with contextlib.closing(connection):
            self._describe()
            connection.send({**self._member._asdict(), "is_complete": True})
            last = self._serve(coordinator.Follower(connection, self._request.deadline + _GRACE_S))
        if last is None:
            return self._alone("rank 0 was lost before it sent its report", publish)
        if "usage_error" in last:
            raise UsageError(last["usage_error"])
        return ProbeResult.from_dict(last["report"])

    def _alone(self, why: str, publish: Publish) -> ProbeResult:
        """Return the result of a process that has no rank 0 to get one from."""
        self._progress.log(f"Rank {self._placement.rank}: {why}.")
        prepared = self._prepared or self._request.prepare()
        check = ProbeCheck("arrival", "fail", why, (0,))
        result = not_started(prepared, self._devices("cpu", self._placement.world_size, 1), [check])
        return result if self._placement.local_rank else publish(result)

    def _share_port(self, port: int | None) -> int:
        """Pass the coordinator's port through torchrun's store, which has taken MASTER_PORT."""
        arguments = {"port": port, "timeout_s": max(self._arrive_by - time.monotonic(), 1)}
        task, placement = "zdoctor.probes.worker.rendezvous:share_port", self._placement
        with (
            tempfile.TemporaryDirectory() as logs,
            Supervisor(Path(logs), deadline=self._inspect_by, placement=placement) as supervisor,
        ):
            outcome = supervisor.run("rendezvous", task, arguments, placement.world_size)
        if not outcome.of_kind("port") and port is None:
            raise TimeoutError("it is not in torchrun's store")
        return next((int(event["number"]) for event in outcome.of_kind("port")), 0)

    def _describe(self) -> None:
        """Read the setup and inspect this node. What goes wrong is for rank 0 to report."""
        request, member = self._request, self._member
        try:
            if request.share_gpu:
                launcher = self._placement.launcher
                raise UsageError(f"--share-gpu starts its own ranks; run it without {launcher}.")
            self._prepared = prepared = request.prepare()
        except UsageError as error:
            self._member = member._replace(error=str(error))
            return
        member = member._replace(logs=str(prepared.logs.absolute()))
        if request.cpu is None:
            expected = expected_gpus(prepared.settings)
            if request.gpus and not expected[0]:
                expected = 1, f"--gpus is {request.gpus}"
            try:
                gpus, why_none = find_gpus(self._inspect_by)
            except UsageError as error:
                if time.monotonic() >= self._inspect_by:
                    raise
                self._member = member._replace(error=str(error))
                return
            member = member._replace(gpus=tuple(gpus), why_no_gpu=why_none, expected_gpus=expected)
        count = None if member.gpus or member.expected_gpus[0] else 0
        if member.gpus and self._placement.is_one_per_gpu:
            count = max(self._placement.local_size, member.local_rank + 1)
        folder = request.checkpoint_dir or Path()
        left_s = self._inspect_by - time.monotonic() - 1
        self._member = member.inspected(count, folder if folder.is_dir() else Path(), left_s)

    def _probe(self, peers: coordinator.Coordinator, prepared: Prepared) -> ProbeResult:
        request, placement = self._request, self._placement
        members = {n: Member.from_json(each) for n, each in sorted(peers.handshakes.items())}
        members = {0: self._member, **members}
        able = {n: each for n, each in members.items() if each.is_complete and not each.error}
        on_gpus = any(each.gpus or each.expected_gpus[0] for each in able.values())
        # A process without a GPU keeps its ranks, so that they can be named.
        equipped = {n: each for n, each in able.items() if each.gpus or not on_gpus}
        ranks = assign_ranks(equipped, placement, on_gpus, request.gpus or request.cpu)
        ranks = [
            e._replace(host=members[e.process].host) if e.process in members else e for e in ranks
        ]
        checks = [node_checks.arrival(members, ranks, placement.world_size)]
        asked = request.gpus or (placement.world_size if placement.is_one_per_gpu else None)
        checks += filter(None, [node_checks.gpus(able, ranks, asked)])
        checks += [
            node_checks.versions(members, ranks, prepared.plan(len(ranks), not on_gpus).packages),
            node_checks.machine(members, ranks, self._is_time_cut),
        ]
        layouts = {number: _layout(number, ranks, on_gpus) for number in equipped}
        if 0 not in equipped or any(e.name == "gpus" and e.status == "fail" for e in checks):
            devices = self._devices("cuda", len(ranks), 1)
            return not_started(prepared, devices, checks, members, ranks)
        peers.start({number: each for number, each in layouts.items() if number})
        with self._ranks(prepared, layouts[0]) as (devices, supervisor, orders):
            supervisor.coordinator = peers
            with contextlib.closing(Cluster(peers, supervisor, orders, members, ranks)) as cluster:
                probe = Probe(prepared, orders.plan, devices, supervisor, self._progress, cluster)
                return probe.run(checks, members, ranks)

    def _serve(self, follower: coordinator.Follower) -> Event | None:
        """Run this process's ranks for rank 0, and return its last command."""
        while (command := follower.next_command()) and command["do"] != "end":
            if command["do"] == "layout" and self._prepared:
                with self._ranks(self._prepared, command) as (_, supervisor, orders):
                    return follower.serve(supervisor.workers, orders.request)
        return command

    @contextlib.contextmanager
    def _ranks(
        self, prepared: Prepared, layout: Event
    ) -> Iterator[tuple[Devices, Supervisor, Orders]]:
        kind, size = "cuda" if layout["on_gpus"] else "cpu", int(layout["world_size"])
        own = {int(rank): (int(local), int(count)) for rank, local, count in layout["ranks"]}
        devices = self._devices(kind, size, int(layout["ranks_here"]))
        plan = prepared.plan(size, kind == "cpu")
        with prepared.supervisor(plan, devices) as supervisor:
            if own:
                supervisor.workers.start()
            address = self._placement.address
            yield devices, supervisor, Orders(plan, kind, size, own, address, prepared.logs)

    def _devices(self, kind: str, count: int, ranks_here: int) -> Devices:
        what = "GPUs" if kind == "cuda" else "CPU ranks"
        library = "NCCL" if kind == "cuda" else "gloo"
        notice = None
        if kind == "cpu" and self._member.why_no_gpu:
            notice = f"No GPU is visible ({self._member.why_no_gpu}), so this ran on CPU ranks."
        description = f"{count} {what} under {self._placement.launcher} ({library})"
        return Devices(kind, count, description, notice, ranks_here=max(ranks_here, 1))


def _layout(process: int, ranks: list[Rank], on_gpus: bool) -> Event:
    """Return the command that tells a process its ranks."""
    own = [(n, rank) for n, rank in enumerate(ranks) if rank.process == process]
    return {
        "do": "layout",
        "on_gpus": on_gpus,
        "world_size": len(ranks),
        "ranks": [(number, rank.local_rank, rank.local_size) for number, rank in own],
        "ranks_here": sum(rank.host == own[0][1].host for rank in ranks) if own else 0,
    }
