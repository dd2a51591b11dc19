"""A check from end to end: files, setups, rules, silencing."""

from __future__ import annotations

from collections.abc import Sequence

from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.versions import parse_targets
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.effective import describe
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult, Finding, Unchecked
from zdoctor.model.setup import Setup
from zdoctor.parsers.files import Files
from zdoctor.rules.base import Rule
from zdoctor.rules.plugins import all_rules
from zdoctor.rules.runner import choose_rules, run_rules
from zdoctor.rules.suppression import Suppressor


def check_files(
    paths: Sequence[str],
    gpus: int | None,
    nodes: int | None,
    target: Sequence[str],
    select: Sequence[str],
    ignore: Sequence[str],
    effective: bool,
) -> CheckResult:
    if not paths:
        raise UsageError("name a file or a folder to check.")
    workspace = new_workspace(gpus, nodes, target)
    every_rule = all_rules()
    rules = choose_rules(every_rule, select, ignore)
    return apply_rules(find_setups(paths, workspace), workspace, rules, every_rule, effective)


def new_workspace(gpus: int | None, nodes: int | None, target: Sequence[str]) -> Workspace:
    if any(count is not None and count < 1 for count in (gpus, nodes)):
        raise UsageError("the number of GPUs or nodes must be at least 1.")
    if gpus and nodes and gpus % nodes:
        raise UsageError(
            f"--gpus is the job's total, and {nodes} nodes cannot share {gpus} equally."
        )
    return Workspace(gpus, nodes, parse_targets(target))


def apply_rules(
    setups: list[Setup],
    workspace: Workspace,
    rules: list[Rule],
    every_rule: dict[str, Rule],
    effective: bool = False,
) -> CheckResult:
    found, undecided = run_rules(setups, rules)
    suppressor = Suppressor(workspace.files, every_rule, workspace.kinds)
    findings: list[Finding] = []
    silenced: list[Finding] = []
    for finding in found:
        (silenced if suppressor.silences(finding) else findings).append(finding)
    # A rule that is off for every file has nothing left to decide.
    undecided = [
        u
        for u in undecided
        if not all(suppressor.ignores(u.rule, path) for path in workspace.kinds)
    ]
    jobs = [describe(setup) for setup in setups if setup.at and setup.trains] if effective else None
    return CheckResult(
        dict(sorted(workspace.kinds.items())),
        findings,
        undecided,
        [Unchecked(*item) for item in sorted(workspace.unchecked.items())],
        workspace.releases,
        len(rules),
        _excerpts(findings, workspace.files),
        silenced,
        jobs,
        summaries={finding.rule: every_rule[finding.rule].summary for finding in found},
    )


def _excerpts(findings: list[Finding], files: Files) -> dict[tuple[str, int], str]:
    places = [at for finding in findings for at in (finding.at, *(r.at for r in finding.related))]
    return {
        (at.path, at.line): "".join(files.lines(at.path)[at.line - 1 : at.line]) for at in places
    }
