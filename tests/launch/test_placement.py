"""What each launcher's variables say about a process, and how it finds its peers."""

import os
import socket

import pytest

from zdoctor import UsageError
from zdoctor.launch import network, slurm
from zdoctor.launch.placement import find_placement, host_name

PLAIN = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "master"}
OPEN_MPI = {"RANK": "9", "SIZE": "16", "LOCAL_RANK": "1", "LOCAL_SIZE": "8"}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in OPEN_MPI.items()}


def srun(**changes):
    step = {"PROCID": "9", "LOCALID": "1", "STEP_NUM_TASKS": "16", "STEP_NUM_NODES": "2"}
    step |= {"JOB_ID": "7", "STEP_ID": "0", "STEP_NODELIST": "r[1,3]-gpu07-ib"}
    return {f"SLURM_{name}": str(value) for name, value in (step | changes).items()}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (srun(), ("srun", 9, 16, 1, 8, "r1-gpu07-ib")),
        (
            srun(STEP_NUM_TASKS=12, STEP_TASKS_PER_NODE="8,4", NODEID=1),
            ("srun", 9, 12, 1, 4, "r1-gpu07-ib"),
        ),
        (
            srun(STEP_NUM_TASKS=20, STEP_TASKS_PER_NODE="8(x2),4", NODEID=1),
            ("srun", 9, 20, 1, 8, "r1-gpu07-ib"),
        ),
        # A batch script has exported one RANK for all tasks.
        (srun() | PLAIN | {"RANK": "0", "WORLD_SIZE": "32"}, ("srun", 9, 16, 1, 8, "master")),
        (PLAIN, ("RANK and WORLD_SIZE", 3, 4, 0, 1, "master")),
        (
            srun(STEP_NUM_TASKS=2) | PLAIN | {"LOCAL_RANK": "1", "LOCAL_SIZE": "2"},
            ("RANK and WORLD_SIZE", 3, 4, 1, 2, "master"),
        ),
        (OPEN_MPI | {"MASTER_ADDR": "master"}, ("mpirun", 9, 16, 1, 8, "master")),
        # mpirun starts its daemons with srun.
        (
            OPEN_MPI | srun(STEP_NUM_TASKS=2, JOB_NODELIST="gpu[08-09]"),
            ("mpirun", 9, 16, 1, 8, "gpu08"),
        ),
        (
            {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"},
            ("mpirun", 1, 2, 1, 2, "localhost"),
        ),
        (srun() | {"PMI_RANK": "9", "PMI_SIZE": "16"}, ("srun", 9, 16, 1, 8, "r1-gpu07-ib")),
    ],
)
def test_each_launcher_is_recognized(variables, expected):
    place = find_placement(variables)
    found = place.launcher, place.rank, place.world_size, place.local_rank, place.local_size
    assert (*found, place.address) == expected


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_JOB_ID": "7"},
        srun(PROCID=0, LOCALID=0, PTY_PORT=4000),
        {"WORLD_SIZE": "16"},
        PLAIN | {"RANK": "0", "WORLD_SIZE": "1"},
    ],
    ids=["batch-script", "pty-shell", "only-a-size", "one-rank"],
)
def test_a_single_process_has_no_placement(variables):
    assert find_placement(variables) is None


def test_a_step_that_a_pty_shell_starts_is_a_job(monkeypatch):
    monkeypatch.setattr("psutil.Process.terminal", lambda _: None)
    assert find_placement(srun(PROCID=0, PTY_PORT=4000, TASK_PID=os.getpid())).world_size == 16


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (OPEN_MPI, "-x MASTER_ADDR"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "did not set 'MASTER_ADDR'"),
        (PLAIN | {"RANK": "4"}, "RANK is 4 and WORLD_SIZE is 4"),
    ],
)
def test_a_job_whose_ranks_cannot_meet_is_refused(variables, cause):
    with pytest.raises(UsageError, match=cause):
        find_placement(variables)


def test_a_node_list_is_expanded():
    assert slurm.hosts("r[1,3]-gpu[09-10],big3") == [
        *("r1-gpu09", "r1-gpu10", "r3-gpu09", "r3-gpu10", "big3")
    ]


def test_a_node_has_the_name_that_slurm_gave_it_unless_mpirun_copied_that():
    named = {"SLURMD_NODENAME": "gpu07", "MASTER_ADDR": "master"}
    assert host_name(named, find_placement(srun())) == "gpu07"
    assert host_name(named, find_placement(OPEN_MPI | named)) == socket.gethostname()


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"SLURM_JOB_ID": "7"}, 0),
        ({"SLURM_GPUS_ON_NODE": "8"}, 8),
        ({"SLURM_GPUS_ON_NODE": "8", "CUDA_VISIBLE_DEVICES": "3"}, 1),
        ({"SLURM_JOB_GPUS": "0,1,2"}, 3),
        ({"SLURM_GPUS": "a100:16"}, 1),
        ({"SLURM_GPUS": "a100:0"}, 0),
    ],
)
def test_the_gpus_that_a_process_must_see(variables, count):
    assert slurm.allocated_gpus(variables) == count


def test_a_server_listens_only_on_the_address_that_its_peers_use():
    with network.listen("localhost") as server:
        assert server.getsockname()[0] == "127.0.0.1"
    assert network.resolve("localhost") is None
    assert network.interface_to("127.0.0.1").startswith("lo")
