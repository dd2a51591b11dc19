"""What NCCL's log says of its transport. The logs follow the format strings of NCCL's source."""

import pytest

from zdoctor.environment import gpus, infiniband
from zdoctor.launch.outcome import Outcome
from zdoctor.probes import hardware, transport

OVER_IB = """\
n1:7:7 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.0.1<0>
n1:7:7 [0] NCCL INFO Using network IB
n1:7:7 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
"""
OVER_SOCKETS = """\
n1:7:7 [0] NCCL INFO NET/IB : No device found.
n1:7:7 [0] NCCL INFO NET/Socket : Using [0]lo:127.0.0.1<0>
n1:7:7 [0] NCCL INFO Using network Socket
"""


@pytest.fixture
def event(monkeypatch):
    def read(log, rank=0, layer="InfiniBand", **variables):
        ports = [infiniband.Port(f"mlx5_{n}", 1, True, layer, 400.0) for n in (0, 1, 10) if layer]
        monkeypatch.setattr(infiniband, "ports", lambda: ports)
        monkeypatch.setattr(gpus, "link_gigabytes", lambda _: ("NVLink", 450.0))
        return {
            "kind": "transport",
            "rank": rank,
            **transport.of_nccl(log, variables, "")._asdict(),
        }

    return read


def test_a_silent_fallback_to_sockets_fails(event):
    check = transport.check([event(OVER_IB), event(OVER_SOCKETS, 1)], [])
    assert (check.status, check.ranks) == ("fail", (1,))
    assert "fell back to TCP sockets although InfiniBand is active" in check.detail


@pytest.mark.parametrize(
    ("log", "options", "warns"),
    [
        (OVER_SOCKETS, {"layer": ""}, False),
        (OVER_SOCKETS, {"layer": "Ethernet"}, True),
        (OVER_SOCKETS, {"NCCL_IB_DISABLE": "1"}, True),
        (f"NCCL INFO NCCL_IB_DISABLE set by environment to 1.\n{OVER_SOCKETS}", {}, True),
        (OVER_IB, {}, False),
    ],
)
def test_sockets_pass_where_they_are_meant_or_all_there_is(log, options, warns, event):
    notes = []
    assert transport.check([event(log, **options)], notes).status == "pass"
    assert bool(notes) == warns


def test_a_node_with_another_network_is_blamed(event):
    events = [event(OVER_IB), event(OVER_SOCKETS, 1, layer=""), event(OVER_IB, 2)]
    assert transport.check(events, []).ranks == (1,)


def test_a_log_that_names_no_network_is_not_a_pass(event):
    assert transport.check([event("")], []).status == "unknown"


@pytest.mark.parametrize(
    ("ranks_per_host", "text", "warns"),
    [
        (
            8,
            "IB (mlx5_0, mlx5_1), and P2P inside a node, which is 40% of the network's 100 GB/s",
            0,
        ),
        (1, "which is 80% of the network's 50 GB/s", 0),
        (None, "NCCL over P2P, which is 9% of the NVLink's 450 GB/s", 1),
    ],
)
def test_the_bandwidth_is_compared_with_the_link_s(ranks_per_host, text, warns, event):
    result = {"kind": "collectives", "wrong": [], "bytes_per_s": 40e9, "sweep": [(1 << 28, 40e9)]}
    run, notes = Outcome([], [event(OVER_IB), result | {"rank": 0}, result | {"rank": 1}]), []
    assert text in hardware.collectives(run, 2, 0, ranks_per_host, notes).detail
    assert len(notes) == warns
