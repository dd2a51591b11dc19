"""Rules that compare the SLURM allocation with the command that runs in it."""

from collections.abc import Iterator

from zdoctor.model.launch import FROM_BATCH_SHELL, PER_NODE, Allocation
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Auto, Known, Value, known_or, or_default
from zdoctor.rules.autofix import conflicts
from zdoctor.rules.base import (
    Answer,
    Violation,
    absent,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    present,
    rule,
)

_TASK_VARIABLES = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_NPROCS")


def _allocation(setup: Setup) -> Allocation | None:
    return setup.launcher.allocation if setup.launcher else None


def _lightning_allocation(setup: Setup) -> Allocation | None:
    """Return the allocation if Lightning takes its ranks from SLURM and not from a launcher."""
    runs_without_launcher = (
        setup.framework in ("lightning", "fabric")
        and setup.launcher
        and setup.launcher.tool == "python"
    )
    allocation = _allocation(setup)
    is_read = allocation and runs_without_launcher and not allocation.is_disguised
    return allocation if is_read and _reads_slurm(setup) is not False else None


def _reads_slurm(setup: Setup) -> Answer:
    """Test that the code does not hide SLURM from Lightning."""
    return absent(setup.uses("LightningEnvironment", "SLURM_*=", "SLURMEnvironment.detect="))


def _takes_rank_from_slurm(setup: Setup) -> bool:
    """Return whether a plain torch script joins a process group by SLURM's task variables."""
    is_plain = setup.framework == "torch" and setup.launcher and setup.launcher.tool == "python"
    if not (is_plain and setup.did("init-group")):
        return False
    reads = setup.calls("os.environ[]", "get", "getenv")
    return any(known_or(call.arguments["0"], None) in _TASK_VARIABLES for call in reads)


def _is_interactive(allocation: Allocation) -> bool:
    return matches(allocation.job_name, ("bash", "interactive").__contains__) is True


@rule("error", "slurm")
def srun_missing(setup: Setup) -> Iterator[Violation]:
    """The command has no `srun`, so it runs on the first node only and the other ranks never start.

    This applies to a launcher that expects several nodes, and to a job of several SLURM tasks in
    which Lightning or the script itself takes its rank from SLURM.
    """
    launcher, allocation = setup.launcher, _allocation(setup)
    if (
        launcher is None
        or allocation is None
        or allocation.srun_at
        or not launcher.is_certain
        or launcher.is_wrapped
        or launcher.has_remote_peers
    ):
        return
    waits_for = None
    if launcher.needs_agents and matches(allocation.nodes, lambda count: count > 1) is True:
        waits_for = launcher.nodes
    elif _takes_rank_from_slurm(setup) or (
        _lightning_allocation(setup)
        and not _is_interactive(allocation)
        and matches(setup.is_distributed) is True
    ):
        counts = (
            allocation.tasks_per_node,
            allocation.tasks,
            allocation.nodes if present(allocation.tasks_per_node) is True else Absent(),
        )
        waits_for = next(
            (count for count in counts if matches(count, lambda n: n > 1) is True), None
        )
    if waits_for and holds(
        matches(waits_for, lambda count: count > 1),
        setup.framework == "torch" or launcher.needs_agents or _reads_slurm(setup),
    ):
        yield Violation(
            "Without srun, this command runs once, on the first node, and waits for processes "
            "that are never started. The job hangs until it times out.",
            "put srun before the command.",
            [
                (launcher.at, "the command"),
                *label(waits_for, "what it waits for"),
                *label(allocation.nodes, "the nodes"),
            ],
        )


@rule("error", "slurm")
def more_nodes_than_allocated(setup: Setup) -> Iterator[Violation]:
    """The launcher waits for more nodes than SLURM starts it on."""
    launcher, allocation = setup.launcher, _allocation(setup)
    if not (launcher and allocation and allocation.srun_at and launcher.needs_agents):
        return
    # Several srun commands may each start a part of the job's nodes.
    wanted, given = launcher.nodes, allocation.nodes if launcher.is_alone else allocation.job_nodes
    if not (isinstance(wanted, Known) and isinstance(given, Known) and given.at):
        return
    # With a node rank of its own, the job may be one of several that train together.
    is_whole_job = given.value > 1 or absent(launcher.node_rank) is True
    is_whole_job |= matches(launcher.node_rank, (PER_NODE, FROM_BATCH_SHELL).__contains__) is True
    if launcher.is_certain and is_whole_job and wanted.value > given.value:
        yield Violation(
            f"{launcher.tool} waits for {wanted.value} nodes, but SLURM starts it on "
            f"{given.value}. The job hangs until the rendezvous times out.",
            "take the number from $SLURM_NNODES, or ask SLURM for more nodes.",
            [*label(wanted, "the launcher's nodes"), *label(given, "SLURM's nodes")],
        )


