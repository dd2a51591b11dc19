"""Find the commands of a shell script that start Python, and determine how each one does."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from zdoctor.frontends import read
from zdoctor.frontends.flags import read_flags
from zdoctor.frontends.launchers import options, topology
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.launchers.slurm import Directives
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.command_line import CommandLine
from zdoctor.interpreter.python.taint import rank
from zdoctor.interpreter.shell.commands import Command, Script
from zdoctor.interpreter.shell.reader import interpret
from zdoctor.model.launch import Launcher, Tool
from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Known, Location, Unknown
from zdoctor.parsers.files import find
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Slots, UnknownNode, text_of

_PYTHON = re.compile(r"python[\d.]*")
_TOOLS: dict[str, Tool] = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "deepspeed": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
}
# Commands that are Python programs of other packages, and start their own ranks.
_PROGRAMS = ("llamafactory-cli", "lmf", "axolotl", "trl")
# Commands that run the rest of their command line as another command.
_WRAPPER_COMMANDS = re.compile(
    r"srun|mpirun|mpiexec|nohup|time|timeout|exec|env|stdbuf|numactl|taskset|nsys|uv|poetry|pixi|"
    r"conda|singularity|apptainer|\w+\.pl"
)


class Launch(NamedTuple):
    """One shell command that starts a Python program."""

    # The script, module or command as it is written, and its file if that was found.
    program: str
    path: str | None
    context: LaunchContext


def find_launches(path: str, workspace: Workspace) -> tuple[list[Launch], list[str]]:
    """Return the script's launches, and the paths of the other shell scripts that it runs."""
    text = workspace.files.display_text(path)
    directives = Directives(text, path, workspace.nodes)
    script = interpret(path, workspace.files, directives.presets())
    for command in (each for each in script.commands if text_of(each.words[0]) == "sed"):
        name = text_of(command.words[-1]) or ""
        if name.endswith(".json") and (template := find(name, path, command.working_dir)):
            workspace.unchecked[template] = f"it is a template, which {path} fills in"
    pairs = zip(script.commands, [*script.commands[1:], None], strict=False)
    found = (_LaunchReader(one, script, directives, workspace).read(after) for one, after in pairs)
    launches = list(filter(None, found))
    is_alone = len(launches) == 1 and not re.search(r"(?m)(?<![&>])&\s*$", text)
    for index, (program, file, context) in enumerate(launches):
        assert context.launcher is not None
        # A script that restarts itself through srun runs on every node.
        is_wrapped = context.launcher.is_wrapped or path in script.others
        launcher = context.launcher._replace(is_alone=is_alone, is_wrapped=is_wrapped)
        launches[index] = Launch(program, file, context._replace(launcher=launcher))
    return launches, script.others


