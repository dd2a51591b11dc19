"""Rules that compare the SLURM allocation with the command that runs in it."""

from collections.abc import Iterator

from zdoctor.model.launch import Allocation
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Auto, Known, or_default
from zdoctor.rules.autofix import conflicts
from zdoctor.rules.base import (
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

_HIDES_SLURM = r"LightningEnvironment|SLURM_\w+[\"']\] *=[^=]|(pop|del).*SLURM_"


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
    return (
        allocation
        if allocation
        and runs_without_launcher
        and not allocation.is_disguised
        and not setup.mentions(_HIDES_SLURM)
        else None
    )


def _is_interactive(allocation: Allocation) -> bool:
    return matches(allocation.job_name, ("bash", "interactive").__contains__) is True


@rule("error", "slurm")
def srun_missing(setup: Setup) -> Iterator[Violation]:
    """The command has no `srun`, so it runs on the first node only and the other ranks never start.

    This applies to a launcher that expects several nodes, and to Lightning with several SLURM
    tasks.
    """
    launcher, allocation = setup.launcher, _allocation(setup)
    if (
        launcher is None
        or allocation is None
        or allocation.srun_at
        or not launcher.is_certain
        or launcher.is_wrapped
    ):
        return
    waits_for = None
    if launcher.needs_agents and matches(allocation.nodes, lambda count: count > 1) is True:
        waits_for = launcher.nodes
    elif (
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
    if waits_for and holds(matches(waits_for, lambda count: count > 1)):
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
    tasks = allocation.tasks_per_node
    if (
        isinstance(tasks, Absent)
        and isinstance(allocation.tasks, Known)
        and isinstance(allocation.nodes, Known)
    ):
        tasks = Known(-(-allocation.tasks.value // allocation.nodes.value), allocation.tasks.at)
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
            matches(allocation.tasks, lambda count: count > 1), absent(allocation.tasks_per_node)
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
        and holds(matches(setup.devices, lambda count: count > 1))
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
        and holds(matches(allocation.tasks_per_node, lambda count: count > 1))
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