@rule("warning", "slurm")
def gpu_hidden_from_task(setup: Setup) -> Iterator[Violation]:
    """Under `--gpus-per-task`, a task selects its GPU by its local rank.

    Since SLURM 21.08, that option also binds each task to its own GPUs, which the task sees
    numbered from 0. It is a warning because `--gpu-bind=none` on sbatch's command line undoes that.
    """
    launcher, allocation = setup.launcher, _allocation(setup)
    if not (launcher and allocation and allocation.srun_at and launcher.tool == "python"):
        return
    seen, tasks = allocation.gpus_per_task, _tasks_per_node(allocation)
    if not (isinstance(seen, Known) and isinstance(tasks, Known) and tasks.value > seen.value):
        return
    picks = [a.at for a in setup.did("pick-device") if a.details["by"] == "local" and not a.guards]
    places = [(at, "the GPU is selected here") for at in picks[:1]]
    if _lightning_allocation(setup) and matches(setup.devices, seen.value.__lt__) is True:
        places += label(setup.devices, "Lightning selects the GPU by the local rank")
    changed = ("SLURM_GPU_BIND", "SLURM_TRES_BIND", "CUDA_VISIBLE_DEVICES")
    if places and holds(
        not any(name in launcher.environment.values for name in changed),
        absent(setup.uses("CUDA_VISIBLE_DEVICES=")),
    ):
        yield Violation(
            f"With --gpus-per-task={seen.value}, each of a node's {tasks.value} tasks sees only "
            f"its own GPU{'s' * (seen.value > 1)}, numbered from 0. The tasks with a local rank of "
            f'{seen.value} or more fail with "invalid device ordinal".',
            f"use --gpus-per-node={seen.value * tasks.value} instead, or add --gpu-bind=none.",
            [*places, *label(seen, "the GPUs of a task"), *label(tasks, "the tasks")],
        )


