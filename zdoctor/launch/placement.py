"""Read this process's rank and rendezvous address from the variables of torchrun or srun."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from zdoctor.model.errors import UsageError

# Rendezvous ports are chosen below Linux's ephemeral range, where any connection may hold a port.
_PORTS = range(20_000, 30_000)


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
    """Return this process's placement, or None if neither torchrun nor srun started it as a rank.

    torchrun takes priority, since srun may have started torchrun.
    """
    try:
        if "TORCHELASTIC_RUN_ID" in environment:
            return _from_torchrun(environment)
        # SLURM_PROCID and SLURM_NTASKS will not do: a batch script has them too, though it is a
        # single process.
        if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            return _from_srun(environment)
    except KeyError as error:
        raise UsageError(f"a launcher started this process, but did not set {error}.") from None
    except ValueError as error:
        raise UsageError(f"cannot parse the launcher's environment variables: {error}.") from None
    return None


def _from_torchrun(environment: Mapping[str, str]) -> Placement:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
    rank, size, local_rank, local_size, port = (int(environment[name]) for name in names)
    address = environment["MASTER_ADDR"]
    return Placement("torchrun", rank, size, local_rank, local_size, address, port)


def _from_srun(environment: Mapping[str, str]) -> Placement:
    names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "JOB_ID", "STEP_ID")
    rank, size, local_rank, job, step = (int(environment[f"SLURM_{name}"]) for name in names)
    local_size = -(-size // int(environment.get("SLURM_STEP_NUM_NODES", 1)))
    address = environment.get("MASTER_ADDR") or _first_host(environment["SLURM_STEP_NODELIST"])
    port = int(environment.get("MASTER_PORT") or _PORTS[(job * 101 + step) % len(_PORTS)])
    return Placement("srun", rank, size, local_rank, local_size, address, port)


def _first_host(nodes: str) -> str:
    """Return the first host of a SLURM node list: `gpu07-ib` for `gpu[07-09,12]-ib,big3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
