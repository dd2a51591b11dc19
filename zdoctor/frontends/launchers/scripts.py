"""Find the commands of a shell script that start Python."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from zdoctor.frontends.launchers import trl_command
from zdoctor.frontends.launchers.command import Launch, LaunchReader
from zdoctor.frontends.launchers.lookup import Lookup
from zdoctor.frontends.launchers.programs import find_start, hidden_launcher, name_of
from zdoctor.frontends.launchers.slurm import Directives
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.shell.commands import Command, Script
from zdoctor.interpreter.shell.reader import interpret
from zdoctor.model.values import Location
from zdoctor.parsers.files import find
from zdoctor.parsers.tree import Node, text_of

# How many of the jobs that one line starts, as in a sweep, are checked.
_MAX_LAUNCHES_PER_LINE = 8
# These take a launcher's name as an argument, and start nothing.
_HARMLESS = {"pip", "pip3", "conda", "pkill", "pgrep", "killall", "grep", "command", "type", "ps"}


class ShellJob(NamedTuple):
    """What one shell script starts."""

    launches: list[Launch]
    script: Script


def find_launches(path: str, workspace: Workspace, lookup: Lookup) -> ShellJob:
    """Interpret a shell script. What could not be followed is added to its `gaps`."""
    directives = cache(lambda submission: Directives(submission, workspace.nodes))
    script = interpret(
        path, workspace.files, workspace.arguments_of(path), lambda job: directives(job).presets()
    )
    project_commands = lookup.commands(os.path.dirname(path))
    launches: dict[object, Launch] = {}
    counts: Counter[Location | None] = Counter()
    neighbours = zip(
        [None, *script.commands], script.commands, [*script.commands[1:], None], strict=False
    )
    for before, command, after in neighbours:
        _note_template(command, path, workspace)
        start = find_start(command, project_commands)
        if start and start.tool == "other" and name_of(command.words[start.first]) == "trl":
            command.words = trl_command.expand(command.words, start.first)
            start = find_start(command, project_commands)
        if start is None or start.tool == "python":
            words = command.words[start.end if start else command.first :]
            script.gaps += _lost_launch(words)
            if not start and words[0].at and not name_of(words[0]) and text_of(words[0]) is None:
                why = "the command is known only at run time, so what it starts was not followed"
                script.gaps.append((words[0].at, why))
        if start is None or (key := _identity(command)) in launches:
            continue
        counts[at := command.words[start.first].at] += 1
        if counts[at] <= _MAX_LAUNCHES_PER_LINE:
            allocated = directives(command.state.submission)
            reader = LaunchReader(command, script, allocated, workspace, lookup)
            launches[key] = reader.read(start, before, after)
    script.gaps += [
        (at, f"it starts {count} jobs, of which the first {_MAX_LAUNCHES_PER_LINE} were checked")
        for at, count in counts.items()
        if at and count > _MAX_LAUNCHES_PER_LINE
    ]
    found = [*launches.values()]
    return ShellJob([_among(each, found, path, script) for each in found], script)


def _identity(command: Command) -> object:
    """Return what is equal for two commands that start the same job, as in a retry loop."""

    def described(node: Node) -> object:
        return node.at, text_of(node) or tuple(getattr(node, "parts", ()))

    variables = ((name, described(entry.node)) for name, entry in command.environment.items())
    state = command.state
    return (*map(described, command.words), *variables, state.working_dir, state.submission)


def _among(launch: Launch, launches: list[Launch], path: str, script: Script) -> Launch:
    """Fill in what depends on the other launches of the same SLURM job."""
    launcher, submission = launch.launcher, launch.command.state.submission
    together = [each for each in launches if each.command.state.submission is submission]
    in_background = [each.launcher for each in together if each.command.is_in_background]
    launcher = launcher._replace(
        is_alone=len(together) == 1 and not in_background,
        # A script that restarts itself through srun runs on every node.
        is_wrapped=launcher.is_wrapped or path in script.others,
        has_remote_peers=any(
            other.needs_agents
            and (other.is_wrapped or bool(other.allocation and other.allocation.srun_at))
            for other in in_background
        ),
    )
    return launch._replace(context=launch.context._replace(launcher=launcher))


def _note_template(command: Command, path: str, workspace: Workspace) -> None:
    name = text_of(command.words[-1]) or ""
    is_edited = text_of(command.words[0]) == "sed" and name.endswith(".json")
    if is_edited and (template := find(name, path, command.state.working_dir)):
        workspace.unchecked[template] = f"it is a template, which {path} fills in"


def _lost_launch(words: list[Node]) -> Iterator[tuple[Location, str]]:
    """Yield a gap if a launch command is given to a program that is not understood."""
    if words and (launcher := hidden_launcher(words)):
        name, at = name_of(words[0]), words[0].at
        if at and name not in _HARMLESS:
            yield at, f"the {launcher} command that {name or 'a program'} is given was not followed"
