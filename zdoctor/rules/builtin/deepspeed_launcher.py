"""Rules for the `deepspeed` launch command."""

import re
from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import first_set, known_or
from zdoctor.rules.base import Violation, absent, equals, known, label, matches, present, rule
from zdoctor.rules.builtin.launchers import launched_by

# Variables that the ranks are likely to read, and that deepspeed does not forward by default.
_WORTH_FORWARDING = re.compile(r"(HF|WANDB|TORCH|PYTORCH|TRANSFORMERS|GLOO)_\w+")


@rule("error", "launchers")
def visible_devices_overridden(setup: Setup) -> Iterator[Violation]:
    """`deepspeed` ignores `CUDA_VISIBLE_DEVICES` when it is given `--num_gpus` or `--num_nodes`.

    The job then runs on GPUs 0 and up instead of the listed ones.
    """
    if launcher := launched_by(setup, "deepspeed"):
        visible, count = (
            launcher.environment.text("CUDA_VISIBLE_DEVICES"),
            first_set(launcher.options["num_gpus"], launcher.options["num_nodes"]),
        )
        differs_from_default = matches(
            visible, lambda text: text.split(",") != [str(n) for n in range(text.count(",") + 1)]
        )
        if differs_from_default is True and present(count) is True:
            yield Violation(
                f"CUDA_VISIBLE_DEVICES is {known(visible)}, but deepspeed ignores it when "
                "--num_gpus or --num_nodes is given. The job runs on GPUs 0 and up.",
                f"remove the flag, or replace it with --include localhost:{known(visible)}.",
                [*label(visible, "the ignored value"), *label(count, "the flag")],
            )


@rule("error", "launchers")
def include_with_count(setup: Setup) -> Iterator[Violation]:
    """`deepspeed` rejects `--include` or `--exclude` with `--num_gpus` or `--num_nodes`."""
    if launcher := launched_by(setup, "deepspeed"):
        listed, count = (
            first_set(*map(launcher.options.__getitem__, names))
            for names in (("include", "exclude"), ("num_gpus", "num_nodes"))
        )
        if matches(listed) is True and matches(count, lambda given: str(given) != "-1") is True:
            yield Violation(
                "deepspeed is given both a list (--include or --exclude) and a count (--num_gpus "
                "or --num_nodes). It raises a ValueError.",
                "remove either the list or the count.",
                [*label(listed, "the list"), *label(count, "the count")],
            )


@rule("warning", "launchers")
def hostfile_missing(setup: Setup) -> Iterator[Violation]:
    """The hostfile does not exist, so `deepspeed` runs on the local node only."""
    launcher = launched_by(setup, "deepspeed")
    if launcher and equals(launcher.hostfile_found, False) is True:
        name = known_or(launcher.options["hostfile"], "auto")
        yield Violation(
            f"The hostfile {name!r} was not found. If the job "
            "cannot find it either, deepspeed uses only the local node's GPUs, or rejects "
            "--num_nodes.",
            "correct the path.",
            label(launcher.hostfile_found, "the hostfile"),
        )


@rule("warning", "launchers")
def variable_not_forwarded(setup: Setup) -> Iterator[Violation]:
    """An exported environment variable does not reach the ranks that `deepspeed` starts over ssh.

    In a multi-node job, `deepspeed` forwards only variables with a few known prefixes, and those
    listed in a `.deepspeed_env` file or in the file that `DS_ENV_FILE` names. Variables such as
    `HF_HOME` or `WANDB_PROJECT` are lost.
    """
    launcher = launched_by(setup, "deepspeed")
    if (
        launcher
        and not launcher.forwards_variables
        and absent(launcher.options["no_ssh"]) is True
        and absent(launcher.options["launcher"]) is True
        and matches(launcher.nodes, lambda count: count > 1) is True
    ):
        for name in filter(_WORTH_FORWARDING.fullmatch, launcher.environment):
            yield Violation(
                f"{name} is exported here, but deepspeed does not forward it to the ranks that it "
                "starts over ssh.",
                f"add {name} to a .deepspeed_env file.",
                [
                    (
                        getattr(launcher.environment[name], "at", None) or launcher.at,
                        "exported here",
                    ),
                    *label(launcher.nodes, "the number of nodes"),
                ],
            )
