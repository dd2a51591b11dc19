"""A probe and the trainer on four nodes, which are network namespaces of this machine."""

import contextlib
import json

import pytest
from hosts import Hosts, why_unavailable
from probing import failures, not_passed, read_report
from support import TINY_GPT, ZDOCTOR, write

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(why := why_unavailable()), reason=why)]
TIMEOUT_S = 240
PROBE = [ZDOCTOR, "probe", "--strategy", "ddp", "--timeout", TIMEOUT_S, "--format", "json"]
PROBE += ["--checkpoint-dir", "shared", "--log-dir", "logs"]
# The time that a test would otherwise wait for a node that never comes, or a pair that hangs.
IMPATIENT = """
import sys
if "probe" in sys.orig_argv:
    from zdoctor.probes import links, nodes
    nodes._ARRIVAL_S, links._ALL_S = 40, 15
"""


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    write(tmp_path, {"shared/kept": "", "site/sitecustomize.py": IMPATIENT})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    with contextlib.closing(Hosts(4, tmp_path)) as made:
        yield made


def report_of(processes):
    output, errors = processes[0].communicate(timeout=TIMEOUT_S + 60)
    assert output, errors
    return read_report(output)


def test_sound_nodes_pass_with_uneven_tasks(hosts, tmp_path):
    processes = hosts.srun([*PROBE, "--cpu", 5], tasks=[2, 1, 1, 1])
    report = report_of(processes)
    assert (not_passed(report), report["exclude"]) == ([], [])
    assert [each.wait(60) for each in processes] == [0] * 5
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert details["arrival"] == "5 ranks connected, on 4 hosts"
    assert "gloo over TCP sockets (eth0)" in details["collectives"]
    assert [each.name for each in (tmp_path / "shared").iterdir()] == ["kept"]


def test_one_task_runs_all_ranks_of_its_node(hosts):
    report = report_of(hosts.srun([*PROBE, "--cpu", 4], tasks=[1, 1]))
    assert (not_passed(report), report["runs"][0]["world_size"]) == ([], 4)


def test_a_node_that_is_unplugged_is_named_and_the_others_are_tested(hosts):
    hosts.unplug("node03")
    report = report_of(hosts.srun([*PROBE, "--cpu", 4]))
    assert ([*failures(report)], report["exclude"]) == (["arrival"], ["node03"])
    assert {check["name"]: check["status"] for check in report["checks"]}["collectives"] == "pass"


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_a_node_that_reaches_only_the_master_is_named(launcher, hosts):
    hosts.separate("node02", ["node03", "node04"])
    report = report_of(getattr(hosts, launcher)([*PROBE, "--cpu", 4]))
    assert ([*failures(report)], report["exclude"]) == (["collectives", "nodes"], ["node02"])


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_three_nodes_with_three_faults_are_all_named(launcher, hosts, tmp_path):
    hosts.throttle("node02", "10mbit")
    write(tmp_path, {"old/torch-2.9.0.dist-info/METADATA": "Name: torch\nVersion: 2.9.0\n"})
    hosts.unshare_folder("node04", tmp_path / "shared")
    variables = {"node03": {"PYTHONPATH": tmp_path / "old"}}
    report = report_of(getattr(hosts, launcher)([*PROBE, "--cpu", 4], variables=variables))
    assert {name: check["hosts"] for name, check in failures(report).items()} == {
        "versions": ["node03"],
        "storage": ["node04"],
        "nodes": ["node02"],
    }
    assert "all_reduce with node02 is slow" in failures(report)["nodes"]["detail"]
    assert report["exclude"] == ["node02", "node03", "node04"]


def test_the_first_node_is_blamed_if_it_alone_lacks_the_folder(hosts, tmp_path):
    hosts.unshare_folder("node01", tmp_path / "shared")
    assert report_of(hosts.srun([*PROBE, "--cpu", 3], tasks=[1, 1, 1]))["exclude"] == ["node01"]


def test_the_trainer_finds_the_interface_although_each_name_is_loopback(hosts, tmp_path):
    command = [ZDOCTOR, "train", TINY_GPT, "--cpu", 2, "--output", "shared/run", "--stop-at", 3]
    for each in hosts.srun(command, tasks=[1, 1]):
        assert each.wait(TIMEOUT_S) == 0, each.communicate()
    lines = (tmp_path / "shared/run/metrics.jsonl").read_text().splitlines()
    assert sum("loss" in json.loads(line) for line in lines) == 3
