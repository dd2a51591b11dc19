"""Rank 0's control over the ranks of all processes that a launcher started."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from zdoctor.launch.coordinator import Coordinator
from zdoctor.launch.events import Event, rank_log_path, wait_readable
from zdoctor.launch.local_workers import ForkServerDied, LocalWorkers
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.probes import orders
from zdoctor.probes.members import Member, Rank
from zdoctor.probes.tasks import RankTask


class Cluster:
    """Starts tasks on chosen ranks. It also runs the store in which their process groups meet."""

    def __init__(
        self,
        coordinator: Coordinator,
        supervisor: Supervisor,
        own: orders.Orders,
        members: Mapping[int, Member],
        ranks: Sequence[Rank],
    ) -> None:
        self.supervisor, self.members, self.ranks = supervisor, members, ranks
        self._coordinator, self._own = coordinator, own
        # The folder for checkpoints. If it is relative, each node resolves it by itself.
        self.storage = Path()
        self._store, self._port = LocalWorkers(supervisor.log_dir / "store.log", {}, []), 0
        task = "zdoctor.probes.worker.rendezvous:host_store"
        request = {"task": task, "arguments": {"address": own.address}, "world_size": 1}
        self._store.send({**request, "ranks": [(0, str(self._store.log), {})]})

    def close(self) -> None:
        self._store.stop()

    @property
    def present(self) -> list[int]:
        """The ranks of the processes that can take part."""
        able = {n for n, member in self.members.items() if member.is_complete and not member.error}
        return [number for number, rank in enumerate(self.ranks) if rank.process in able]

    def by_host(self, ranks: Iterable[int]) -> dict[str, list[int]]:
        found = defaultdict[str, list[int]](list)
        for rank in ranks:
            found[self.ranks[rank].host].append(rank)
        return dict(found)

    def wait_for_store(self, limit_s: float) -> bool:
        """Return whether the store has started."""
        until = time.monotonic() + limit_s
        with contextlib.suppress(ForkServerDied):
            while not self._port and self._store.ranks and (left := until - time.monotonic()) > 0:
                events = self._store.read() if wait_readable([self._store], left) else []
                self._port = next((e["number"] for e in events if e["kind"] == "port"), 0)
        return bool(self._port)

    def run_queue(
        self, name: str, tasks: Sequence[RankTask], on_event: Callable[[Event], None]
    ) -> Outcome:
        command = {"task": "queue", "tasks": orders.encode(tasks, self._own.plan)}
        return self.run(name, [(self.present, command)], on_event)

    def run(
        self,
        name: str,
        groups: Iterable[tuple[Sequence[int], Event]],
        on_event: Callable[[Event], None] = lambda event: None,
        until: Callable[[], float] | None = None,
    ) -> Outcome:
        """Start each group's ranks with its command. See `Supervisor.run_request` for `until`."""
        shared = {"name": name, "port": self._port, "storage": str(self.storage)}
        commands: dict[int, Event] = {}
        for ranks, command in groups:
            for rank in ranks:
                fresh = {**command, **shared, "ranks": []}
                commands.setdefault(self.ranks[rank].process, fresh)["ranks"].append(rank)
        own = commands.pop(0, None)
        run, connections = self._coordinator.start(commands), self._coordinator.connections
        remote = {rank: connections[n] for n, each in commands.items() for rank in each["ranks"]}
        folders = (self.members.get(rank.process, self.members[0]).logs for rank in self.ranks)
        outcome = Outcome([rank_log_path(Path(e), name, rank) for rank, e in enumerate(folders)])
        request = own and self._own.request({**own, "run": run})
        return self.supervisor.run_request(request, outcome, on_event, remote, until)
