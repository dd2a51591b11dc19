"""Let one supervisor control the ranks of all processes that a launcher started.

Every other process connects to the first, executes its commands, and forwards the events of its own
ranks. As on a single machine, one process then sees every rank and makes every decision.
"""

from __future__ import annotations

import contextlib
import json
import resource
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from zdoctor.launch import network
from zdoctor.launch.events import Event, JsonLinesDecoder, wait_readable
from zdoctor.launch.local_workers import ForkServerDied, LocalWorkers
from zdoctor.launch.placement import Placement

_RETRY_S = 0.2
_SPARE_FILES = 256
_SEND_S = 10.0
# A node that loses power never closes its connection. Keepalives detect that within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Connection:
    """A socket that carries JSON lines in both directions, and closes itself on any error."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lines = connection, JsonLinesDecoder()
        connection.settimeout(_SEND_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket).keys():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    @property
    def is_open(self) -> bool:
        return self.fileno() >= 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Event) -> None:
        try:
            self._socket.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            self.close()

    def read(self) -> list[Event]:
        with contextlib.suppress(OSError, ValueError):
            if chunk := self._socket.recv(1 << 16):
                return self._lines.add(chunk)
        self.close()
        return []

    def close(self) -> None:
        self._socket.close()


class Coordinator:
    """The first process's server, which accepts the others and sends commands to them.

    A process is known by its launcher's number for it, and may supervise several ranks.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._server = network.listen(
            placement.address, 0 if placement.has_store else placement.port
        )
        self.connections: dict[int, Connection] = {}
        # All that each other process has said about itself.
        self.handshakes: dict[int, Event] = {}
        # Numbers the runs, so that late events from a stopped run can be discarded.
        self._run = 0
        # Each process takes a descriptor, and the usual limit is 1024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            wanted = max(soft, placement.world_size + _SPARE_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))

    @property
    def port(self) -> int:
        return int(self._server.getsockname()[1])

    @property
    def absent(self) -> list[int]:
        """The processes that have not connected."""
        return [e for e in range(1, self._placement.world_size) if e not in self.connections]

    def accept_peers(self, arrive_by: float, finish_by: float) -> None:
        """Accept the other processes, and read their handshakes to the end. Then stop listening.

        The limits are `time.monotonic()` values. What has arrived by then is read in any case.
        """
        pending: dict[Connection, Event] = {}
        while True:
            is_waiting = bool(self.absent) and time.monotonic() < arrive_by
            is_reading = not pending.keys().isdisjoint(self.connections.values())
            until = arrive_by if is_waiting else finish_by if is_reading else 0
            found = wait_readable([self._server, *pending], max(until - time.monotonic(), 0))
            if time.monotonic() >= (until if not found else finish_by + _SEND_S) and not is_waiting:
                break
            for ready in found:
                if ready is self._server:
                    pending[Connection(self._server.accept()[0])] = {}
                elif self._read_handshake(ready, pending[ready]):
                    del pending[ready]
        self._server.close()
        for each in pending.keys() - self.connections.values():
            each.close()

    def _read_handshake(self, connection: Connection, handshake: Event) -> bool:
        """Add what has arrived to `handshake`, and return whether no more will."""
        for message in connection.read():
            if not handshake:
                number = message.get("process") if isinstance(message, dict) else None
                is_due = type(number) is int and 0 < number < self._placement.world_size
                if (
                    not is_due
                    or number in self.connections
                    or message.get("job") != _job(self._placement)
                ):
                    connection.close()
                    break
                self.connections[message["process"]] = connection
                self.handshakes[message["process"]] = handshake
            handshake.update(message)
        return handshake.get("is_complete", False) or not connection.is_open

    def start(self, commands: dict[int, Event]) -> int:
        """Start a run, with a command for each process that takes part. Return its number."""
        self._run += 1
        for number, command in commands.items():
            self.connections[number].send({"do": "run", "run": self._run, **command})
        return self._run

    def broadcast(self, action: str, **details: Any) -> None:
        """Send a command to every connected process."""
        self._run += action == "stop"
        for connection in self.connections.values():
            connection.send({"do": action, "run": self._run, **details})

    def read(self, connection: Connection) -> list[Event]:
        """Return the events that have arrived on `connection` for the current run."""
        return [event for event in connection.read() if event.pop("run", None) == self._run]

    def close(self) -> None:
        self._server.close()
        for each in self.connections.values():
            each.close()


def _job(placement: Placement) -> str:
    return f"{placement.job}/{placement.world_size}"


def join(placement: Placement, port: int, greeting: Event, until: float) -> Connection:
    """Connect to the coordinator, which may not listen yet. Raises OSError once `until` passes."""
    while True:
        try:
            wait_s = min(max(until - time.monotonic(), _RETRY_S), _SEND_S)
            connection = Connection(socket.create_connection((placement.address, port), wait_s))
            break
        except OSError:
            if time.monotonic() + _RETRY_S >= until:
                raise
            time.sleep(_RETRY_S)
    connection.send({**greeting, "process": placement.rank, "job": _job(placement)})
    return connection


class Follower:
    """Reads the coordinator's commands, until the `time.monotonic()` value `until`."""

    def __init__(self, connection: Connection, until: float) -> None:
        self.connection, self._until = connection, until
        self._commands: deque[Event] = deque()
        self._run = 0

    def next_command(self, workers: LocalWorkers | None = None) -> Event | None:
        """Forward the events of `workers` until a command arrives. Return None if none will."""
        connection = self.connection
        while not self._commands:
            if not connection.is_open or (wait_s := self._until - time.monotonic()) <= 0:
                return None
            local = [workers] if workers and workers.is_running else []
            ready = wait_readable([connection, *local], wait_s)
            if workers in ready and workers:
                self._forward(workers)
            self._commands += connection.read() if connection in ready else ()
        self._run = self._commands[0]["run"]
        return self._commands.popleft()

    def serve(self, workers: LocalWorkers, request_of: Callable[[Event], Event]) -> Event | None:
        """Run the ranks that the coordinator asks for, and return its last command, "end".

        `request_of` turns a command into a request to the fork server, or raises an error if the
        command asks for anything but our own tasks.
        """
        while (command := self.next_command(workers)) and command["do"] != "end":
            if command["do"] == "run":
                # If the fork server is dead, reading from it shows that.
                with contextlib.suppress(ForkServerDied):
                    workers.send(request_of(command))
            elif command["do"] == "signal":
                workers.signal(command["number"])
            else:
                workers.end_ranks()
        return command

    def _forward(self, workers: LocalWorkers) -> None:
        try:
            events = workers.read()
        except ForkServerDied:
            events = [{"kind": "exit", "rank": rank, "code": None} for rank in workers.ranks]
            workers.stop()
        for event in events:
            self.connection.send({**event, "run": self._run})
