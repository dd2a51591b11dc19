"""Read one shell command that starts Python: its launcher, script, arguments and environment."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from zdoctor.frontends import read
from zdoctor.frontends.flags import read_flags
from zdoctor.frontends.launchers import options, topology
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.launchers.lookup import Lookup
from zdoctor.frontends.launchers.programs import PYTHON, RECIPE_RUNNERS, Start, name_of
from zdoctor.frontends.launchers.slurm import Directives
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.command_line import CommandLine
from zdoctor.interpreter.python.taint import rank
from zdoctor.interpreter.shell import pasted, wrappers
from zdoctor.interpreter.shell.commands import Command, Script
from zdoctor.interpreter.shell.text import Word
from zdoctor.model.launch import Allocation, Launcher, StrayCharacter
from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Known, Location, Unknown
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, Slots, UnknownNode, text_of


class Launch(NamedTuple):
    """One shell command that starts a Python program."""

    # The script, module or command as it is written, and its file if that was found.
    program: str
    path: str | None
    context: LaunchContext
    command: Command
    # What was assumed or could not be read, each as a location and a clause that says why.
    gaps: list[tuple[Location, str]]

    @property
    def launcher(self) -> Launcher:
        assert self.context.launcher is not None
        return self.context.launcher

    @property
    def is_in_container(self) -> bool:
        """Whether the command runs in a container or on another host, which has its own files."""
        names = map(name_of, self.command.words)
        return any(n in wrappers.HAS_OWN_FILES or n.startswith("--container-") for n in names)


class LaunchReader:
    """Reads one shell command as a launch."""

    def __init__(
        self,
        command: Command,
        script: Script,
        directives: Directives,
        workspace: Workspace,
        lookup: Lookup,
    ) -> None:
        self._command, self._script, self._directives = command, script, directives
        self._workspace, self._lookup = workspace, lookup
        self._context = LaunchContext(
            None,
            [],
            command.environment,
            working_dir=command.state.working_dir,
            writes=command.writes,
        )
        self._gaps: list[tuple[Location, str]] = []

    def read(self, start: Start, before: Command | None, after: Command | None) -> Launch:
        """`before` and `after` are the adjacent commands, which may be parts of this one."""
        words, strays = _retyped(self._command.words)
        names = [*map(name_of, words[: start.first])]
        launcher = Launcher(
            "other"
            if start.tool == "python" and {*names} & {*wrappers.STARTS_RANKS}
            else start.tool,
            words[start.first].at,
            Settings(),
            ABSENT,
            Settings(),
            self._environment(self._command.environment),
            self._environment(self._unexported()),
            self._command.is_certain,
            # An unknown word before the launcher may be a command such as srun.
            is_wrapped=bool({*names} & {"", *wrappers.REMOTE}),
            allocation=self._allocation(words[: start.first], names),
            cut_off_at=_cut_off(self._command, before, after),
            stray_characters=(
                *strays,
                *self._directives.stray_characters,
                *(
                    each._replace(is_vital=each.is_vital or _is_among(each.at, words))
                    for each in self._script.stray_characters
                ),
            ),
            takes_more_arguments=self._command.takes_more_arguments,
        )
        rest = [word for word in words[start.end :] if text_of(word) != "\\"]
        is_module = start.is_module
        if start.is_fabric:
            flags = read_flags(words[start.first + 2 : start.end])
            self._context = self._context._replace(fabric=flags)
            launcher = topology.fabric(launcher, flags)
        elif launcher.tool in ("python", "other"):
            launcher = topology.plain(launcher)
        else:
            launcher, rest = self._read_options(launcher, rest, name_of(words[start.end - 1]))
            is_module = isinstance(launcher.options["module"], Known)
            if isinstance(launcher.options["no_python"], Known) and rest[1:]:
                rest = rest[bool(PYTHON.fullmatch(name_of(rest[0]))) :]
        return self._launch(topology.completed(launcher, self._workspace), rest, is_module)

    def _allocation(self, wrapper: list[Node], names: list[str]) -> Allocation | None:
        srun, flags = None, []
        if "srun" in names:
            first = names.index("srun") + 1
            # Its flags end at the next wrapper.
            ends = (n for n in range(first, len(names)) if wrappers.is_wrapper(names[n]))
            srun, flags = wrapper[first - 1], wrapper[first : next(ends, len(names))]
        variables = self._command.state.variables.items()
        is_disguised = any(
            variable.at and re.fullmatch(r"SLURM_(NTASKS\w*|JOB_NAME)", name)
            for name, variable in variables
        )
        return self._directives.allocation(srun, flags, is_disguised)

    def _read_options(
        self, launcher: Launcher, words: list[Node], command_name: str
    ) -> tuple[Launcher, list[Node]]:
        """Apply the launcher's own flags, and return the launcher and the remaining words."""
        given, rest, unknown_flags = options.split(launcher.tool, words)
        if launcher.tool != "accelerate":
            self._workspace.faults.stray_keys += unknown_flags
        if unseen := given.node(MORE):
            word = next(word for word in words if word.at == unseen.at)
            self._note_unseen(word, f"{launcher.tool}'s flags")
        if launcher.tool == "torchrun":
            variables = self._command.environment.items()
            defaults = ((name[4:].lower(), e) for name, e in variables if name.startswith("PET_"))
            given = read.overlay(Map(None, Slots(defaults)), given)
        references = self._context.references(self._workspace)
        if launcher.tool == "accelerate":
            from zdoctor.frontends.accelerate.config import check_unknown_flags, read_launch

            check_unknown_flags(unknown_flags, self._workspace)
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

    def _note_unseen(self, word: Node, what: str) -> None:
        holes = getattr(word, "holes", [])
        # A word such as `lr=$LR` or `$DATA/train` cannot be a flag.
        if word.at and holes and not any(getattr(word, "parts", [])):
            source = holes[0].source if holes[0].source[:1] in "$`" else f"${holes[0].source}"
            advice = "; pass the script's arguments after --" * (holes[0].missing == "argument")
            why = f"{source[:60]} is known only at run time and may change any of {what}{advice}"
            self._gaps.append((word.at, why))

    def _launch(self, launcher: Launcher, rest: list[Node], is_module: bool) -> Launch:
        first, *given = rest or [UnknownNode(launcher.at)]
        words = [each for word in given for each in _spelled_out(word)]
        parts = getattr(first, "parts", [""])
        program = text_of(first) or parts[-1][1:] * parts[-1].startswith("/")
        path = self._find(program, is_module, first.at) if program and first.at else None
        line, flags = CommandLine.split(words), Map(first.at)
        if line.unseen:
            self._note_unseen(line.unseen, "the script's arguments")
        for flag in line.flags:
            flags.slots[flag.field] = Entry(flag.at, flag.value or Scalar(True, flag.at))
        unnamed = Unknown("the name of the launched script, which is known only at run time")
        launcher = launcher._replace(
            script=Known(program, first.at) if text_of(first) or path else unnamed,
            script_flags=read.settings(flags),
        )
        if launcher.added_flag:
            words = [
                Scalar(launcher.added_flag, launcher.at),
                rank(launcher.at, as_text=True),
                *words,
            ]
        size = topology.world_size(launcher)
        context = self._context._replace(launcher=launcher, words=words, world_size=size)
        return Launch(program, path, context, self._command, self._gaps)

    def _find(self, program: str, is_module: bool, at: Location) -> str | None:
        if os.path.basename(program) in self._command.writes or program in RECIPE_RUNNERS:
            return None
        module = self._lookup.commands(os.path.dirname(at.path)).get(program)
        if not (module or is_module or program.endswith(".py")):
            return None
        listed = self._command.environment.get("PYTHONPATH")
        texts = getattr(listed.node, "parts", [text_of(listed.node) or ""]) if listed else []
        search_path = [each for text in texts for each in text.split(":") if each]
        name, folder = module or program, self._context.working_dir
        found = self._lookup.find(name, is_module or bool(module), at.path, folder, search_path)
        if found and found.guessed_dir and not (is_module or module):
            self._context = self._context._replace(working_dir=found.guessed_dir)
            self._gaps.append((at, f"{program} was not found, so {found.path} was read instead"))
        return found.path if found else None

    def _unexported(self) -> dict[str, Entry]:
        """Return the upper-case variables that the script sets but does not export.

        Variables that the script reads itself are left out, since they may be meant only for it.
        """
        named, used = self._command.unexported.items(), self._script.read_names
        return {name: entry for name, entry in named if name.isupper() and name not in used}

    def _environment(self, variables: dict[str, Entry]) -> Settings:
        settings = read.settings(Map(None, Slots(variables.items())))
        if self._command.state.after_unread_source:
            settings.unseen[""] = Unknown(
                "the variables that come from a container or a sourced file, which zdoctor could "
                "not read"
            )
        return settings