def _tasks_per_node(allocation: Allocation) -> Value[int]:
    tasks, nodes = allocation.tasks, allocation.nodes
    is_implied = isinstance(allocation.tasks_per_node, Absent)
    if is_implied and isinstance(tasks, Known) and isinstance(nodes, Known):
        return Known(-(-tasks.value // nodes.value), tasks.at)
    return allocation.tasks_per_node


@rule("error", "slurm")
def launcher_per_task(setup: Setup) -> Iterator[Violation]:
    """srun starts several launchers on each node, and each starts a full set of ranks."""
    launcher, allocation = setup.launcher, _allocation(setup)
    if (
        launcher is None
        or allocation is None
        or not allocation.srun_at
        or launcher.tool in ("python", "other")
    ):
        return
    tasks = _tasks_per_node(allocation)
    if (
        launcher.is_certain
        and holds(matches(tasks, lambda count: count > 1))
        and equals(launcher.ranks_per_node, 1) is not True
    ):
        yield Violation(
            f"srun starts {known(tasks)} copies of {launcher.tool} on each node, and each starts "
            "its own ranks on the same GPUs. They compete for the port or for GPU memory.",
            "use --ntasks-per-node=1.",
            [
                *label(tasks, "the tasks"),
                (allocation.srun_at, "srun"),
                (launcher.at, "the launcher"),
            ],
        )


@rule("error", "slurm")
def slurm_tasks_need_per_node(setup: Setup) -> Iterator[Violation]:
    """Lightning rejects `--ntasks` without `--ntasks-per-node`."""
    allocation = _lightning_allocation(setup)
    if (
        allocation
        and not _is_interactive(allocation)
        and holds(
            matches(allocation.tasks, lambda count: count > 1),
            absent(allocation.tasks_per_node),
            _reads_slurm(setup),
        )
    ):
        yield Violation(
            "The SLURM job sets --ntasks but not --ntasks-per-node. Lightning raises a "
            "RuntimeError.",
            "set --ntasks-per-node to the number of GPUs on each node.",
            label(allocation.tasks, "the tasks"),
        )


@rule("error", "slurm", fixes="unsafe")
def slurm_disagrees_with_devices(setup: Setup) -> Iterator[Violation]:
    """Lightning's `devices` or `num_nodes` differs from SLURM's `--ntasks-per-node` or `--nodes`.

    Lightning compares them when `fit` starts, and raises a ValueError.
    """
    allocation = _lightning_allocation(setup)
    # With an explicit strategy, Lightning compares the two even on one device.
    is_parallel = matches(setup.is_distributed) is True or (
        matches(setup.arguments["strategy"], "auto".__ne__) is True
        and on(setup, "ddp", "fsdp", "deepspeed") is True
        and matches(setup.spawns) is False
    )
    if allocation is None or _is_interactive(allocation) or not is_parallel:
        return
    devices = setup.devices
    if isinstance(devices, Absent | Auto) or equals(setup.arguments.integer("devices"), -1) is True:
        devices = allocation.gpus_per_node
    for name, in_lightning, flag, in_slurm in (
        ("devices", devices, "--ntasks-per-node", allocation.tasks_per_node),
        (
            "num_nodes",
            or_default(setup.arguments.integer("num_nodes"), 1),
            "--nodes",
            allocation.nodes,
        ),
    ):
        if (
            isinstance(in_lightning, Known)
            and isinstance(in_slurm, Known)
            and in_lightning.value != in_slurm.value
            and present(allocation.tasks_per_node) is True
            and holds(_reads_slurm(setup))
        ):
            yield Violation(
                f"Lightning's {name} is {in_lightning.value}, but SLURM's {flag} is "
                f"{in_slurm.value}. Lightning raises a ValueError when fit starts.",
                f"set {name} and {flag} to the same number.",
                [
                    *label(in_lightning, f"Lightning's {name}"),
                    *label(in_slurm, f"SLURM's {flag}"),
                    (setup.at, "the Trainer"),
                ],
                autofix=conflicts.set_num_nodes(setup, in_slurm.value)
                if name == "num_nodes"
                else None,
            )


@rule("error", "slurm")
def slurm_one_task(setup: Setup) -> Iterator[Violation]:
    """With `--ntasks=1`, Lightning runs one rank however many `devices` it is given."""
    allocation = _lightning_allocation(setup)
    if (
        allocation
        and not _is_interactive(allocation)
        and equals(allocation.tasks, 1) is True
        and absent(allocation.tasks_per_node) is True
        and holds(matches(setup.devices, lambda count: count > 1), _reads_slurm(setup))
    ):
        yield Violation(
            "SLURM's --ntasks is 1, and Lightning relies on SLURM to start the ranks. Lightning's "
            f"devices is {known(setup.devices)}, but the job silently trains on one GPU.",
            f"use --ntasks-per-node={known(setup.devices)}, with srun.",
            [*label(allocation.tasks, "one task"), *label(setup.devices, "the devices")],
        )


@rule("error", "slurm")
def slurm_job_name_hides_slurm(setup: Setup) -> Iterator[Violation]:
    """In a job named `bash` or `interactive`, Lightning ignores SLURM's tasks."""
    allocation = _lightning_allocation(setup)
    if (
        allocation
        and allocation.srun_at
        and _is_interactive(allocation)
        and holds(matches(allocation.tasks_per_node, lambda count: count > 1), _reads_slurm(setup))
    ):
        yield Violation(
            f'The SLURM job is named "{known(allocation.job_name)}", so Lightning treats it as an '
            "interactive shell. Each srun task starts its own training run on the same GPUs.",
            "rename the job.",
            [*label(allocation.job_name, "the name"), (allocation.srun_at, "srun")],
        )


@rule("warning", "slurm")
def sbatch_line_has_no_effect(setup: Setup) -> Iterator[Violation]:
    """An `#SBATCH` line comes after the first command, or uses a variable that is not expanded."""
    for at, why in allocation.dead_lines if (allocation := _allocation(setup)) else ():
        if why == "late":
            yield Violation(
                "sbatch stops reading directives at the first command, so this one is ignored.",
                "move it above every command.",
                [(at, "ignored")],
            )
        else:
            yield Violation(
                "sbatch does not expand variables in its directives, so it rejects this value, "
                "unless the file is a template.",
                "write the number, or pass it on sbatch's command line.",
                [(at, "the directive")],
            )
