"""A probe under each launcher, with each "node" on loopback."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
from probing import failures, not_passed, read_report
from support import ZDOCTOR, faulty, write

PROBE = [ZDOCTOR, "probe", "--format", "json", "--log-dir", "logs"]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def start(tmp_path):
    started = []

    def process(command, folder=tmp_path, **variables):
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=folder, env=environment, **pipes))
        return started[-1]

    yield process
    for each in (each for each in started if each.poll() is None):
        for member in (*psutil.Process(each.pid).children(recursive=True), each):
            member.kill()


def agent(node, port, *command):
    topology = ["--nnodes", "2", "--node-rank", str(node), "--master-addr", "127.0.0.1"]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *topology,
        "--master-port",
        str(port),
    ]
    return [*launcher, "--no-python", *command]


def srun(rank, port, size=2):
    names = {"PROCID": rank, "STEP_NUM_TASKS": size, "LOCALID": 0, "JOB_ID": 1, "STEP_ID": 0}
    names.update(STEP_NUM_NODES=size, STEP_NODELIST="localhost")
    return {**{f"SLURM_{k}": str(v) for k, v in names.items()}, "MASTER_PORT": str(port)}


def wait_for(*processes):
    outputs = [each.communicate(timeout=200)[0] for each in processes]
    return [each.returncode for each in processes], outputs


def test_two_torchrun_agents_write_one_report(start, port, tmp_path):
    flags = ["--strategy", "ddp,fsdp2", "--checkpoint-dir", "shared"]
    codes, (first, second) = wait_for(
        *(start(agent(node, port, *PROBE, *flags)) for node in (0, 1))
    )
    report = read_report(first)
    assert (codes, second, not_passed(report)) == ([0, 0], "", [])
    assert [check["name"] for check in report["checks"]] == [
        *("arrival", "versions", "machine", "storage", "arithmetic", "collectives")
    ]
    assert [each["world_size"] for each in report["runs"]] == [2, 2]
    assert not any((tmp_path / "shared").iterdir())


def test_an_agent_whose_rank_never_arrives(start, port):
    first = start(agent(0, port, *PROBE, "--strategy", "ddp", "--timeout", "20"))
    start(agent(1, port, "sleep", "100"))
    [code], [output] = wait_for(first)
    report = read_report(output)
    assert (code, failures(report)["arrival"]["ranks"]) == (1, [1])
    assert failures(report["runs"][0])["finished"]["detail"].startswith("rank 1 never arrived")


def test_a_node_with_a_different_torch_and_unshared_storage_fails(start, port, tmp_path):
    write(tmp_path, {"other/torch-2.9.0.dist-info/METADATA": "Name: torch\nVersion: 2.9.0\n"})
    command = [*PROBE, "--strategy", "ddp", "--checkpoint-dir", "scratch"]
    other = start(command, tmp_path / "other", PYTHONPATH=str(tmp_path / "other"), **srun(1, port))
    codes, (output, _) = wait_for(start(command, **srun(0, port)), other)
    found = failures(read_report(output))
    assert (codes, {name: check["ranks"] for name, check in found.items()}) == (
        [1, 1],
        {"versions": [1], "storage": [1]},
    )
    assert "torch is 2.9.0 on rank 1" in found["versions"]["detail"]
    assert {check["name"]: check["status"] for check in read_report(output)["checks"]}[
        "collectives"
    ] == "pass"


@pytest.mark.parametrize(
    ("fault", "message", "next_run"),
    [("hangs", "rank 1 stalled in hangs", "pass"), ("loses-its-node", "rank 1 was lost", "fail")],
)
def test_a_rank_on_another_node_is_blamed(start, port, fault, message, next_run):
    impatient = (
        "from zdoctor.launch import supervisor as s; s._STEP_SILENCE_S = s._STEP_SILENCE_STEPS = 3"
    )
    main = f"{impatient}; from zdoctor.cli.main import main; exit(main())"
    command = [sys.executable, "-c", main, *PROBE[1:], "--strategy", "ddp,fsdp1"]
    _, (output, _) = wait_for(*(start(command, **faulty(fault), **srun(n, port)) for n in (0, 1)))
    broken, following = read_report(output)["runs"]
    finished = broken["checks"][0]
    assert (finished["ranks"], following["status"]) == ([1], next_run)
    assert message in finished["detail"]


@pytest.mark.slow
def test_mpirun_and_plain_variables_make_one_job(start, port):
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    for rank, size in (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("RANK", "WORLD_SIZE")):
        command = [*PROBE, "--strategy", "ddp", "--cpu", "2"]
        codes, (first, second) = wait_for(
            *(start(command, **common, **{rank: n, size: "2"}) for n in "01")
        )
        assert (codes, second) == ([0, 0], "")
        assert read_report(first)["runs"][0]["world_size"] == 2


def test_an_allocation_of_gpus_never_passes_on_the_cpu(start, port):
    gpus = {"SLURM_GPUS_ON_NODE": "8", "CUDA_VISIBLE_DEVICES": ""}
    codes, (output, _) = wait_for(*(start(PROBE, **srun(n, port), **gpus) for n in (0, 1)))
    report = read_report(output)
    assert (codes, [*failures(report)], report["exclude"]) == (
        [1, 1],
        ["gpus"],
        [socket.gethostname()],
    )
    assert "SLURM has allocated 8, but" in failures(report)["gpus"]["detail"]
    assert {run["status"] for run in report["runs"]} == {"unknown"}


def test_a_node_that_cannot_read_the_setup_says_so(start, port, tmp_path):
    write(tmp_path, {"job.yaml": "zdoctor: 1", "other/empty": ""})
    command = [*PROBE, "job.yaml", "--cpu", "2"]
    other = start(command, tmp_path / "other", **srun(1, port), SLURMD_NODENAME="gpu07")
    codes, (output, _) = wait_for(start(command, **srun(0, port)), other)
    report = read_report(output)
    assert (codes, report["exclude"]) == ([1, 1], ["gpu07"])
    assert failures(report)["arrival"]["detail"].startswith("gpu07 cannot take part: job.yaml")


def test_a_slow_inspection_is_not_an_absence(start, port):
    slow = "import time, zdoctor.environment as e; e.inspect = lambda *_: time.sleep(600)"
    impatient = "from zdoctor.probes import nodes; nodes._INSPECTION_S = 8"
    main = "from zdoctor.cli.main import main; exit(main())"
    flags = [*PROBE[1:], "--strategy", "ddp", "--cpu", "2"]
    start(
        [sys.executable, "-c", f"{slow}; {main}", *flags], **srun(1, port), SLURMD_NODENAME="gpu07"
    )
    _, [output] = wait_for(
        start([sys.executable, "-c", f"{impatient}; {main}", *flags], **srun(0, port))
    )
    found = failures(read_report(output))
    assert ([*found], found["machine"]["hosts"]) == (["machine"], ["gpu07"])


@pytest.mark.slow
def test_a_node_that_hangs_in_its_imports_is_named_once(start, port):
    impatient = "from zdoctor.probes import node_checks as n; n._START_S = 40"
    main = f"{impatient}; from zdoctor.cli.main import main; exit(main())"
    command = [
        sys.executable,
        "-c",
        main,
        *PROBE[1:],
        "--strategy",
        "ddp,fsdp1,fsdp2",
        "--cpu",
        "2",
    ]
    other = start(command, **srun(1, port), **faulty("imports-hang"), SLURMD_NODENAME="gpu07")
    _, (output, _) = wait_for(start(command, **srun(0, port)), other)
    report = read_report(output)
    assert ([*failures(report)], report["exclude"]) == (["arithmetic"], ["gpu07"])
    assert "rank 1 had not got past the imports" in failures(report)["arithmetic"]["detail"]
    assert {run["status"] for run in report["runs"]} == {"unknown"}
