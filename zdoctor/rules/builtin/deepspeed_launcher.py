"""The `deepspeed` command."""

import re
from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import first_set
from zdoctor.rules.base import Violation, absent, equals, known, label, matches, present, rule
from zdoctor.rules.builtin.launchers import launched_by

_WORTH_FORWARDING = re.compile(r"(HF|WANDB|TORCH|PYTORCH|TRANSFORMERS|GLOO)_\w+")


@rule("error", "launchers")
def visible_devices_overridden(setup: Setup) -> Iterator[Violation]:
    """With `--num_gpus`, `deepspeed` drops `CUDA_VISIBLE_DEVICES` and takes the first GPUs."""
    if launcher := launched_by(setup, "deepspeed"):
        visible, count = (
            launcher.environment.text("CUDA_VISIBLE_DEVICES"),
            first_set(launcher.options["num_gpus"], launcher.options["num_nodes"]),
        )
        is_other = matches(
            visible, lambda text: text.split(",") != [str(n) for n in range(text.count(",") + 1)]
        )
        if is_other is True and present(count) is True:
            yield Violation(
                f"CUDA_VISIBLE_DEVICES is {known(visible)}, but with this flag deepspeed ignores "
                "it, and runs on GPUs 0 and up.",
                f"drop the flag, or use --include localhost:{known(visible)}.",
                [*label(visible, "ignored"), *label(count, "the flag")],
            )


@rule("error", "launchers")
def include_with_count(setup: Setup) -> Iterator[Violation]:
    """`--include` or `--exclude` is given together with `--num_gpus` or `--num_nodes`."""
    if launcher := launched_by(setup, "deepspeed"):
        listed, count = (
            first_set(*map(launcher.options.__getitem__, names))
            for names in (("include", "exclude"), ("num_gpus", "num_nodes"))
        )
        if matches(listed) is True and matches(count, lambda given: str(given) != "-1") is True:
            yield Violation(
                "deepspeed is given both a list of GPUs and their number. It raises a ValueError.",
                "keep one.",
                [*label(listed, "the list"), *label(count, "the number")],
            )


@rule("warning", "launchers")
def hostfile_missing(setup: Setup) -> Iterator[Violation]:
    """The hostfile is not there, and `deepspeed` then runs on this node alone."""
    launcher = launched_by(setup, "deepspeed")
    if launcher and equals(launcher.hostfile_found, False) is True:
        yield Violation(
            f"{known(launcher.options['hostfile'])} was not found. If the job cannot find it "
            "either, deepspeed uses only this node's GPUs, or refuses --num_nodes.",
            "correct the path.",
            label(launcher.hostfile_found, "the hostfile"),
        )


@rule("warning", "launchers")
def variable_not_forwarded(setup: Setup) -> Iterator[Violation]:
    """`deepspeed` starts the other nodes by ssh, and passes on only a few kinds of variables."""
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
                f"{name} is exported here, but deepspeed does not pass it on to the ranks that it "
                "starts by ssh.",
                "put it in a .deepspeed_env file.",
                [
                    (
                        getattr(launcher.environment[name], "at", None) or launcher.at,
                        "exported here",
                    ),
                    *label(launcher.nodes, "the nodes"),
                ],
            )
