"""A process runs only the probe's own tasks for rank 0, and rank 0 accepts only its own job."""

import json
import pickle
import socket
import time
from dataclasses import replace
from pathlib import Path

import pytest

from zdoctor import UsageError
from zdoctor.launch import coordinator
from zdoctor.launch.placement import Placement
from zdoctor.probes import orders
from zdoctor.probes.plan import make_plan
from zdoctor.probes.tasks import REFERENCE_TASKS, RankTask

PLAN = make_plan(None, ["ddp"], ["fp32"], 2)
COMMAND = {"run": 1, "name": "run", "port": 1, "ranks": [1], "storage": "zdoctor-probe-x"}
RUN = {"label": "a", "run": ["ddp", "fp32"], "output": "a", "steps": [1, 3], "callbacks": None}


@pytest.fixture
def request_of(tmp_path):
    own = orders.Orders(PLAN, "cpu", 2, {1: (0, 1)}, "master", tmp_path)
    return lambda **changes: own.request(json.loads(json.dumps(COMMAND | changes)))


def test_a_run_is_rebuilt_from_the_process_s_own_plan(request_of):
    arguments = {"output": Path("zdoctor-probe-x/ddp-fp32").absolute(), "steps": range(21, 31)}
    task = RankTask("ddp-fp32", REFERENCE_TASKS["train"], PLAN.runs[0], arguments)
    request = request_of(task="queue", tasks=orders.encode([task], PLAN), environment={"CXX": "x"})
    assert pickle.loads(Path(request["arguments"]["payload"]).read_bytes())[1] == {"tasks": [task]}
    assert "CXX" not in request["ranks"][0][2]


@pytest.mark.parametrize(
    "changes",
    [
        {"task": "os:getcwd"},
        {"task": "device", "name": "../elsewhere"},
        {"task": "device", "ranks": [0]},
        {"task": "queue", "tasks": [RUN | {"run": ["zero3", "fp32"]}]},
        {"task": "queue", "tasks": [RUN | {"output": "../elsewhere"}]},
        {"task": "queue", "tasks": [RUN | {"callbacks": []}]},
        {"task": "queue", "tasks": [RUN], "storage": "elsewhere"},
    ],
)
def test_anything_else_is_refused(changes, request_of):
    with pytest.raises(UsageError, match="not part of this probe"):
        request_of(**changes)


def test_only_the_job_s_own_processes_are_accepted():
    placement = Placement("srun", 0, 3, 0, 1, "127.0.0.1", 0, job="7.0")
    peers = coordinator.Coordinator(placement)
    port, soon = peers.port, time.monotonic() + 1
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\n")
        joined = [
            coordinator.join(replace(placement, **each), port, {"is_complete": True}, soon)
            for each in ({"rank": 1, "job": "8.0"}, {"rank": 2}, {"rank": 3})
        ]
        peers.accept_peers(soon, soon)
    assert peers.absent == [1]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    for each in (peers, *joined):
        each.close()
