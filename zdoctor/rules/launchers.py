"""The command that starts the job: torchrun, deepspeed, accelerate launch or plain Python."""

import re
from collections.abc import Iterator

from zdoctor.model.launch import FROM_BATCH_SHELL, OWN_HOST, PER_NODE, Launcher
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, first_set, or_default
from zdoctor.rules.base import Fault, absent, equals, holds, known, present, rule, spot, test

_OWN_FLAGS = {
    "torchrun": ("nproc_per_node", "nnodes"),
    "deepspeed": ("num_gpus", "include", "hostfile"),
    "accelerate": ("config_file", "num_processes", "multi_gpu"),
}
_READ_BY_RANKS = re.compile(r"CUDA_VISIBLE_DEVICES|PL_DEEPSPEED_CONFIG_PATH|NCCL_\w+")
_WORTH_FORWARDING = re.compile(r"(HF|WANDB|TORCH|PYTORCH|TRANSFORMERS|GLOO)_\w+")


def _launcher(setup: Setup, *tools: str) -> Launcher | None:
    launcher = setup.launcher
    is_command = launcher is not None and not isinstance(launcher.script, Absent)
    return launcher if launcher and is_command and (not tools or launcher.tool in tools) else None


def _spans_nodes(launcher: Launcher) -> bool:
    return (
        launcher.needs_agents
        and launcher.is_certain
        and holds(test(launcher.nodes, lambda count: count > 1))
    )


def _under_srun(launcher: Launcher) -> bool:
    return launcher.allocation is not None and launcher.allocation.srun_at is not None


@rule("error", "launchers")
def command_cut_short(setup: Setup) -> Iterator[Fault]:
    """A line of the launch command lacks its backslash, so the flags after it are lost.

    A blank after the backslash, or a comment between the lines, does the same.
    """
    if setup.launcher and (at := setup.launcher.cut_off_at):
        yield Fault(
            "The launch command ends before this line, so the job runs without what follows. The shell complains only when the job is over.",
            "end the line before with a backslash, with no blank or comment after it.",
            [
                (at, "not part of the command"),
                (at._replace(line=max(at.line - 1, 1), column=1), "the command ends here"),
            ],
        )


@rule("error", "launchers")
def launcher_flag_after_script(setup: Setup) -> Iterator[Fault]:
    """A flag of the launcher's comes after the script's name, and so goes to the script."""
    if launcher := _launcher(setup, *_OWN_FLAGS):
        for name in _OWN_FLAGS[launcher.tool]:
            flag = launcher.script_flags[name]
            is_scripts = setup.framework is not None and setup.mentions(name.replace("_", "[-_]"))
            if (
                isinstance(flag, Known)
                and not is_scripts
                and not getattr(launcher.options[name], "at", None)
            ):
                yield Fault(
                    f"--{name} comes after the script, so {launcher.tool} never sees it, and starts the job with its default.",
                    "move it before the script's name.",
                    spot(flag, "goes to the script"),
                    "error" if setup.framework or launcher.tool == "torchrun" else "warning",
                )


@rule("error", "launchers")
def launcher_given_python(setup: Setup) -> Iterator[Fault]:
    """The launcher is given `python` as its script."""
    launcher = _launcher(setup, *_OWN_FLAGS)
    if launcher and test(launcher.script, re.compile(r"python[\d.]*").fullmatch) is True:
        yield Fault(
            f"{launcher.tool} runs Python itself, and here looks for a script named python. Every rank fails at once.",
            "remove the word python.",
            spot(launcher.script, "the script"),
        )


@rule("error", "launchers")
def local_rank_not_accepted(setup: Setup) -> Iterator[Fault]:
    """The launcher adds a flag for the local rank, and the script's parser does not have it.

    `deepspeed` adds `--local_rank`; `torch.distributed.launch` adds `--local-rank`, with a hyphen.
    """
    for flag in setup.stray_flags:
        instead = (
            "pass --no_local_rank to deepspeed" if flag.name == "--local_rank" else "use torchrun"
        )
        yield Fault(
            f"The launcher adds {flag.name} to the script's arguments, and its parser refuses that. Every rank exits at once.",
            f'add_argument("{flag.name}", type=int), or {instead}.',
            [(flag.at, "the launcher"), (flag.also_at, "the parser")],
        )


