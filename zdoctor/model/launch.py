"""How a job's processes are started."""

from __future__ import annotations

from typing import Literal, NamedTuple

from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Location, Value

Tool = Literal["python", "torchrun", "deepspeed", "accelerate", "other"]
# Node ranks and addresses that come from a variable or a command, as far as they can be told.
PER_NODE, FROM_BATCH_SHELL, OWN_HOST = "<per node>", "<from the batch shell>", "<own host>"


class Allocation(NamedTuple):
    """What the `#SBATCH` lines ask for, after the flags of `srun`."""

    at: Location
    nodes: Value[int]
    tasks: Value[int]
    tasks_per_node: Value[int]
    gpus_per_node: Value[int]
    job_name: Value[str]
    # Where srun starts the command, if it does.
    srun_at: Location | None
    # The script changes the variables by which a framework learns all this.
    is_disguised: bool
    # Each `#SBATCH` line that has no effect, with the reason.
    dead_lines: tuple[tuple[Location, Literal["late", "variable"]], ...]


class Launcher(NamedTuple):
    tool: Tool
    at: Location | None
    # The launcher's own flags, spelled with underscores, over its config file if it has one.
    options: Settings
    script: Value[str]
    script_flags: Settings
    environment: Settings
    # Variables that the shell has set but not exported.
    unexported: Settings
    # False under a condition that we cannot decide.
    is_certain: bool
    nodes: Value[int] = ABSENT
    ranks_per_node: Value[int] = ABSENT
    node_rank: Value[str] = ABSENT
    address: Value[str] = ABSENT
    random_port_at: Location | None = None
    # The launcher's agents meet by themselves, with no shell logging in to start them.
    needs_agents: bool = False
    # The flag that the launcher adds to the script's own.
    added_flag: str | None = None
    hostfile_found: Value[bool] = ABSENT
    forwards_variables: bool = False
    # Another command runs it, which may do so on each node, as mpirun does.
    is_wrapped: bool = False
    # The script starts no other program that could use its GPUs.
    is_alone: bool = True
    allocation: Allocation | None = None
    # The line after the command, if that reads like the rest of it.
    cut_off_at: Location | None = None