class _LaunchReader:
    """Reads one shell command as a launch."""

    def __init__(
        self, command: Command, script: Script, directives: Directives, workspace: Workspace
    ) -> None:
        self._command, self._directives, self._workspace = command, directives, workspace
        self._context = LaunchContext(
            None, [], command.environment, working_dir=command.working_dir, writes=script.writes
        )

    def read(self, following: Command | None) -> Launch | None:
        """Return the launch, or None if the command starts no Python program.

        `following` is the next command, which may be this one's tail after a missing backslash.
        """
        words = self._command.words
        names = [os.path.basename(text_of(word) or "") for word in words]
        if (found := next(_programs(words, names), None)) is None:
            return None
        index, tool, skipped = found
        srun = names.index("srun") if "srun" in names[:index] else None
        allocation = self._directives.allocation(
            None if srun is None else words[srun], [] if srun is None else words[srun + 1 : index]
        )
        if tool == "python" and {"mpirun", "mpiexec"} & set(names[:index]):
            tool = "other"
        launcher = Launcher(
            tool,
            words[index].at,
            Settings(),
            ABSENT,
            Settings(),
            self._environment(self._command.environment),
            self._environment(self._unexported()),
            self._command.is_certain,
            is_wrapped=any(name in ("", "mpirun", "mpiexec") for name in names[:index]),
            allocation=allocation,
            cut_off_at=_cut_off(words, following),
        )
        rest = words[index + skipped :]
        is_module = names[index + skipped - 1] == "-m" and skipped > 0
        if names[index] == "fabric":
            self._context = self._context._replace(
                fabric=read_flags(words[index + 2 : index + skipped])
            )
        if tool in ("python", "other"):
            launcher = topology.plain(launcher)
        else:
            launcher, rest = self._read_options(launcher, rest, names[index + skipped - 1])
            is_module = isinstance(launcher.options["module"], Known)
            if isinstance(launcher.options["no_python"], Known):
                rest = rest[1:] if _PYTHON.fullmatch(text_of(next(iter(rest), None)) or "") else []
        return self._launch(launcher, rest, is_module)

    def _read_options(
        self, launcher: Launcher, words: list[Node], command_name: str
    ) -> tuple[Launcher, list[Node]]:
        """Apply the launcher's own flags, and return the launcher and the remaining words."""
        given, rest, unknown_flags = options.split(launcher.tool, words)
        self._workspace.faults.stray_keys += unknown_flags
        if launcher.tool == "torchrun":
            variables = self._command.environment.items()
            defaults = ((name[4:].lower(), e) for name, e in variables if name.startswith("PET_"))
            given = read.overlay(Map(None, Slots(defaults)), given)
        references = self._context.references(self._workspace)
        if launcher.tool == "accelerate":
            from zdoctor.frontends.accelerate.config import read_launch

            given, file = read_launch(given, references, launcher.at or Location(""))
            self._context = self._context._replace(accelerate=given, accelerate_file=file)
        launcher = launcher._replace(options=read.settings(given))
        if launcher.tool == "accelerate":
            return topology.accelerate(launcher, given), rest
        if launcher.tool == "deepspeed":
            return topology.deepspeed(launcher, given, references), rest
        if command_name.endswith(".launch") and not given.get("use_env"):
            launcher = launcher._replace(added_flag="--local-rank")
        return topology.torchrun(launcher, given), rest

    def _launch(self, launcher: Launcher, rest: list[Node], is_module: bool) -> Launch:
        first, *words = rest or [UnknownNode(launcher.at)]
        program = text_of(first) or getattr(first, "parts", [""])[-1].lstrip("/")
        file = program.replace(".", os.sep) + ".py" if is_module else program
        path = None
        if file.endswith(".py") and launcher.at:
            path = find(file, launcher.at.path, self._command.working_dir)
        line, flags = CommandLine.split(words), Map(first.at)
        for flag in line.flags:
            name = flag.name.lstrip("-").replace("-", "_")
            flags.slots[name] = Entry(flag.at, flag.value or Scalar(True, flag.at))
        unnamed = Unknown("the name of the launched script, which is known only at run time")
        launcher = launcher._replace(
            script=Known(program, first.at) if text_of(first) else unnamed,
            script_flags=read.settings(flags),
        )
        if launcher.added_flag:
            words = [
                Scalar(launcher.added_flag, launcher.at),
                rank(launcher.at, as_text=True),
                *words,
            ]
        size = topology.world_size(launcher)
        return Launch(
            program, path, self._context._replace(launcher=launcher, words=words, world_size=size)
        )

    def _unexported(self) -> dict[str, Entry]:
        """Return the upper-case variables that the script sets but does not export.

        Variables that the script reads itself are left out, since they may be meant only for it.
        """
        mentions = self._workspace.files.mentions
        named = self._command.unexported.items()
        return {
            n: e
            for n, e in named
            if n.isupper() and e.at and not mentions(e.at.path, rf"\$\{{?{re.escape(n)}\b")
        }

    def _environment(self, variables: dict[str, Entry]) -> Settings:
        settings = read.settings(Map(None, Slots(variables.items())))
        if self._command.after_unread_source:
            settings.unseen[""] = Unknown(
                "the variables exported by a file that the shell script sources, which zdoctor "
                "could not read"
            )
        return settings


def _programs(words: list[Node], names: list[str]) -> Iterator[tuple[int, Tool, int]]:
    """Yield (index, tool, number of words) for each launcher or Python that the command names."""
    # An unknown first word, such as $PYTHON, may be a launcher.
    is_wrapped = not names[0] or _WRAPPER_COMMANDS.fullmatch(names[0])
    for index, name in enumerate(names if is_wrapped else names[:1]):
        after = names[index + 1 : index + 7]
        if _PYTHON.fullmatch(name):
            flags = next((n for n, text in enumerate(after) if not text.startswith("-")), 0)
            module = after[flags] if flags and after[flags - 1] == "-m" else ""
            if "-c" not in after[:flags] and not module.endswith("bin.launch"):
                yield index, _TOOLS.get(module, "python"), 1 + flags + (module in _TOOLS)
            elif "-c" not in after[:flags]:
                # ESPnet's own launcher, which is followed by the command that it runs.
                yield from (
                    (index + 2 + i, "other", n)
                    for i, _, n in _programs(words[index + 2 :], ["", *names[index + 3 :]])
                )
        elif name == "accelerate" and after[:1] == ["launch"]:
            yield index, "accelerate", 2
        elif name == "fabric" and after[:1] == ["run"]:
            scripts = (n for n, word in enumerate(words[index:]) if options.names_a_script(word))
            yield index, "other", next(scripts, 0)
        elif name in _TOOLS:
            yield index, _TOOLS[name], 1
        elif name in _PROGRAMS:
            yield index, "other", 0
        elif index and options.names_a_script(words[index]):
            yield index, "python" if names[0] == "srun" and all(names[:index]) else "other", 0


def _cut_off(words: list[Node], following: Command | None) -> Location | None:
    """Return the next command's location if it looks like the cut-off rest of this command."""
    if following is None:
        return None
    first = following.words[0]
    is_flag = re.match(r"--?[A-Za-z]", text_of(first) or "")
    has_no_script = not any(options.names_a_script(w) or text_of(w) == "-m" for w in words)
    is_script = options.names_a_script(first) and "/" not in (text_of(first) or "/")
    return first.at if is_flag or (is_script and has_no_script) else None
