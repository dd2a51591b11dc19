"""Read this process's rank and rendezvous address from the variables of its launcher."""

from __future__ import annotations

import contextlib
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from zdoctor.launch import slurm
from zdoctor.model.errors import UsageError

# Rendezvous ports are chosen below Linux's ephemeral range, where any connection may hold a port.
_PORTS = range(20_000, 30_000)
_DEFAULT_PORT = 29500
# The rank, the size, the local rank and the local size, in Open MPI, MVAPICH, and MPICH or Intel's.
_MPI_VARIABLES = (
    *(
        [f"{prefix}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
        for prefix in ("OMPI", "MV2")
    ),
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)
_MPI_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME")


@dataclass(frozen=True)
class Placement:
    """This process's position in a job that an external launcher started."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    address: str
    port: int
    # Whether the launcher starts one process for each GPU. Otherwise it may start one for a node.
    is_one_per_gpu: bool = False
    # Whether torchrun's own store listens at the port.
    has_store: bool = False
    # What all processes of the job share, and those of another job do not.
    job: str = ""

    @property
    def variables(self) -> dict[str, str]:
        """The variables that torch's `env://` and DeepSpeed need, besides RANK and WORLD_SIZE."""
        return {
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }


def find_placement(environment: Mapping[str, str]) -> Placement | None:
    """Return this process's placement, or None if no launcher started it as one of several."""
    try:
        if "TORCHELASTIC_RUN_ID" in environment:
            return _from_variables(environment, "torchrun")
        # srun may have started another launcher, and a batch script may have exported a RANK that
        # is the same in every task. So srun counts unless the other has more processes.
        tasks = slurm.step_tasks(environment)
        for names in _MPI_VARIABLES:
            if int(environment.get(names[1], 1)) > tasks:
                return _from_mpi(environment, names)
        is_rank = "RANK" in environment and (tasks == 1 or "LOCAL_RANK" in environment)
        if is_rank and int(environment.get("WORLD_SIZE", 1)) > tasks:
            return _from_variables(environment, "RANK and WORLD_SIZE")
        return _from_srun(environment) if tasks > 1 and not _is_terminal(environment) else None
    except KeyError as error:
        raise UsageError(f"a launcher started this process, but did not set {error}.") from None
    except (ValueError, IndexError) as error:
        raise UsageError(f"cannot parse the launcher's environment variables: {error}.") from None


def host_name(environment: Mapping[str, str], placement: Placement | None) -> str:
    """Return this node's name, as SLURM knows it if it does."""
    # mpirun may copy the variables of its own node to the others.
    is_own = placement is None or placement.launcher != "mpirun"
    return (is_own and environment.get("SLURMD_NODENAME")) or socket.gethostname()


def _from_variables(environment: Mapping[str, str], launcher: str) -> Placement:
    rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    if not 0 <= rank < size:
        raise ValueError(f"RANK is {rank} and WORLD_SIZE is {size}")
    local_rank = int(environment.get("LOCAL_RANK", 0))
    return Placement(
        launcher,
        rank,
        size,
        local_rank,
        int(environment.get("LOCAL_WORLD_SIZE") or environment.get("LOCAL_SIZE") or local_rank + 1),
        environment["MASTER_ADDR"],
        int(environment.get("MASTER_PORT") or _DEFAULT_PORT),
        is_one_per_gpu="LOCAL_RANK" in environment,
        has_store=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _from_srun(environment: Mapping[str, str]) -> Placement:
    names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "JOB_ID", "STEP_ID")
    rank, size, local_rank, job, step = (int(environment[f"SLURM_{name}"]) for name in names)
    address = environment.get("MASTER_ADDR") or slurm.hosts(environment["SLURM_STEP_NODELIST"])[0]
    port = int(environment.get("MASTER_PORT") or _PORTS[(job * 101 + step) % len(_PORTS)])
    local_size = slurm.tasks_here(environment)
    return Placement("srun", rank, size, local_rank, local_size, address, port, job=f"{job}.{step}")


def _from_mpi(environment: Mapping[str, str], names: list[str]) -> Placement:
    rank, size = (int(environment[name]) for name in names[:2])
    local_rank, local_size = int(environment.get(names[2], 0)), int(environment.get(names[3], 1))
    nodes = slurm.hosts(environment.get("SLURM_JOB_NODELIST", ""))
    address = environment.get("MASTER_ADDR") or ("localhost" if local_size == size else None)
    if not (address := address or next(iter(nodes), None)):
        raise UsageError(
            "mpirun does not say where rank 0 runs; pass its host to every process as MASTER_ADDR, "
            'as in `mpirun -x MASTER_ADDR="$(hostname)"`.'
        )
    job = "".join(environment.get(name, "") for name in _MPI_JOB_VARIABLES)
    port = int(environment.get("MASTER_PORT") or _PORTS[zlib.crc32(job.encode()) % len(_PORTS)])
    return Placement("mpirun", rank, size, local_rank, local_size, address, port, job=job)


def _is_terminal(environment: Mapping[str, str]) -> bool:
    """Return whether this is the shell of `srun --pty`, whose other tasks run no commands."""
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID", "0") != "0":
        return False
    # A step that is started from that shell inherits the variable, but its tasks have no terminal.
    with contextlib.suppress(KeyError, psutil.Error):
        return psutil.Process(int(environment["SLURM_TASK_PID"])).terminal() is not None
    return True
