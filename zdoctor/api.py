"""The library: `zdoctor.check` and `zdoctor.probe`. The command line is a thin layer on these."""

from __future__ import annotations

import os
from collections.abc import Sequence

from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.releases import parse_targets
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.effective import describe
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import FAIL_ON, Diagnosis, Finding, Unchecked
from zdoctor.model.runs import ProbeResult
from zdoctor.reports import as_json, check_text
from zdoctor.rules.engine import choose_rules, judge
from zdoctor.rules.plugins import all_rules
from zdoctor.rules.silencing import Silencer
from zdoctor.syntax.files import Files

__all__ = ["CheckReport", "ProbeReport", "UsageError", "check", "probe"]

Names = str | Sequence[str]


class CheckReport(Diagnosis):
    def to_text(self) -> str:
        return check_text.render(self)

    def to_json(self) -> str:
        return as_json.render_check(self)

    def assert_ok(self, fail_on: str = "error") -> None:
        __tracebackhide__ = True
        if fail_on not in FAIL_ON:
            raise UsageError(f"fail_on must be one of {', '.join(FAIL_ON)}.")
        if self.fails(fail_on):
            raise AssertionError(self.to_text())


class ProbeReport(ProbeResult):
    def to_text(self) -> str:
        from zdoctor.reports import probe_text  # It brings tabulate, which a check can do without.

        return probe_text.render(self)

    def to_json(self) -> str:
        return as_json.render_probe(self)

    def assert_ok(self) -> None:
        __tracebackhide__ = True
        if self.status != "pass":
            raise AssertionError(self.to_text())


def check(
    *paths: str | os.PathLike[str],
    gpus: int | None = None,
    nodes: int | None = None,
    target: Names = (),
    select: Names = (),
    ignore: Names = (),
    effective: bool = False,
) -> CheckReport:
    """Read the setups in `paths` and apply the rules. Raises UsageError if there is none."""
    if not paths:
        raise UsageError("name a file or a folder to check.")
    if any(count is not None and count < 1 for count in (gpus, nodes)):
        raise UsageError("the number of GPUs or nodes must be at least 1.")
    if gpus and nodes and gpus % nodes:
        raise UsageError(
            f"--gpus is the job's total, and {nodes} nodes cannot share {gpus} equally."
        )
    every_rule = all_rules()
    rules = choose_rules(every_rule, _listed(select), _listed(ignore))
    workspace = Workspace(gpus, nodes, parse_targets(_listed(target)))
    setups = find_setups([os.fspath(path) for path in paths], workspace)
    found, undecided = judge(setups, rules)
    silencer = Silencer(workspace.files, every_rule, workspace.kinds)
    silenced = [finding for finding in found if silencer.silences(finding)]
    findings = [finding for finding in found if not silencer.silences(finding)]
    # A rule that is off for every file has nothing left to decide.
    undecided = [
        u for u in undecided if not all(silencer.ignores(u.rule, path) for path in workspace.kinds)
    ]
    jobs = [describe(setup) for setup in setups if setup.at and setup.trains] if effective else None
    return CheckReport(
        dict(sorted(workspace.kinds.items())),
        findings,
        undecided,
        [Unchecked(*item) for item in sorted(workspace.unchecked.items())],
        workspace.releases,
        len(rules),
        _excerpts(findings, workspace.files),
        silenced,
        jobs,
    )


def probe(
    config: str | os.PathLike[str] | None = None,
    *,
    gpus: int | None = None,
    cpu: int | None = None,
    strategy: Names | None = None,
    precision: Names | None = None,
    timeout: float | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> ProbeReport:
    """Train a tiny model on real ranks. `timeout` is in seconds, for the whole call."""
    from pathlib import Path

    from zdoctor.frontends.trainer_config import load_job
    from zdoctor.probes.progress import Progress
    from zdoctor.probes.runner import run_probe

    result = run_probe(
        None if config is None else load_job(os.fspath(config)),
        gpus=gpus,
        cpu=cpu,
        strategy=strategy,
        precision=precision,
        timeout_s=timeout,
        log_dir=None if log_dir is None else Path(log_dir),
        progress=Progress(progress),
    )
    return ProbeReport(**vars(result))


def _listed(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _excerpts(findings: list[Finding], files: Files) -> dict[tuple[str, int], str]:
    places = [at for finding in findings for at in (finding.at, *(r.at for r in finding.related))]
    return {
        (at.path, at.line): "".join(files.lines(at.path)[at.line - 1 : at.line]) for at in places
    }
