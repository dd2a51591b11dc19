"""The SLURM allocation, against what is started in it."""

from collections.abc import Iterator

from zdoctor.model.launch import Allocation
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Auto, Known, or_default
from zdoctor.rules.autofix import owners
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


def _lightnings(setup: Setup) -> Allocation | None:
    """The allocation, where Lightning takes its ranks from SLURM and not from a launcher."""
    is_own = (
        setup.framework in ("lightning", "fabric")
        and setup.launcher
        and setup.launcher.tool == "python"
    )
    given = _allocation(setup)
    return (
        given
        if given and is_own and not given.is_disguised and not setup.mentions(_HIDES_SLURM)
        else None
    )


def _is_interactive(given: Allocation) -> bool:
    return matches(given.job_name, ("bash", "interactive").__contains__) is True


@rule("error", "slurm")
def srun_missing(setup: Setup) -> Iterator[Violation]:
    """The batch script runs on the first node only, and nothing starts the job's other processes.

    That holds for a launcher that expects several nodes, and for Lightning with several tasks.
    """
    launcher, given = setup.launcher, _allocation(setup)
    if (
        launcher is None
        or given is None
        or given.srun_at
        or not launcher.is_certain
        or launcher.is_wrapped
    ):
        return
    waits_for = None
    if launcher.needs_agents and matches(given.nodes, lambda count: count > 1) is True:
        waits_for = launcher.nodes
    elif (
        _lightnings(setup) and not _is_interactive(given) and matches(setup.is_distributed) is True
    ):
        counts = (
            given.tasks_per_node,
            given.tasks,
            given.nodes if present(given.tasks_per_node) is True else Absent(),
        )
        waits_for = next(
            (count for count in counts if matches(count, lambda n: n > 1) is True), None
        )
    if waits_for and holds(matches(waits_for, lambda count: count > 1)):
        yield Violation(
            "This command runs once, on the first node, and waits for processes that nothing "
            "starts. The job hangs until it times out.",
            "put srun before it.",
            [
                (launcher.at, "the command"),
                *label(waits_for, "what it waits for"),
                *label(given.nodes, "the nodes"),
            ],
        )


@rule("error", "slurm")
def launcher_per_task(setup: Setup) -> Iterator[Violation]:
    """srun starts several launchers on each node, and each starts a full set of ranks."""
    launcher, given = setup.launcher, _allocation(setup)
    if (
        launcher is None
        or given is None
        or not given.srun_at
        or launcher.tool in ("python", "other")
    ):
        return
    tasks = given.tasks_per_node
    if (
        isinstance(tasks, Absent)
        and isinstance(given.tasks, Known)
        and isinstance(given.nodes, Known)
    ):
        tasks = Known(-(-given.tasks.value // given.nodes.value), given.tasks.at)
    if (
        launcher.is_certain
        and holds(matches(tasks, lambda count: count > 1))
        and equals(launcher.ranks_per_node, 1) is not True
    ):
        yield Violation(
            f"srun starts {known(tasks)} copies of {launcher.tool} on each node, and each starts "
            "its own ranks on the same GPUs. They clash over the port or the memory.",
            "use --ntasks-per-node=1.",
            [*label(tasks, "the tasks"), (given.srun_at, "srun"), (launcher.at, "the launcher")],
        )


@rule("error", "slurm")
def slurm_tasks_need_per_node(setup: Setup) -> Iterator[Violation]:
    """Lightning refuses `--ntasks` without `--ntasks-per-node`."""
    given = _lightnings(setup)
    if (
        given
        and not _is_interactive(given)
        and holds(matches(given.tasks, lambda count: count > 1), absent(given.tasks_per_node))
    ):
        yield Violation(
            "The tasks are given by --ntasks alone. Lightning raises a RuntimeError.",
            "use --ntasks-per-node, with the number of GPUs on a node.",
            label(given.tasks, "the tasks"),
        )


@rule("error", "slurm", fixes="unsafe")
def slurm_disagrees_with_devices(setup: Setup) -> Iterator[Violation]:
    """Lightning's `devices` and `num_nodes` must be SLURM's tasks on a node and its nodes."""
    given = _lightnings(setup)
    # A strategy that is named compares the two even when it is set up for one device.
    is_parallel = matches(setup.is_distributed) is True or (
        matches(setup.arguments["strategy"], "auto".__ne__) is True
        and on(setup, "ddp", "fsdp", "deepspeed") is True
        and matches(setup.spawns) is False
    )
    if given is None or _is_interactive(given) or not is_parallel:
        return
    devices = setup.devices
    if isinstance(devices, Absent | Auto) or equals(setup.arguments.integer("devices"), -1) is True:
        devices = given.gpus_per_node
    for name, own, flag, slurms in (
        ("devices", devices, "--ntasks-per-node", given.tasks_per_node),
        ("num_nodes", or_default(setup.arguments.integer("num_nodes"), 1), "--nodes", given.nodes),
    ):
        if (
            isinstance(own, Known)
            and isinstance(slurms, Known)
            and own.value != slurms.value
            and present(given.tasks_per_node) is True
        ):
            yield Violation(
                f"{name} is {own.value}, and SLURM's {flag} is {slurms.value}. Lightning raises a "
                "ValueError as fit starts.",
                "make them equal.",
                [*label(own, "Lightning's"), *label(slurms, "SLURM's"), (setup.at, "the Trainer")],
                autofix=owners.node_count(setup, slurms.value) if name == "num_nodes" else None,
            )


@rule("error", "slurm")
def slurm_one_task(setup: Setup) -> Iterator[Violation]:
    """With `--ntasks=1`, Lightning runs one rank however many `devices` it is given."""
    given = _lightnings(setup)
    if (
        given
        and not _is_interactive(given)
        and equals(given.tasks, 1) is True
        and absent(given.tasks_per_node) is True
        and holds(matches(setup.devices, lambda count: count > 1))
    ):
        yield Violation(
            "SLURM gives the job one task, and Lightning leaves the starting of ranks to SLURM. "
            f"One of the {known(setup.devices)} GPUs trains, and nothing fails.",
            f"use --ntasks-per-node={known(setup.devices)}, with srun.",
            [*label(given.tasks, "one task"), *label(setup.devices, "the devices")],
        )


@rule("error", "slurm")
def slurm_job_name_hides_slurm(setup: Setup) -> Iterator[Violation]:
    """In a job named `bash` or `interactive`, Lightning ignores SLURM's tasks."""
    given = _lightnings(setup)
    if (
        given
        and given.srun_at
        and _is_interactive(given)
        and holds(matches(given.tasks_per_node, lambda count: count > 1))
    ):
        yield Violation(
            f"Lightning takes a job named {known(given.job_name)} for an interactive one, so each "
            "of srun's tasks starts a job of its own on the same GPUs.",
            "rename the job.",
            [*label(given.job_name, "the name"), (given.srun_at, "srun")],
        )


@rule("warning", "slurm")
def sbatch_line_has_no_effect(setup: Setup) -> Iterator[Violation]:
    """An `#SBATCH` line comes after the first command, or holds a variable that nothing expands."""
    for at, why in given.dead_lines if (given := _allocation(setup)) else ():
        if why == "late":
            yield Violation(
                "sbatch stops reading directives at the first command, so this one is ignored.",
                "move it above every command.",
                [(at, "ignored")],
            )
        else:
            yield Violation(
                "sbatch does not expand variables in its directives, so it refuses this value, "
                "unless the file is a template.",
                "write the number, or pass it on sbatch's command line.",
                [(at, "the directive")],
            )