@rule("error", "launchers")
def launcher_missing(setup: Setup) -> Iterator[Fault]:
    """A script that joins a process group is started by plain `python`, which gives it no rank."""
    launcher = _launcher(setup, "python")
    if (
        launcher is None
        or setup.framework != "torch"
        or setup.mentions(
            r"""environ\[["'](RANK|WORLD_SIZE)["']\] *=[^=]|environ\.(update|setdefault)"""
        )
    ):
        return
    for action in setup.did("init-group"):
        if (
            action.details["needs_launcher"]
            and not action.guards
            and holds(absent(launcher.environment["RANK"]))
        ):
            yield Fault(
                "init_process_group reads RANK and WORLD_SIZE from a launcher, and there is none. It raises a ValueError.",
                "start the script with torchrun.",
                [(launcher.at, "the command"), (action.at, "the call")],
            )


@rule("error", "launchers")
def nodes_cannot_meet(setup: Setup) -> Iterator[Fault]:
    """The nodes have no common address: it is missing, a loopback one, or each node's own.

    `--standalone` does the same. It is a warning where this may be the first node's own command.
    """
    launcher = _launcher(setup)
    if launcher is None or not _spans_nodes(launcher):
        return
    alone, address = launcher.options["standalone"], launcher.address
    if (
        equals(launcher.options.text("rdzv_backend"), "c10d") is True
        and launcher.tool == "torchrun"
        and absent(launcher.options["rdzv_endpoint"]) is True
    ):
        address = Absent()
    is_local = test(
        address,
        lambda host: host in ("localhost", "0.0.0.0", OWN_HOST, "") or host.startswith("127."),
    )
    is_first = not _under_srun(launcher) and equals(launcher.node_rank, "0") is True
    if present(alone) is True or (not is_first and holds(is_local or absent(address))):
        why = (
            "--standalone keeps each node to itself"
            if present(alone) is True
            else "each node looks for the others at its own address"
        )
        yield Fault(
            f"The job has {known(launcher.nodes)} nodes, but {why}. They wait for each other until the rendezvous times out.",
            "give all nodes the first node's name, in "
            + ("--rdzv_endpoint." if launcher.tool == "torchrun" else "--main_process_ip."),
            [
                *spot(alone, "standalone"),
                *spot(address, "the address"),
                *spot(
                    launcher.options["master_addr"],
                    "unused with c10d" if isinstance(address, Absent) else "the address",
                ),
                *spot(launcher.nodes, "the nodes"),
                (launcher.at, "the command"),
            ],
            "error" if _under_srun(launcher) or present(alone) is True else "warning",
        )


@rule("error", "launchers")
def same_rank_on_every_node(setup: Setup) -> Iterator[Fault]:
    """Under the static rendezvous, every node is started with the same node rank.

    `$SLURM_NODEID` does that when the batch script expands it, before srun starts the tasks.
    """
    launcher = _launcher(setup)
    if launcher is None or not (_under_srun(launcher) and _spans_nodes(launcher)):
        return
    rank, backend = launcher.node_rank, or_default(launcher.options.text("rdzv_backend"), "static")
    if holds(
        equals(backend, "static"),
        absent(launcher.options["standalone"]),
        absent(rank) or test(rank, PER_NODE.__ne__),
    ):
        is_early = equals(rank, FROM_BATCH_SHELL) is True
        yield Fault(
            (
                "The node's number is expanded once, by the batch script on the first node, so"
                if is_early
                else "srun runs this same command everywhere, so"
            )
            + " every node takes the same rank. The job never forms, and hangs.",
            "let each task expand it, as in srun bash -c '... $SLURM_NODEID ...', or use --rdzv_backend c10d.",
            [
                *spot(rank, "the node rank"),
                (launcher.at, "the command"),
                *spot(launcher.nodes, "the nodes"),
            ],
        )


