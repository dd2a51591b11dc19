"""Recognize the launcher or the Python program that a command's words name."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from zdoctor.frontends.launchers.options import names_a_script
from zdoctor.interpreter.shell import wrappers
from zdoctor.interpreter.shell.commands import Command
from zdoctor.model.launch import Tool
from zdoctor.parsers.tree import Node, text_of

PYTHON = re.compile(r"python[\d.]*")
_TOOLS: dict[str, Tool] = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "deepspeed": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
}
# Commands of other packages that start their own ranks, and train as a recipe says.
RECIPE_RUNNERS = ("llamafactory-cli", "lmf", "axolotl", "trl")
# Launchers whose own flags are not read, with the subcommand that each needs.
_OTHER_LAUNCHERS = {"colossalai": "run", "composer": "", "torchpack": "dist-run"}
# Modules that run the rest of the command line as Python would.
_DEBUGGERS = ("debugpy", "pdb", "ipdb", "cProfile")


class Start(NamedTuple):
    """The words from `first` to `end` name the tool. Its flags or its script follow."""

    first: int
    end: int
    tool: Tool
    is_module: bool = False
    is_fabric: bool = False


def name_of(word: Node) -> str:
    """Return a word's base name, or "" if that is not known."""
    text = text_of(word)
    if text is None:
        tail = getattr(word, "parts", [""])[-1]
        text = tail if "/" in tail else ""
    return text if text.startswith("-") or "=" in text else wrappers.name_of(text)


def find_start(command: Command, commands: Container[str]) -> Start | None:
    """Return where the command starts Python. `commands` are the project's console scripts."""
    first, words = command.first, command.words[command.first :]
    start = next(_starts(words, [*map(name_of, words)], commands), None)
    return start and start._replace(first=first + start.first, end=first + start.end)


def _starts(words: list[Node], names: list[str], commands: Container[str]) -> Iterator[Start]:
    texts = [name and (text_of(word) or name) for word, name in zip(words, names, strict=True)]
    for index in wrappers.command_starts(texts):
        name, after = names[index], names[index + 1 : index + 3]
        if PYTHON.fullmatch(name):
            yield from _python(words, names, index)
            return
        if start := _launcher(words, names, index):
            yield start
        elif name in RECIPE_RUNNERS or name in commands:
            is_plain = name not in RECIPE_RUNNERS and all(names[:index])
            yield Start(index, index, "python" if is_plain else "other")
        elif name in _OTHER_LAUNCHERS and _OTHER_LAUNCHERS[name] in ("", *after[:1]):
            yield Start(index, _script_index(words, index), "other")
        elif index and names[index - 1] == "-m" and not names[0]:
            yield Start(index, index, "other", is_module=True)
        elif names_a_script(words[index]) and (index or "/" in texts[0]):
            is_plain = all(names[:index]) and not {*names[:index]} & {*wrappers.REMOTE}
            yield Start(index, index, "python" if is_plain else "other")


def _launcher(words: list[Node], names: list[str], index: int) -> Start | None:
    name, after = names[index], names[index + 1 : index + 3]
    if name in ("accelerate", "accelerate.commands.accelerate_cli") and after[:1] == ["launch"]:
        return Start(index, index + 2, "accelerate")
    if name in ("fabric", "lightning", "lightning.fabric.cli") and after[:1] == ["run"]:
        return Start(index, _script_index(words, index), "other", is_fabric=True)
    return Start(index, index + 1, _TOOLS[name]) if name in _TOOLS else None


def _python(words: list[Node], names: list[str], index: int) -> Iterator[Start]:
    end = index + 1
    while end < len(names) and names[end].startswith("-") and names[end] != "-":
        flag, end = names[end], end + 1 + (names[end] in ("-W", "-X"))
        if re.fullmatch(r"-[a-zA-Z]*c|--version|-V", flag):
            return
        if re.fullmatch(r"-[a-zA-Z]*m", flag) and end < len(names):
            if start := _launcher(words, names, end):
                yield start._replace(first=index)
            elif names[end] in _DEBUGGERS:
                yield Start(index, _script_index(words, end), "python")
            elif names[end].endswith("bin.launch"):
                # ESPnet's own launcher, which is followed by the command that it runs.
                for inner in _starts(words[end:], ["", *names[end + 1 :]], ()):
                    yield inner._replace(first=end + inner.first, end=end + inner.end, tool="other")
            else:
                yield Start(index, end, "python", is_module=True)
            return
    if end < len(names) and names[end] != "-":
        yield Start(index, end, "python")


def _script_index(words: list[Node], index: int) -> int:
    return next((n for n in range(index, len(words)) if names_a_script(words[n])), len(words))


def hidden_launcher(words: list[Node]) -> str | None:
    """Return the launcher that a command which is not understood has among its arguments."""
    names = [*map(name_of, words)]
    for index, name in enumerate(names):
        is_launcher = name == "torchrun" or names[index : index + 2] == ["accelerate", "launch"]
        follows_options = names[index - 1] == "--" and (name in _TOOLS or PYTHON.fullmatch(name))
        if index and (is_launcher or follows_options) and names[index + 1 :]:
            return name
    return None
