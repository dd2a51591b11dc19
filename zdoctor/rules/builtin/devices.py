"""Rules that compare the job's GPUs with its ranks, and check which GPU each rank selects."""

from collections.abc import Iterator

from zdoctor.model.launch import count_devices
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, or_default
from zdoctor.rules.autofix import conflicts
from zdoctor.rules.base import Violation, absent, holds, known, label, matches, present, rule
from zdoctor.rules.builtin.launchers import launched_by

_CHANGES_CURRENT_DEVICE = (
    "set_device",
    "*device_index",
    "cuda.device",
    "init_device_mesh",
    "DeviceMesh",
)


@rule("error", "launchers")
def more_ranks_than_gpus(setup: Setup) -> Iterator[Violation]:
    """A node starts more ranks than it has GPUs.

    The number of GPUs is taken from `CUDA_VISIBLE_DEVICES`, or else from the SLURM allocation.
    """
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
        gpus = Known(count_devices(visible.value), visible.at)
    # Accelerate's gpu_ids option overrides CUDA_VISIBLE_DEVICES.
    has_gpu_ids = matches(launcher.options["gpu_ids"], lambda listed: listed != "all") is True
    if (
        isinstance(ranks, Known)
        and isinstance(gpus, Known)
        and ranks.value > gpus.value
        and not has_gpu_ids
    ):
        yield Violation(
            f"Each node starts {ranks.value} ranks, but has only {gpus.value} "
            f'GPU{"s" * (gpus.value > 1)}. The ranks without a GPU fail with "invalid device '
            'ordinal".',
            "start one rank per GPU: lower the number of ranks, or give the job more GPUs.",
            [*label(ranks, "the ranks per node"), *label(gpus, "the GPUs per node")],
            "error" if launcher.is_certain else "warning",
        )


@rule("warning", "launchers")
def gpus_left_idle(setup: Setup) -> Iterator[Violation]:
    """The job has more GPUs than the launcher starts ranks.

    The number of GPUs is taken from the `#SBATCH` lines, or else from zdoctor's `--gpus` flag.
    """
    launcher = launched_by(setup, "torchrun", "deepspeed", "accelerate")
    if (
        launcher is None
        or not (launcher.is_certain and launcher.is_alone)
        or not (isinstance(launcher.nodes, Known) and isinstance(launcher.ranks_per_node, Known))
    ):
        return
    allocation, ranks = launcher.allocation, launcher.nodes.value * launcher.ranks_per_node.value
    total = setup.gpus
    if (
        allocation
        and isinstance(allocation.nodes, Known)
        and isinstance(allocation.gpus_per_node, Known)
    ):
        total = Known(
            allocation.nodes.value * allocation.gpus_per_node.value,
            allocation.gpus_per_node.at,
            allocation.nodes.at,
        )
    if isinstance(total, Known) and total.value > ranks:
        yield Violation(
            f"The job has {total.value} GPUs, but the launcher starts only {ranks} "
            f"rank{'s' * (ranks > 1)}. The other GPUs sit idle or train a separate copy of the "
            "model, and the global batch is smaller than planned.",
            f"start {total.value} ranks"
            + (
                "; num_processes is the total over all machines."
                if launcher.tool == "accelerate"
                else "; give the launcher both the ranks per node and the number of nodes."
            ),
            [
                *label(launcher.ranks_per_node, "the ranks per node"),
                *label(launcher.nodes, "the number of nodes"),
                (launcher.at, "the launch command"),
                *label(total, "the job's GPUs"),
            ],
        )


@rule("error", "launchers", fixes="unsafe")
def launcher_disagrees_with_devices(setup: Setup) -> Iterator[Violation]:
    """Lightning's `devices` x `num_nodes` differs from the number of ranks that torchrun starts."""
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
                f"torchrun starts {started} ranks, but Lightning is configured with "
                f"devices={setup.devices.value} and num_nodes={known(nodes)}, which is {asked} in "
                "total. Lightning raises a ValueError.",
                f"set devices to {known(launcher.ranks_per_node)} and num_nodes to "
                f"{known(launcher.nodes)}.",
                [
                    *label(setup.devices, "Lightning's devices"),
                    *label(nodes, "Lightning's num_nodes"),
                    *label(launcher.ranks_per_node, "torchrun's ranks per node"),
                    *label(launcher.nodes, "torchrun's number of nodes"),
                ],
                autofix=conflicts.set_num_nodes(setup, known(launcher.nodes))
                if setup.devices.value == known(launcher.ranks_per_node)
                else None,
            )


@rule("error", "torch")
def global_rank_as_device(setup: Setup) -> Iterator[Violation]:
    """A multi-node job selects its GPU by the global rank instead of the local rank.

    On every node but the first, the global rank is higher than the index of the last GPU.
    """
    wrong = [action for action in setup.did("pick-device") if action.details["by"] == "global"]
    if wrong and holds(matches(setup.nodes, lambda count: count > 1)):
        yield Violation(
            "The GPU is selected by the global rank, but the job has "
            f"{known(setup.nodes)} nodes. On every node but the first, that fails with "
            '"invalid device ordinal".',
            'use the local rank: int(os.environ["LOCAL_RANK"]).',
            [
                *[(action.at, "the GPU is selected here") for action in wrong[:3]],
                *label(setup.nodes, "the number of nodes"),
            ],
        )


@rule("error", "torch")
def one_device_for_all_ranks(setup: Setup) -> Iterator[Violation]:
    """Every rank on a node uses the same GPU: either a hard-coded index or the default device."""
    # Relying on the default device is wrong only in plain torch, since the frameworks set it.
    keeps_default = setup.framework == "torch" and not setup.calls(*_CHANGES_CURRENT_DEVICE)
    picks = [a for a in setup.did("pick-device") if a.details["by"] != "default" or keeps_default]
    # A model on a fixed GPU stays there, whatever else the script selects.
    picks = [a for a in picks if a.name == "model" and not a.guards] or picks
    launcher = setup.launcher
    if not picks or launcher is None or launcher.tool in ("python", "other"):
        return
    if all(a.details["by"] in ("number", "default") and not a.guards for a in picks) and holds(
        matches(launcher.ranks_per_node, lambda count: count > 1),
        absent(setup.uses("CUDA_VISIBLE_DEVICES=")),
        not keeps_default or absent(setup.uses(*_CHANGES_CURRENT_DEVICE)),
    ):
        yield Violation(
            f"All {known(launcher.ranks_per_node)} ranks on a node use the same GPU. NCCL rejects "
            "that with a duplicate GPU error.",
            'use the local rank: int(os.environ["LOCAL_RANK"]).',
            [
                *[(action.at, "the GPU is selected here") for action in picks[:3]],
                *label(launcher.ranks_per_node, "the ranks per node"),
            ],
        )
