"""Let rank 0's supervisor control the ranks of all processes that torchrun or srun started.

Every other process connects to rank 0, executes its commands, and forwards the events of its own
rank. As on a single machine, one process then sees every rank and makes every decision.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import socket
import time
from typing import Any

from zdoctor.launch.events import Event, JsonLinesDecoder, rank_log_path, wait_readable
from zdoctor.launch.local_workers import ForkServerDied, LocalWorkers
from zdoctor.launch.placement import Placement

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
    """Rank 0's server, which accepts the other processes and sends commands to them."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._server = _listen(placement.address)
        self._token = secrets.token_hex(16)
        self.connections: dict[int, Connection] = {}
        # The message that each other rank sent when it connected.
        self.handshakes: dict[int, Event] = {}
        # Numbers the runs, so that late events from a stopped run can be discarded.
        self._run = 0

    @property
    def join_token(self) -> str:
        """The port and the secret that another process needs in order to `join`."""
        return f"{self._server.getsockname()[1]} {self._token}"

    @property
    def absent(self) -> list[int]:
        """The ranks that have not connected."""
        return [
            rank for rank in range(1, self._placement.world_size) if rank not in self.connections
        ]

    def accept_peers(self, until: float) -> None:
        """Accept connections until every rank has joined or `time.monotonic()` reaches `until`."""
        pending: list[Connection] = []
        while self.absent and (wait_s := until - time.monotonic()) > 0:
            for ready in wait_readable([self._server, *pending], wait_s):
                if ready is self._server:
                    pending.append(Connection(self._server.accept()[0]))
                    continue
                for handshake in ready.read()[:1]:
                    if isinstance(handshake, dict) and handshake.pop("token", None) == self._token:
                        self.connections[handshake["rank"]] = ready
                        self.handshakes[handshake["rank"]] = handshake
                    else:
                        ready.close()
            pending = [e for e in pending if e.is_open and e not in self.connections.values()]
        self._server.close()
        for each in pending:
            each.close()

    def start(self, request: dict[str, Any], name: str) -> dict[str, str]:
        """Start a run on the other ranks, and return the rendezvous variables for rank 0."""
        # Each run gets a new store, since torchrun's would keep the keys of ranks that have died.
        with _listen(self._placement.address) as spare:
            port = spare.getsockname()[1]
        rendezvous = {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
        self.broadcast("run", request=request, name=name, environment=rendezvous)
        return rendezvous

    def broadcast(self, action: str, **details: Any) -> None:
        """Send a command to every connected process."""
        self._run += action in ("run", "stop")
        for connection in self.connections.values():
            connection.send({"do": action, "run": self._run, **details})

    def read(self, connection: Connection) -> list[Event]:
        """Return the events that have arrived on `connection` for the current run."""
        return [event for event in connection.read() if event.pop("run") == self._run]

    def close(self) -> None:
        self._server.close()
        for each in self.connections.values():
            each.close()


def join(placement: Placement, join_token: str, handshake: Event) -> Connection:
    """Connect to rank 0's coordinator, and send it `handshake`."""
    port, token = join_token.split()
    connection = Connection(socket.create_connection((placement.address, int(port)), _SEND_S))
    connection.send({**handshake, "rank": placement.rank, "token": token})
    return connection


def follow(
    connection: Connection, workers: LocalWorkers, placement: Placement, until: float
) -> Event | None:
    """Execute rank 0's commands and forward local events until the "end" command arrives.

    Return that command, or None if the connection is lost or `until` passes first.
    """
    run, rank = 0, placement.rank
    while connection.is_open and (wait_s := until - time.monotonic()) > 0:
        sources: list[Connection | LocalWorkers] = (
            [connection, workers] if workers.is_running else [connection]
        )
        ready = wait_readable(sources, wait_s)
        try:
            for event in workers.read() if workers in ready else ():
                connection.send({**event, "run": run})
            for command in connection.read() if connection in ready else ():
                run = command["run"]
                if command["do"] == "end":
                    return command
                _handle_command(command, workers, placement)
        except ForkServerDied:
            workers.stop()
            connection.send({"kind": "exit", "rank": rank, "code": None, "run": run})
    return None


def _handle_command(command: Event, workers: LocalWorkers, placement: Placement) -> None:
    if command["do"] == "run":
        log = rank_log_path(workers.log.parent, command["name"], placement.rank)
        rank_request = [placement.rank, str(log), {**placement.variables, **command["environment"]}]
        workers.send({**command["request"], "ranks": [rank_request]})
    elif command["do"] == "signal":
        workers.signal(command["number"])
    else:
        workers.stop()


def _listen(address: str) -> socket.socket:
    """Open a server socket on a free port that peers can reach at `address`.

    The socket is bound to loopback only if `address` is literally "localhost" or 127.x.x.x.
    Resolving the address would not do, since a host's own name may resolve to loopback.
    """
    if address == "localhost" or address.startswith("127."):
        return socket.create_server((socket.gethostbyname(address), 0), backlog=socket.SOMAXCONN)
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    return socket.create_server(
        ("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
    )