@rule("error", "launchers")
def port_differs_by_node(setup: Setup) -> Iterator[Fault]:
    """The port is drawn at random in a command that srun runs on each node."""
    if (launcher := _launcher(setup)) and launcher.random_port_at and _spans_nodes(launcher):
        yield Fault(
            "Each node draws its own port, and looks for the others there. They never meet, and the job hangs.",
            "draw the port once in the batch script and export it, or derive it from SLURM_JOB_ID.",
            [(launcher.random_port_at, "drawn here"), (launcher.at, "the command")],
        )


@rule("error", "launchers")
def more_ranks_than_gpus(setup: Setup) -> Iterator[Fault]:
    """A node starts more ranks than it has GPUs, by `CUDA_VISIBLE_DEVICES` or its allocation."""
    launcher = _launcher(setup)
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
    has_own_list = test(launcher.options["gpu_ids"], lambda listed: listed != "all") is True
    if (
        isinstance(ranks, Known)
        and isinstance(gpus, Known)
        and ranks.value > gpus.value
        and not has_own_list
    ):
        yield Fault(
            f"Each node starts {ranks.value} ranks and has {gpus.value} GPU{'s' * (gpus.value > 1)}. The ranks without one fail with an invalid device ordinal.",
            "make the two numbers equal.",
            [*spot(ranks, "the ranks"), *spot(gpus, "the GPUs")],
            "error" if launcher.is_certain else "warning",
        )


