"""`zdoctor.check`: finds the setups, applies the rules and drops the silenced findings."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.versions import parse_targets
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.effective import describe
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult, Finding, Unchecked, require_fail_on
from zdoctor.model.setup import Setup
from zdoctor.parsers.files import Files
from zdoctor.reports import formats
from zdoctor.rules.registry import all_rules
from zdoctor.rules.runner import choose_rules, run_rules
from zdoctor.rules.suppression import Suppressor

Names = str | Sequence[str]


class CheckReport(CheckResult):
    """The result of `zdoctor.check`, with methods to print it and to assert on it."""

    def to_text(self) -> str:
        return self.render("text")

    def to_json(self) -> str:
        return self.render("json")

    def render(self, format: str, fail_on: str = "error") -> str:
        """Return the report in any format that `--format` accepts."""
        require_fail_on(fail_on)
        return formats.render_check(self, format, fail_on)

    def assert_ok(self, fail_on: str = "error") -> None:
        __tracebackhide__ = True
        if self.fails(fail_on):
            raise AssertionError(self.to_text())


class CheckOptions(NamedTuple):
    """The flags of `zdoctor check` that decide what is found."""

    gpus: int | None = None
    nodes: int | None = None
    target: Sequence[str] = ()
    select: Sequence[str] = ()
    ignore: Sequence[str] = ()
    effective: bool = False


def check(
    *paths: str | os.PathLike[str] | object,
    gpus: int | None = None,
    nodes: int | None = None,
    target: Names = (),
    select: Names = (),
    ignore: Names = (),
    effective: bool = False,
    fix: bool = False,
    unsafe_fixes: bool = False,
) -> CheckReport:
    """Read the setups in `paths` and apply the rules. Raises UsageError if there is no setup.

    Instead of paths, it also takes a live Lightning or Transformers Trainer, followed by its model
    and, for Lightning, its datamodule or training DataLoader.
    """
    options = CheckOptions(gpus, nodes, listed(target), listed(select), listed(ignore), effective)
    files = [os.fspath(path) for path in paths if isinstance(path, str | os.PathLike)]
    if unsafe_fixes and not fix:
        raise UsageError("unsafe_fixes=True needs fix=True.")
    report: CheckReport
    if len(files) < len(paths):
        if fix:
            raise UsageError("fix=True edits files, so pass their paths and not a live trainer.")
        report = import_module("zdoctor.api.live").check_live(paths, options)
    elif fix:
        fix_files = import_module("zdoctor.api.fix").fix
        report = fix_files(files, options, write=True, unsafe=unsafe_fixes)
    else:
        report = check_files(files, options)
    return report


def check_files(paths: Sequence[str], options: CheckOptions) -> CheckReport:
    checker = Checker(options)
    workspace = checker.new_workspace()
    return checker.report(find_setups(paths, workspace), workspace)


class Checker:
    """The rules that `options` select, ready to be applied to setups."""

    def __init__(self, options: CheckOptions) -> None:
        gpus, nodes = options.gpus, options.nodes
        if any(count is not None and count < 1 for count in (gpus, nodes)):
            raise UsageError("the number of GPUs or nodes must be at least 1.")
        if gpus and nodes and gpus % nodes:
            raise UsageError(
                f"--gpus is the job's total, and {gpus} GPUs cannot be split evenly over "
                f"{nodes} nodes."
            )
        self._options, self._targets = options, parse_targets(options.target)
        self.all_rules = all_rules()
        self._selected = choose_rules(self.all_rules, options.select, options.ignore)

    def new_workspace(self) -> Workspace:
        return Workspace(self._options.gpus, self._options.nodes, self._targets)

    def report(self, setups: list[Setup], workspace: Workspace) -> CheckReport:
        """Apply the rules to `setups`, whose files were read through `workspace`."""
        found, undecided = run_rules(setups, self._selected)
        suppressor = Suppressor(workspace.files, self.all_rules, workspace.kinds)
        findings: list[Finding] = []
        silenced: list[Finding] = []
        for finding in found:
            (silenced if suppressor.silences(finding) else findings).append(finding)
        # A rule that is silenced in every file has nothing left to decide.
        undecided = [
            each
            for each in undecided
            if not all(suppressor.ignores(each.rule, path) for path in workspace.kinds)
        ]
        jobs = (setup for setup in setups if setup.at and setup.trains)
        return CheckReport(
            files=dict(sorted(workspace.kinds.items())),
            findings=findings,
            undecided=undecided,
            unchecked=[Unchecked(*item) for item in sorted(workspace.unchecked.items())],
            releases=workspace.releases,
            rules_applied=len(self._selected),
            excerpts=_excerpts(findings, workspace.files),
            silenced=silenced,
            effective=[*map(describe, jobs)] if self._options.effective else None,
            summaries={finding.rule: self.all_rules[finding.rule].summary for finding in found},
        )


def listed(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _excerpts(findings: list[Finding], files: Files) -> dict[tuple[str, int], str]:
    locations = [at for each in findings for at in (each.at, *(r.at for r in each.related))]
    return {
        (at.path, at.line): "".join(files.lines(at.path)[at.line - 1 : at.line]) for at in locations
    }
