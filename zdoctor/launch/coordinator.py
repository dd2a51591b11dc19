"""Under torchrun or srun, lets rank 0's supervisor start and watch the other processes' ranks.

Each of those keeps a connection to it, takes orders there, and passes on its rank's events. So one
process makes every decision and sees every rank, as on one machine.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import socket
import time
from typing import Any

from zdoctor.launch.events import Event, Lines, log_of, readable
from zdoctor.launch.local_workers import Crew, NurseryGone
from zdoctor.launch.placement import Placement

_SEND_S = 10.0
# A node that has lost power sends no goodbye. These find it out within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Link:
    """JSON lines both ways. It closes itself on any fault."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lines = connection, Lines()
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


class Team:
    """Rank 0's side."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._server = _listen(placement.address)
        self._token = secrets.token_hex(16)
        self.links: dict[int, Link] = {}
        # What each other rank said of itself as it arrived.
        self.greetings: dict[int, Event] = {}
        # Events that come late from a run that was stopped carry an older number.
        self._run = 0

    @property
    def invitation(self) -> str:
        return f"{self._server.getsockname()[1]} {self._token}"

    @property
    def absent(self) -> list[int]:
        return [rank for rank in range(1, self._placement.world_size) if rank not in self.links]

    def admit(self, until: float) -> None:
        """Returns when all have come, or at `until`."""
        strangers: list[Link] = []
        while self.absent and (wait_s := until - time.monotonic()) > 0:
            for ready in readable([self._server, *strangers], wait_s):
                if ready is self._server:
                    strangers.append(Link(self._server.accept()[0]))
                    continue
                for greeting in ready.read()[:1]:
                    if isinstance(greeting, dict) and greeting.pop("token", None) == self._token:
                        self.links[greeting["rank"]] = ready
                        self.greetings[greeting["rank"]] = greeting
                    else:
                        ready.close()
            strangers = [e for e in strangers if e.is_open and e not in self.links.values()]
        self._server.close()
        for each in strangers:
            each.close()

    def start(self, request: dict[str, Any], name: str) -> dict[str, str]:
        """Returns the variables by which rank 0 meets the ranks that this starts."""
        # A store of their own, since torchrun's would keep the keys of ranks that died.
        with _listen(self._placement.address) as spare:
            port = spare.getsockname()[1]
        meeting = {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
        self.order("run", request=request, name=name, environment=meeting)
        return meeting

    def order(self, what: str, **details: Any) -> None:
        self._run += what in ("run", "stop")
        for link in self.links.values():
            link.send({"do": what, "run": self._run, **details})

    def read(self, link: Link) -> list[Event]:
        return [event for event in link.read() if event.pop("run") == self._run]

    def close(self) -> None:
        self._server.close()
        for each in self.links.values():
            each.close()


def join(placement: Placement, invitation: str, greeting: Event) -> Link:
    port, token = invitation.split()
    link = Link(socket.create_connection((placement.address, int(port)), _SEND_S))
    link.send({**greeting, "rank": placement.rank, "token": token})
    return link


def follow(link: Link, crew: Crew, placement: Placement, until: float) -> Event | None:
    """Obeys rank 0 until it says "end", and returns that order. None if it is lost before."""
    run, rank = 0, placement.rank
    while link.is_open and (wait_s := until - time.monotonic()) > 0:
        sources: list[Link | Crew] = [link, crew] if crew.is_up else [link]
        ready = readable(sources, wait_s)
        try:
            for event in crew.read() if crew in ready else ():
                link.send({**event, "run": run})
            for order in link.read() if link in ready else ():
                run = order["run"]
                if order["do"] == "end":
                    return order
                _obey(order, crew, placement)
        except NurseryGone:
            crew.stop()
            link.send({"kind": "exit", "rank": rank, "code": None, "run": run})
    return None


def _obey(order: Event, crew: Crew, placement: Placement) -> None:
    if order["do"] == "run":
        log = log_of(crew.log.parent, order["name"], placement.rank)
        own = [placement.rank, str(log), {**placement.variables, **order["environment"]}]
        crew.send({**order["request"], "ranks": [own]})
    elif order["do"] == "signal":
        crew.signal(order["number"])
    else:
        crew.stop()


def _listen(address: str) -> socket.socket:
    """A host's own name may resolve to loopback, so only a literal one keeps this off the net."""
    if address == "localhost" or address.startswith("127."):
        return socket.create_server((socket.gethostbyname(address), 0), backlog=socket.SOMAXCONN)
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    return socket.create_server(
        ("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
    )