@rule("warning", "launchers")
def gpus_left_idle(setup: Setup) -> Iterator[Fault]:
    """The job is given more GPUs than it starts ranks, by its `#SBATCH` lines or by `--gpus`."""
    launcher = _launcher(setup, *_OWN_FLAGS)
    if (
        launcher is None
        or not launcher.is_certain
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
        yield Fault(
            f"The job has {total.value} GPUs, and the launcher starts {ranks} rank{'s' * (ranks > 1)} for it. The other GPUs sit idle or train a copy of their own, and the batch is smaller than planned.",
            f"start {total.value} ranks"
            + (
                "; num_processes is the total of all machines."
                if launcher.tool == "accelerate"
                else ": the ranks of a node times the nodes, both of which the launcher must be told."
            ),
            [
                *spot(launcher.ranks_per_node, "the ranks"),
                *spot(launcher.nodes, "the nodes"),
                (launcher.at, "the command"),
                *spot(total, "the GPUs"),
            ],
        )


@rule("error", "launchers")
def launcher_disagrees_with_devices(setup: Setup) -> Iterator[Fault]:
    """Under torchrun, Lightning's `devices` x `num_nodes` must be the number of ranks."""
    launcher, nodes = (
        _launcher(setup, "torchrun"),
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
        if asked != started and test(setup.is_distributed) is True:
            yield Fault(
                f"torchrun starts {started} ranks, and Lightning is set up for {setup.devices.value} devices x {known(nodes)} nodes. It raises a ValueError.",
                f"set devices to {known(launcher.ranks_per_node)} and num_nodes to {known(launcher.nodes)}.",
                [
                    *spot(setup.devices, "the devices"),
                    *spot(nodes, "Lightning's nodes"),
                    *spot(launcher.ranks_per_node, "the ranks"),
                    *spot(launcher.nodes, "the nodes"),
                ],
            )


@rule("error", "launchers")
def stale_local_rank(setup: Setup) -> Iterator[Fault]:
    """With `LOCAL_RANK` exported, Lightning takes its ranks to be started already, and starts none."""
    launcher = _launcher(setup, "python")
    if (
        launcher
        and not launcher.allocation
        and test(setup.devices, lambda count: count > 1) is True
    ):
        if (
            present(variable := launcher.environment["LOCAL_RANK"]) is True
            and absent(launcher.environment["WORLD_SIZE"]) is True
        ):
            yield Fault(
                "LOCAL_RANK is exported, so Lightning starts no other rank. The one process waits for them until it times out.",
                "unset LOCAL_RANK.",
                [*spot(variable, "exported here"), *spot(setup.devices, "the devices")],
            )


@rule("warning", "launchers")
def variable_not_exported(setup: Setup) -> Iterator[Fault]:
    """A variable for the job is set on a line of its own, without `export`."""
    for name in launcher.unexported if (launcher := _launcher(setup)) else ():
        assert launcher is not None
        if _READ_BY_RANKS.fullmatch(name) and present(value := launcher.unexported[name]) is True:
            yield Fault(
                f"{name} is set but not exported. Unless the calling shell exports it, the job never sees it.",
                f"write export {name}=....",
                spot(value, "set here")[:1],
            )


@rule("error", "launchers")
def visible_devices_overridden(setup: Setup) -> Iterator[Fault]:
    """With `--num_gpus`, the `deepspeed` launcher drops `CUDA_VISIBLE_DEVICES` and takes the first GPUs."""
    if launcher := _launcher(setup, "deepspeed"):
        visible, count = (
            launcher.environment.text("CUDA_VISIBLE_DEVICES"),
            first_set(launcher.options["num_gpus"], launcher.options["num_nodes"]),
        )
        is_other = test(
            visible, lambda text: text.split(",") != [str(n) for n in range(text.count(",") + 1)]
        )
        if is_other is True and present(count) is True:
            yield Fault(
                f"CUDA_VISIBLE_DEVICES is {known(visible)}, but with this flag deepspeed ignores it, and runs on GPUs 0 and up.",
                f"drop the flag, or use --include localhost:{known(visible)}.",
                [*spot(visible, "ignored"), *spot(count, "the flag")],
            )


@rule("error", "launchers")
def include_with_count(setup: Setup) -> Iterator[Fault]:
    """`--include` or `--exclude` is given together with `--num_gpus` or `--num_nodes`."""
    if launcher := _launcher(setup, "deepspeed"):
        listed, count = (
            first_set(*map(launcher.options.__getitem__, names))
            for names in (("include", "exclude"), ("num_gpus", "num_nodes"))
        )
        if test(listed) is True and test(count, lambda given: str(given) != "-1") is True:
            yield Fault(
                "deepspeed is given both a list of GPUs and their number. It raises a ValueError.",
                "keep one.",
                [*spot(listed, "the list"), *spot(count, "the number")],
            )


@rule("warning", "launchers")
def hostfile_missing(setup: Setup) -> Iterator[Fault]:
    """The hostfile is not there, and `deepspeed` then runs on this node alone."""
    launcher = _launcher(setup, "deepspeed")
    if launcher and equals(launcher.hostfile_found, False) is True:
        yield Fault(
            f"{known(launcher.options['hostfile'])} was not found. If the job cannot find it either, deepspeed uses only this node's GPUs, or refuses --num_nodes.",
            "correct the path.",
            spot(launcher.hostfile_found, "the hostfile"),
        )


@rule("warning", "launchers")
def variable_not_forwarded(setup: Setup) -> Iterator[Fault]:
    """`deepspeed` starts the other nodes by ssh, and passes on only a few kinds of variables."""
    launcher = _launcher(setup, "deepspeed")
    if (
        launcher
        and not launcher.forwards_variables
        and absent(launcher.options["no_ssh"]) is True
        and absent(launcher.options["launcher"]) is True
        and test(launcher.nodes, lambda count: count > 1) is True
    ):
        for name in filter(_WORTH_FORWARDING.fullmatch, launcher.environment):
            yield Fault(
                f"{name} is exported here, but deepspeed does not pass it on to the ranks that it starts by ssh.",
                "put it in a .deepspeed_env file.",
                [
                    (
                        getattr(launcher.environment[name], "at", None) or launcher.at,
                        "exported here",
                    ),
                    *spot(launcher.nodes, "the nodes"),
                ],
            )
