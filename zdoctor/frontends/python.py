"""Python scripts: runs each through the machine, with every framework's library listening."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from zdoctor.frontends.deepspeed.script import DeepSpeedLibrary
from zdoctor.frontends.lightning.cli import CliLibrary
from zdoctor.frontends.lightning.library import LightningLibrary
from zdoctor.frontends.program import Launch, Program
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Setup
from zdoctor.syntax.python.objects import Arguments, Class, Function, Scope
from zdoctor.syntax.tree import MORE, Entry, Opaque, Refused, Unparsable

_STARTS_TRAINING = ("Trainer", "CLI", "initialize")


class Reading(NamedTuple):
    setups: list[Setup]
    # The kind of every file that the setups rest on.
    sources: dict[str, str]
    # The script calls LightningCLI, and was given no config file for it.
    awaits_config: bool = False


def read_script(path: str, launch: Launch, workspace: Workspace) -> Reading:
    program, lightning, cli = _prepare(path, launch, workspace)
    with _bounded(path, workspace):
        module = program.machine.importer.load(path, "__main__")
        lightning.finish()
        if not program.setups:
            _call_entry_points(program, module)
            lightning.finish()
    return _reading(program, cli.awaits_config)


def read_cli_config(path: str, workspace: Workspace) -> Reading:
    """A LightningCLI config without its script."""
    program, _, cli = _prepare(path, Launch(), workspace)
    with _bounded(path, workspace):
        cli.run_config(path)
    return _reading(program, False)


def _prepare(
    path: str, launch: Launch, workspace: Workspace
) -> tuple[Program, LightningLibrary, CliLibrary]:
    program = Program(path, launch, workspace)
    lightning = LightningLibrary(program)
    cli = CliLibrary(program, lightning)
    program.machine.libraries += [lightning, cli, DeepSpeedLibrary(program)]
    return program, lightning, cli


@contextlib.contextmanager
def _bounded(path: str, workspace: Workspace) -> Iterator[None]:
    try:
        yield
    except Unparsable as error:
        workspace.unparsable(error, "python")
    except Refused as reason:
        workspace.unchecked[path] = str(reason)
    except RecursionError:
        workspace.unchecked[path] = "its code nests too deeply to follow"


def _call_entry_points(program: Program, module: Scope) -> None:
    """Hydra, click or another file may call a function, with arguments that we cannot know."""
    nodes = [entry.node for _, entry in module.entries()]
    nodes += [e.node for cls in nodes if isinstance(cls, Class) for _, e in cls.entries()]
    functions = [n for n in nodes if isinstance(n, Function) and n.closure is module]
    # `main` first, then upwards: each may call the others with arguments that we do know.
    functions.reverse()
    for function in sorted(functions, key=lambda each: each.name != "main"):
        wanted = function.name == "main" or _starts_training(function)
        if wanted and not function.called:
            unseen = Opaque(function.at, f"the arguments of {function.name}() at {function.at}")
            arguments = Arguments(function.at, more=unseen)
            arguments.keywords.slots[MORE] = Entry(function.at, unseen)
            program.machine.call(function, arguments)


def _starts_training(function: Function) -> bool:
    callees = (each.func for each in ast.walk(function.syntax) if isinstance(each, ast.Call))
    names = (getattr(callee, "attr", None) or getattr(callee, "id", "") for callee in callees)
    return any(name.endswith(_STARTS_TRAINING) for name in map(str, names))


def _reading(program: Program, awaits_config: bool) -> Reading:
    if not program.setups:
        return Reading([], {})
    importer = program.machine.importer
    for error in importer.unparsable:
        program.workspace.unparsable(error, "python")
    sources = dict.fromkeys(importer.modules, "python")
    sources.update((path, "other") for path in program.opened if not path.endswith(".json"))
    return Reading(program.setups, sources, awaits_config)
