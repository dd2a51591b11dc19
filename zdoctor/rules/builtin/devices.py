"""The job's GPUs, against the ranks that are started and the device that each takes."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, or_default
from zdoctor.rules.autofix import owners
from zdoctor.rules.base import Violation, holds, known, label, matches, present, rule
from zdoctor.rules.builtin.launchers import launched_by


@rule("error", "launchers")
def more_ranks_than_gpus(setup: Setup) -> Iterator[Violation]:
    """A node starts more ranks than it has GPUs, by `CUDA_VISIBLE_DEVICES` or its allocation."""
    launcher = launched_by(setup)
    if launcher is None or (launcher.tool == "deepspeed" and not launcher.allocation):
        return
    ranks = (
        setup.devices
        if launcher.tool == "python" and isinstance(setup.devices, Known)
        else launcher.ranks_per_node
    )
    visible = launcher.environment.text("CUDA_VISIBLE_DEVICES")
    gpus = launcher.allocation.gpus_per_node if launcher.allocation else Absent()
    if (
        isinstance(visible, Known)
        and visible.value not in ("", "-1")
        and launcher.tool != "deepspeed"
    ):
        gpus = Known(len(visible.value.strip(",").split(",")), visible.at)
    # Accelerate's own list of GPUs replaces the variable.
    has_own_list = matches(launcher.options["gpu_ids"], lambda listed: listed != "all") is True
    if (
        isinstance(ranks, Known)
        and isinstance(gpus, Known)
        and ranks.value > gpus.value
        and not has_own_list
    ):
        yield Violation(
            f"Each node starts {ranks.value} ranks and has {gpus.value} "
            f"GPU{'s' * (gpus.value > 1)}. The ranks without one fail with an invalid device "
            "ordinal.",
            "make the two numbers equal.",
            [*label(ranks, "the ranks"), *label(gpus, "the GPUs")],
            "error" if launcher.is_certain else "warning",
        )


@rule("warning", "launchers")
def gpus_left_idle(setup: Setup) -> Iterator[Violation]:
    """The job is given more GPUs than it starts ranks, by its `#SBATCH` lines or by `--gpus`."""
    launcher = launched_by(setup, "torchrun", "deepspeed", "accelerate")
    if (
        launcher is None
        or not (launcher.is_certain and launcher.is_alone)
        or not (isinstance(launcher.nodes, Known) and isinstance(launcher.ranks_per_node, Known))
    ):
        return
    given, ranks = launcher.allocation, launcher.nodes.value * launcher.ranks_per_node.value
    total = setup.gpus
    if given and isinstance(given.nodes, Known) and isinstance(given.gpus_per_node, Known):
        total = Known(
            given.nodes.value * given.gpus_per_node.value, given.gpus_per_node.at, given.nodes.at
        )
    if isinstance(total, Known) and total.value > ranks:
        yield Violation(
            f"The job has {total.value} GPUs, and the launcher starts {ranks} "
            f"rank{'s' * (ranks > 1)} for it. The other GPUs sit idle or train a copy of their "
            "own, and the batch is smaller than planned.",
            f"start {total.value} ranks"
            + (
                "; num_processes is the total of all machines."
                if launcher.tool == "accelerate"
                else ": the ranks of a node times the nodes, both of which the launcher must be "
                "told."
            ),
            [
                *label(launcher.ranks_per_node, "the ranks"),
                *label(launcher.nodes, "the nodes"),
                (launcher.at, "the command"),
                *label(total, "the GPUs"),
            ],
        )


@rule("error", "launchers", fixes="unsafe")
def launcher_disagrees_with_devices(setup: Setup) -> Iterator[Violation]:
    """Under torchrun, Lightning's `devices` x `num_nodes` must be the number of ranks."""
    launcher, nodes = (
        launched_by(setup, "torchrun"),
        or_default(setup.arguments.integer("num_nodes"), 1),
    )
    if (
        launcher
        and isinstance(setup.devices, Known)
        and holds(present(nodes), present(launcher.nodes), present(launcher.ranks_per_node))
    ):
        asked, started = (
            setup.devices.value * known(nodes),
            known(launcher.nodes) * known(launcher.ranks_per_node),
        )
        if asked != started and matches(setup.is_distributed) is True:
            yield Violation(
                f"torchrun starts {started} ranks, and Lightning is set up for "
                f"{setup.devices.value} devices x {known(nodes)} nodes. It raises a ValueError.",
                f"set devices to {known(launcher.ranks_per_node)} and num_nodes to "
                f"{known(launcher.nodes)}.",
                [
                    *label(setup.devices, "the devices"),
                    *label(nodes, "Lightning's nodes"),
                    *label(launcher.ranks_per_node, "the ranks"),
                    *label(launcher.nodes, "the nodes"),
                ],
                autofix=owners.node_count(setup, known(launcher.nodes))
                if setup.devices.value == known(launcher.ranks_per_node)
                else None,
            )


@rule("error", "torch")
def global_rank_as_device(setup: Setup) -> Iterator[Violation]:
    """A GPU is chosen by the global rank, which on a second node is past the last GPU."""
    wrong = [action for action in setup.did("pick-device") if action.details["by"] == "global"]
    if wrong and setup.launcher and holds(matches(setup.launcher.nodes, lambda count: count > 1)):
        yield Violation(
            f"The GPU is chosen by the global rank, and the job has {known(setup.launcher.nodes)} "
            "nodes. On all but the first, that is an invalid device ordinal.",
            'use the local rank: int(os.environ["LOCAL_RANK"]).',
            [
                *[(action.at, "chosen here") for action in wrong[:3]],
                *label(setup.launcher.nodes, "the nodes"),
            ],
        )


@rule("error", "torch")
def one_device_for_all_ranks(setup: Setup) -> Iterator[Violation]:
    """Every rank of a node takes the same GPU: one with a fixed number, or the default one."""
    # The frameworks set the current device themselves.
    picks = [
        a
        for a in setup.did("pick-device")
        if a.details["by"] != "default" or setup.framework == "torch"
    ]
    launcher = setup.launcher
    if (
        not picks
        or launcher is None
        or launcher.tool in ("python", "other")
        or setup.mentions("CUDA_VISIBLE_DEVICES")
    ):
        return
    if all(a.details["by"] in ("number", "default") and not a.guards for a in picks) and holds(
        matches(launcher.ranks_per_node, lambda count: count > 1)
    ):
        yield Violation(
            f"All {known(launcher.ranks_per_node)} ranks of a node take the same GPU. NCCL "
            "refuses that as a duplicate GPU.",
            'use the local rank: int(os.environ["LOCAL_RANK"]).',
            [
                *[(action.at, "chosen here") for action in picks[:3]],
                *label(launcher.ranks_per_node, "the ranks"),
            ],
        )
