"""Rules for the rendezvous, in which the nodes of a job find each other."""

from collections.abc import Iterator

from zdoctor.model.launch import FROM_BATCH_SHELL, OWN_HOST, PER_NODE, Launcher
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, or_default
from zdoctor.rules.base import (
    Violation,
    absent,
    equals,
    holds,
    known,
    label,
    matches,
    present,
    rule,
)
from zdoctor.rules.builtin.launchers import launched_by


def _spans_nodes(launcher: Launcher) -> bool:
    """Return whether the command must be started separately on each of several nodes."""
    return (
        launcher.needs_agents
        and launcher.is_certain
        and holds(matches(launcher.nodes, lambda count: count > 1))
    )


def _under_srun(launcher: Launcher) -> bool:
    """Return whether srun may run this same command on several nodes."""
    allocation = launcher.allocation
    is_single = (
        allocation
        and isinstance(allocation.nodes, Known)
        and allocation.nodes.at
        and allocation.nodes.value == 1
    )
    return allocation is not None and allocation.srun_at is not None and not is_single


@rule("error", "launchers")
def nodes_cannot_meet(setup: Setup) -> Iterator[Violation]:
    """The nodes share no rendezvous address: it is missing, a loopback address, or each node's own.

    `--standalone` has the same effect. The finding is a warning if the command may be meant only
    for the first node.
    """
    launcher = launched_by(setup)
    if launcher is None or not _spans_nodes(launcher):
        return
    standalone, address = launcher.options["standalone"], launcher.address
    if (
        equals(launcher.options.text("rdzv_backend"), "c10d") is True
        and launcher.tool == "torchrun"
        and absent(launcher.options["rdzv_endpoint"]) is True
    ):
        address = Absent()
    is_local = matches(
        address,
        lambda host: host in ("localhost", "0.0.0.0", OWN_HOST, "") or host.startswith("127."),
    )
    is_first = not _under_srun(launcher) and equals(launcher.node_rank, "0") is True
    if present(standalone) is True or (not is_first and holds(is_local or absent(address))):
        why = (
            "--standalone gives each node its own rendezvous"
            if present(standalone) is True
            else "each node looks for the others at its own address"
        )
        yield Violation(
            f"The job has {known(launcher.nodes)} nodes, but {why}. They wait for each other "
            "until the rendezvous times out.",
            "pass the first node's host name to all nodes, in "
            + ("--rdzv_endpoint." if launcher.tool == "torchrun" else "--main_process_ip."),
            [
                *label(standalone, "standalone"),
                *label(address, "the address"),
                *label(
                    launcher.options["master_addr"],
                    "unused with c10d" if isinstance(address, Absent) else "the address",
                ),
                *label(launcher.nodes, "the nodes"),
                (launcher.at, "the command"),
            ],
            "error" if _under_srun(launcher) or present(standalone) is True else "warning",
        )


@rule("error", "launchers")
def same_rank_on_every_node(setup: Setup) -> Iterator[Violation]:
    """With the static rendezvous backend, every node is started with the same node rank.

    This happens with `$SLURM_NODEID` when the batch script expands it, before srun starts the
    tasks.
    """
    launcher = launched_by(setup)
    if launcher is None or not (_under_srun(launcher) and _spans_nodes(launcher)):
        return
    rank, backend = launcher.node_rank, or_default(launcher.options.text("rdzv_backend"), "static")
    if holds(
        equals(backend, "static"),
        absent(launcher.options["standalone"]),
        absent(rank) or matches(rank, PER_NODE.__ne__),
    ):
        is_expanded_early = equals(rank, FROM_BATCH_SHELL) is True
        yield Violation(
            (
                "The node rank is expanded once, by the batch script on the first node, so"
                if is_expanded_early
                else "srun runs this same command on all nodes, so"
            )
            + " every node gets the same rank. The job hangs in the rendezvous.",
            "expand the node rank in each task, as in srun bash -c '... $SLURM_NODEID ...', or "
            "use --rdzv_backend c10d.",
            [
                *label(rank, "the node rank"),
                (launcher.at, "the command"),
                *label(launcher.nodes, "the nodes"),
            ],
        )


@rule("error", "launchers")
def port_differs_by_node(setup: Setup) -> Iterator[Violation]:
    """The rendezvous port is chosen at random in a command that srun runs on each node."""
    if (launcher := launched_by(setup)) and launcher.random_port_at and _spans_nodes(launcher):
        yield Violation(
            "Each node picks its own random port, and looks for the other nodes on it. They never "
            "connect, and the job hangs.",
            "pick the port once in the batch script and export it, or derive it from SLURM_JOB_ID.",
            [(launcher.random_port_at, "picked here"), (launcher.at, "the command")],
        )
