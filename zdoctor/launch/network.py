"""Find the addresses and interfaces through which the nodes of a job reach each other."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

import psutil


def resolve(host: str) -> str | None:
    """Return the IP address of `host`, or None if it has none here but that of loopback.

    Debian and many containers map a node's own name to loopback.
    """
    with contextlib.suppress(OSError):
        found = (str(each[4][0]) for each in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM))
        reachable = (each for each in found if not ipaddress.ip_address(each).is_loopback)
        # Every node picks the same one of several, and IPv4 if it can.
        return min(reachable, key=lambda each: (":" in each, each), default=None)
    return None


def interface_to(address: str) -> str | None:
    """Return the interface on which packets to an IP address leave, or the one that has it."""
    with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as route:
        # Connecting a UDP socket only looks up the route.
        route.connect((address, 9))
        own = route.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address.partition("%")[0] == own for each in addresses):
                return name
    return None


def listen(host: str, port: int = 0) -> socket.socket:
    """Open a server socket that peers reach at `host`, on that address alone if it is known.

    It is not known if the name resolves to loopback here, or to a proxy's address.
    """
    is_local = host in ("localhost", "::1") or host.startswith("127.")
    if address := host if is_local else resolve(host):
        with contextlib.suppress(OSError), socket.socket(_family(address)) as trial:
            trial.bind((address, 0))
            address = trial.getsockname()[0]
            is_local = True
        if is_local:
            family = _family(address)
            return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
    )


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
