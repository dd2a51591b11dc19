"""Recognizes the commands that run the rest of their command line as another command."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

STARTS_RANKS = ("mpirun", "mpiexec", "horovodrun", "ray")
# These give their arguments to a shell on other hosts.
LOGS_IN = ("ssh", "pdsh", "ds_ssh")
# These may run the command on every node.
REMOTE = (*STARTS_RANKS, *LOGS_IN, "blaunch")
_DOCKERS = ("docker", "podman", "nvidia-docker")
# These do not pass on the calling shell's variables.
ISOLATED = (*LOGS_IN, *_DOCKERS)
HAS_OWN_FILES = (*ISOLATED, "singularity", "apptainer", "enroot", "shifter", "ch-run", "sarus")
_PLAIN = {
    *REMOTE,
    *HAS_OWN_FILES,
    *("srun", "salloc", "nohup", "time", "timeout", "exec", "env", "stdbuf", "unbuffer", "command"),
    *("numactl", "taskset", "nice", "ionice", "setsid", "sudo", "nsys", "ncu", "py-spy", "uvx"),
}
_RUN_SUBCOMMAND = {"uv", "poetry", "pixi", "pdm", "hatch", "pipenv", "conda", "mamba", "micromamba"}
# Flags whose value is a name, which may well be "deepspeed" or "python3.11".
_TAKES_A_NAME = {
    *("-n", "--name", "-p", "--prefix", "--partition", "-J", "--job-name", "-A", "--account"),
    *("--with", "--extra", "--group", "--python", "--from", "--package", "--environment"),
    *("--comment", "--container-name", "--container-image", "--prolog", "--task-prolog"),
}
_TASK_STARTER = re.compile(r"\w+\.pl")


def name_of(word: str) -> str:
    return word.rpartition(os.sep)[2]


def is_wrapper(name: str) -> bool:
    return name in _PLAIN or name in _RUN_SUBCOMMAND


def command_starts(words: Sequence[str]) -> Iterator[int]:
    """Yield the indices at which the command that does the work may start. "" is an unknown word.

    A wrapper's own flags differ too much to be parsed, so the caller looks for a name it knows.
    """
    yield 0
    first = name_of(words[0])
    runs = first in _RUN_SUBCOMMAND and "run" in words[1:6]
    # An unknown first word, such as $LAUNCHER, may be a wrapper too.
    if first in _PLAIN or runs or not first or _TASK_STARTER.fullmatch(first):
        is_container = False
        for index, word in enumerate(words):
            is_container |= name_of(word) in _DOCKERS
            is_image = is_container and re.fullmatch(r"[\w.-]+/deepspeed", word)
            is_value = index > 0 and words[index - 1] in _TAKES_A_NAME
            if word == "install" or (name_of(word) == "command" and "-v" in words):
                return
            if index and not (is_image or is_value or word.startswith("-") or "=" in word):
                yield index


def quoted_command(words: Sequence[str]) -> int | None:
    """Return the index of the shell code in `ssh host "cd work; run"`, if the command has any."""
    if name_of(words[0]) in LOGS_IN:
        for index, word in enumerate(words):
            if " " in word and words[index - 1] != "-o":
                return index
            if name_of(word) in ("bash", "sh") or word.endswith((".py", ".sh")):
                break
    return None


def variables_set(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield (index, "NAME=value") for each variable that the wrapper's words set."""
    for index, word in enumerate(words):
        flag, _, value = word.partition("=")
        previous = words[index - 1] if index else ""
        if flag in ("--export", "--env"):
            listed = re.split(r",(?=\w+=)", value)
        else:
            listed = re.split(r",(?=\w+=)", word) if previous == "--export" else [word]
        yield from ((index, each) for each in listed if re.match(r"[A-Za-z_]\w*=", each))
