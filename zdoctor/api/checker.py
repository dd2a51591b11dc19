"""Runs a check: finds the setups, applies the rules and sets the silenced findings aside."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from zdoctor.api.coverage import understood
from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.versions import parse_targets
from zdoctor.frontends.workspace import COMMAND_LINE, Workspace
from zdoctor.model.effective import describe
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult, Finding
from zdoctor.model.launch import Gpu
from zdoctor.model.setup import Setup
from zdoctor.model.values import ABSENT, Known, Value
from zdoctor.parsers.files import Files
from zdoctor.rules.builtin.versions import installed_version_breaks_pin
from zdoctor.rules.pins import fold_into_pins
from zdoctor.rules.registry import all_rules
from zdoctor.rules.runner import choose_rules, run_rules
from zdoctor.rules.suppression import Suppressor


class CheckOptions(NamedTuple):
    """The flags of `zdoctor check` that decide what is found."""

    gpus: int | None = None
    nodes: int | None = None
    target: Sequence[str] = ()
    select: Sequence[str] = ()
    ignore: Sequence[str] = ()
    effective: bool = False
    # The script's own arguments.
    arguments: Sequence[str] = ()
    gpu: str | None = None
    gpu_memory: float | None = None


def check_files(paths: Sequence[str], options: CheckOptions) -> CheckResult:
    checker = Checker(options)
    workspace = checker.new_workspace()
    return checker.run(find_setups(paths, workspace), workspace)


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
        self._gpu: Value[Gpu] = ABSENT
        if options.gpu is not None or options.gpu_memory is not None:
            # Imported late, to keep a plain check fast.
            choose = import_module("zdoctor.memory.gpus").choose
            self._gpu = Known(choose(options.gpu, options.gpu_memory))
        self.all_rules = all_rules()
        named = (package for rule in self.all_rules.values() for package in rule.packages)
        self._options, self._targets = options, parse_targets(options.target, named)
        self._selected = choose_rules(self.all_rules, options.select, options.ignore)
        # The finding at a broken pin is made of the other rules' findings.
        needs_all = installed_version_breaks_pin in self._selected
        self._applied = (
            choose_rules(self.all_rules, (), options.ignore) if needs_all else self._selected
        )

    def new_workspace(self) -> Workspace:
        options = self._options
        return Workspace(options.gpus, options.nodes, self._targets, options.arguments)

    def run(self, setups: list[Setup], workspace: Workspace) -> CheckResult:
        """Apply the rules to `setups`, whose files were read through `workspace`."""
        for setup in setups:
            setup.gpu = self._gpu
        found, undecided = run_rules(setups, self._applied)
        suppressor = Suppressor(workspace.files, self.all_rules, workspace.kinds)
        found = fold_into_pins(found, self._selected, workspace.versions, suppressor.silences)
        selected = {rule.name for rule in self._selected}
        found = [each for each in found if each.rule in selected]
        undecided = [each for each in undecided if each.rule in selected]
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
        given = {(COMMAND_LINE, 1): " ".join(workspace.arguments)} if workspace.arguments else {}
        jobs = (setup for setup in setups if setup.at and setup.trains)
        return CheckResult(
            files=dict(sorted(workspace.kinds.items())),
            findings=findings,
            undecided=undecided,
            unchecked=workspace.not_checked(),
            releases=workspace.releases,
            rules_applied=len(self._selected),
            excerpts={**excerpts_of(findings, workspace.files), **given},
            silenced=silenced,
            effective=[*map(describe, jobs)] if self._options.effective else None,
            summaries={finding.rule: self.all_rules[finding.rule].summary for finding in found},
            understood=understood(setups),
        )


def excerpts_of(findings: list[Finding], files: Files) -> dict[tuple[str, int], str]:
    locations = [at for each in findings for at in (each.at, *(r.at for r in each.related))]
    return {
        (at.path, at.line): "".join(files.lines(at.path)[at.line - 1 : at.line]) for at in locations
    }