def _retyped(words: list[Node]) -> tuple[list[Node], list[StrayCharacter]]:
    """Return the words with each pasted flag as it was meant, and the characters to blame."""
    result, strays = [], []
    for word in words:
        text = text_of(word) or ""
        if word.at and (character := pasted.in_flag(text)):
            strays.append(StrayCharacter(character, word.at, True))
            word = Scalar(pasted.retyped_flag(text), word.at)
        result.append(word)
    return result, strays


def _spelled_out(word: Node) -> list[Node]:
    """Replace a word that may hold certain flags with those flags, each with an unknown value."""
    if not (
        isinstance(word, Word) and word.parts == ["", ""] and word.holes and word.holes[0].flags
    ):
        return [word]
    # None among the options says that the flag may be left out.
    value = UnknownNode(word.at, options=(UnknownNode(word.at), None))
    return [node for flag in word.holes[0].flags for node in (Scalar(flag, word.at), value)]


def _is_among(at: Location, words: list[Node]) -> bool:
    return any(word.at and word.at[:2] == at[:2] for word in words)


def _cut_off(command: Command, before: Command | None, after: Command | None) -> Location | None:
    """Return the line at which a command falls apart for want of a backslash, if there is one."""
    words = command.words
    if before and before.cut_off_at and _is_among(before.cut_off_at, words):
        return before.cut_off_at
    first = after.words[0] if after else UnknownNode(None)
    is_flag = re.match(r"--?[A-Za-z]", text_of(first) or "")
    # An override of Hydra or OmegaConf. One without a dot is an assignment to the shell.
    is_override = re.match(r"[+~]*\w+[./][\w./]+=|\++\w+=", text_of(first) or "")
    has_no_script = not any(options.names_a_script(w) or text_of(w) == "-m" for w in words)
    is_script = options.names_a_script(first) and has_no_script
    return command.cut_off_at or (first.at if is_flag or is_override or is_script else None)
