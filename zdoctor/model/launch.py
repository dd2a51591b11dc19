"""How a job's processes are started: the launcher, and the SLURM allocation around it."""

from typing import Literal, NamedTuple

from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Location, Value

Tool = Literal["python", "torchrun", "deepspeed", "accelerate", "other"]
# Placeholders for a node rank or an address that comes from a variable or a command.
PER_NODE, FROM_BATCH_SHELL, OWN_HOST = "<per node>", "<from the batch shell>", "<own host>"


class Allocation(NamedTuple):
    """The resources that the `#SBATCH` lines request, with the flags of `srun` applied."""

    at: Location
    nodes: Value[int]
    tasks: Value[int]
    tasks_per_node: Value[int]
    gpus_per_node: Value[int]
    job_name: Value[str]
    # The `srun` that starts the command, if there is one.
    srun_at: Location | None
    # True if the script changes the SLURM variables from which a framework reads these values.
    is_disguised: bool
    # Each `#SBATCH` line that has no effect, with the reason.
    dead_lines: tuple[tuple[Location, Literal["late", "variable"]], ...]
    # The nodes of the whole job, of which srun may use fewer.
    job_nodes: Value[int] = ABSENT
    # The GPUs that each task sees, if `--gpus-per-task` hides the others from it.
    gpus_per_task: Value[int] = ABSENT
    # The type in `--gres` or in one of the `--gpus` options, such as "a100".
    gpu_type: Value[str] = ABSENT
    # The node features that `--constraint` asks for.
    constraint: Value[str] = ABSENT
    # The bytes of one node, from `--mem`, `--mem-per-gpu` or `--mem-per-cpu`.
    memory_per_node: Value[int] = ABSENT


class Gpu(NamedTuple):
    """A kind of GPU."""

    name: str
    # Its memory in bytes. There are two sizes if the name leaves open which one is meant.
    sizes: tuple[int, ...]


class StrayCharacter(NamedTuple):
    """A character that looks like one with a meaning to the shell, and has none."""

    character: str
    at: Location
    # True if it is in a launch command, an `#SBATCH` line or a variable.
    is_vital: bool


class Launcher(NamedTuple):
    """One command that starts the training script, such as `torchrun ... train.py`."""

    tool: Tool
    at: Location | None
    # The launcher's own flags, spelled with underscores, merged over its config file.
    options: Settings
    script: Value[str]
    script_flags: Settings
    environment: Settings
    # Variables that the shell has set but not exported.
    unexported: Settings
    # False if the command is under a shell condition that cannot be decided.
    is_certain: bool
    nodes: Value[int] = ABSENT
    ranks_per_node: Value[int] = ABSENT
    node_rank: Value[str] = ABSENT
    address: Value[str] = ABSENT
    random_port_at: Location | None = None
    # True if the launcher must be started on every node, because it does not log in to them.
    needs_agents: bool = False
    # The flag that the launcher adds to the script's own.
    added_flag: str | None = None
    hostfile_found: Value[bool] = ABSENT
    forwards_variables: bool = False
    # True if another command, such as mpirun, runs the launcher, possibly on every node.
    is_wrapped: bool = False
    # True if the shell script starts no other program that could use the GPUs.
    is_alone: bool = True
    allocation: Allocation | None = None
    # The next line, if it looks like more flags that a missing backslash has cut off.
    cut_off_at: Location | None = None
    # True if the script starts a launcher on other nodes, in the background.
    has_remote_peers: bool = False
    stray_characters: tuple[StrayCharacter, ...] = ()
    # True if the command passes on arguments of the shell script that were not given.
    takes_more_arguments: bool = False
    # The flags that the script's parser refuses.
    refused_at: tuple[Location, ...] = ()


def count_devices(listed: str) -> int:
    """Return the number of devices in a list such as `CUDA_VISIBLE_DEVICES`'s "0,1"."""
    return len(listed.strip(",").split(","))
