"""Run a Python script in the abstract interpreter, and collect the setups that the stubs find."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.program import Program
from zdoctor.frontends.registry import JOB_CALLS
from zdoctor.frontends.stubs import PackageStubs
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.objects import Arguments, Class, Function, Instance, Scope
from zdoctor.model.setup import NamedLocation, Setup, UnknownKey
from zdoctor.model.syntax import callee_name
from zdoctor.parsers.tree import NotAnalyzed, Unparsable


class ScriptAnalysis(NamedTuple):
    """The result of interpreting one script or config."""

    setups: list[Setup]
    # The kind of every file that the setups depend on.
    sources: dict[str, str]
    # True if the script calls LightningCLI and was given no config file.
    awaits_config: bool = False


def read_script(path: str, context: LaunchContext, workspace: Workspace) -> ScriptAnalysis:
    """Return the setups of the script at `path`."""
    program = Program(path, context, workspace)
    analysis = interpret(program)
    # With no launch command, the distributed code may be behind a flag that defaults to off. In
    # that case, try again with such flags unknown.
    if not analysis.setups and program.argparse.took_defaults and _may_join_a_group(program):
        program = Program(path, context, workspace)
        program.argparse.switches_are_unknown = True
        return interpret(program)
    return analysis


def _may_join_a_group(program: Program) -> bool:
    text = "".join(program.workspace.files.lines(program.entry))
    return bool(re.search(r"init_process_group\(|deepspeed\.initialize\(|FSDP\(", text))


def interpret(program: Program) -> ScriptAnalysis:
    """Interpret the program's entry as `__main__`."""
    path, workspace, stubs = program.entry, program.workspace, PackageStubs(program)
    with _recording_failures(path, workspace):
        program.interpreter.context.runs_on_import = True
        module = program.interpreter.importer.load(path, "__main__")
        program.interpreter.context.runs_on_import = False
        stubs.finish()
        if not program.setups:
            _call_entry_points(program, module)
            stubs.finish()
    groups = [action.at for action in program.actions if action.kind == "init-group"]
    if groups and not program.setups:
        program.new_setup("torch", groups[0])
    _record_rejected_flags(program)
    cli = stubs.loaded.get("lightning-cli")
    return _analysis(program, cli is not None and cli.awaits_config)


def read_config(path: str, kind: str, workspace: Workspace) -> ScriptAnalysis:
    """Interpret a LightningCLI or Hydra config whose script is not available."""
    program = Program(path, LaunchContext(), workspace)
    stubs = PackageStubs(program)
    with _recording_failures(path, workspace):
        if kind == "hydra":
            from zdoctor.frontends.hydra.config_only import run_config

            run_config(path, program, stubs.load("hydra"))
            stubs.finish()
        else:
            stubs.load("lightning-cli").run_config(path)
    return _analysis(program, False)


def _record_rejected_flags(program: Program) -> None:
    """Record the command-line flags that the script's argument parser would reject."""
    launcher = program.start.launcher
    for setup in program.setups[:1]:
        for flag, parsed_at, valid, is_ignored in program.argparse.rejected_flags:
            if not (launcher and flag.name == launcher.added_flag and flag.at == launcher.at):
                key = UnknownKey(flag.name, flag.at, "", "The script", "refused", valid)
                setup.stray_keys.append(key._replace(fate="ignored") if is_ignored else key)
            elif not is_ignored:
                setup.stray_flags.append(NamedLocation(flag.name, flag.at, parsed_at))


@contextlib.contextmanager
def _recording_failures(path: str, workspace: Workspace) -> Iterator[None]:
    """Record a syntax error or an exceeded limit in the workspace, instead of raising it."""
    try:
        yield
    except Unparsable as error:
        workspace.unparsable(error, "python")
    except NotAnalyzed as reason:
        workspace.unchecked[path] = str(reason)
    except RecursionError:
        workspace.unchecked[path] = "its code nests too deeply to interpret"


def _call_entry_points(program: Program, module: Scope) -> None:
    """Call the module's uncalled functions that may start a job, with unknown arguments.

    Click, Fire or another file may call such a function in a way that the interpreter cannot see.
    """
    nodes = [entry.node for _, entry in module.entries()]
    called = program.interpreter.usage.interpreted
    for node in nodes:
        # Some decorators, such as `hydra.main`, supply the function's arguments themselves.
        wrapped = node.node("__wrapped__") if isinstance(node, Instance) else None
        if isinstance(wrapped, Function) and wrapped.closure is module and wrapped not in called:
            program.interpreter.call(node, Arguments(node.at))
    nodes += [e.node for cls in nodes if isinstance(cls, Class) for _, e in cls.entries()]
    functions = [node.wraps or node for node in nodes if isinstance(node, Function)]
    functions = [function for function in functions if function.closure is module]
    # Try `main` first and then go from the last function to the first, because a later function
    # may call the earlier ones with known arguments.
    functions.reverse()
    for function in sorted(functions, key=lambda each: each.name != "main"):
        wanted = function.name == "main" or _starts_training(function.syntax)
        if wanted and function not in called:
            needs = (
                f"the arguments of {function.name}() at {function.at}, "
                "since no call to it was found"
            )
            program.interpreter.call(function, Arguments.unseen(function.at, needs))


@lru_cache(maxsize=20_000)
def _starts_training(function: ast.AST) -> bool:
    calls = (each for each in ast.walk(function) if isinstance(each, ast.Call))
    return any(callee_name(call).endswith(JOB_CALLS) for call in calls)


def _analysis(program: Program, awaits_config: bool) -> ScriptAnalysis:
    if not program.setups:
        return ScriptAnalysis([], {})
    importer = program.interpreter.importer
    for error in importer.unparsable:
        program.workspace.unparsable(error, "python")
    sources = dict.fromkeys(importer.modules, "python")
    sources.update((path, "other") for path in program.opened if not path.endswith(".json"))
    return ScriptAnalysis(program.setups, sources, awaits_config)
