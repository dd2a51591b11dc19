"""Applies the rules of `zdoctor check` to the script or the command that is being rehearsed."""

from __future__ import annotations

import os
import shlex
import tempfile
from pathlib import Path

from zdoctor.api.checker import Checker, CheckOptions
from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.workspace import COMMAND_LINE
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult, Finding, Unchecked
from zdoctor.model.rehearsal import RehearsalOptions
from zdoctor.model.setup import Setup
from zdoctor.model.values import Location
from zdoctor.parsers.files import display_path
from zdoctor.rehearsal.entry import Entry


def check_entry(entry: Entry, options: RehearsalOptions) -> tuple[CheckResult, list[Setup]]:
    if entry.path:
        return _check(options.entry or display_path(entry.path), entry, options)
    # `check` reads files, so it gets the words as a script of one command.
    command = shlex.join(entry.arguments)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "command.sh")
        file.write_bytes(os.fsencode(f"{command}\n"))
        result, setups = _check(str(file), entry, options)
    return _renamed(result, file), setups


def _check(path: str, entry: Entry, options: RehearsalOptions) -> tuple[CheckResult, list[Setup]]:
    arguments = entry.arguments if entry.path else ()
    checker = Checker(
        CheckOptions(select=options.select, ignore=options.ignore, arguments=arguments)
    )
    workspace = checker.new_workspace()
    try:
        setups = find_setups([path], workspace)
    except UsageError:
        reason = "`zdoctor check` found no training setup in it, so its rules were not applied"
        return checker.run([], workspace)._replace(unchecked=[Unchecked(entry.name, reason)]), []
    return checker.run(setups, workspace), setups


def _renamed(result: CheckResult, file: Path) -> CheckResult:
    def name(path: str) -> str:
        return COMMAND_LINE if os.path.abspath(path) == str(file) else path

    def place(at: Location) -> Location:
        return at._replace(path=name(at.path))

    def moved(finding: Finding) -> Finding:
        related = tuple(each._replace(at=place(each.at)) for each in finding.related)
        return finding._replace(at=place(finding.at), related=related)

    return result._replace(
        findings=[*map(moved, result.findings)],
        silenced=[*map(moved, result.silenced)],
        unchecked=[each._replace(path=name(each.path)) for each in result.unchecked],
        understood=[each._replace(at=place(each.at)) for each in result.understood],
        excerpts={(name(path), line): text for (path, line), text in result.excerpts.items()},
        files={path: kind for path, kind in result.files.items() if name(path) == path},
    )
