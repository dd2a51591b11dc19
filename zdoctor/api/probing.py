"""`zdoctor.probe`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zdoctor.api.diagnosing import apply_rules
from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.kinds import kind_of
from zdoctor.frontends.trainer_config import load_setup
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.errors import UsageError
from zdoctor.model.job import Job
from zdoctor.model.runs import CheckResult, ProbeResult
from zdoctor.probes.progress import Progress
from zdoctor.probes.runner import run_probe
from zdoctor.probes.translation import Translation, translate
from zdoctor.reports import as_json, probe_text
from zdoctor.reports.terminal import printable
from zdoctor.rules.plugins import all_rules
from zdoctor.syntax.tree import Refused


class ProbeReport(ProbeResult):
    def to_text(self) -> str:
        return probe_text.render(self)

    def to_json(self) -> str:
        return as_json.render_probe(self)

    def assert_ok(self) -> None:
        __tracebackhide__ = True
        if self.status != "pass":
            raise AssertionError(self.to_text())


def probe(
    config: str | os.PathLike[str] | None = None,
    *,
    gpus: int | None = None,
    cpu: int | None = None,
    strategy: str | Sequence[str] | None = None,
    precision: str | Sequence[str] | None = None,
    timeout: float | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool = False,
    checkpoint_dir: str | os.PathLike[str] | None = None,
) -> ProbeReport:
    """Train a tiny model on real ranks. `timeout` is in seconds, for the whole call."""
    if gpus is not None and gpus < 1:
        raise UsageError("the number of ranks must be at least 1.")
    settings, rules_check = (None, None) if config is None else _read(os.fspath(config), gpus)
    result = run_probe(
        settings,
        gpus=gpus,
        cpu=cpu,
        strategy=strategy,
        precision=precision,
        timeout_s=timeout,
        log_dir=None if log_dir is None else Path(log_dir),
        progress=Progress(progress, printable),
        checkpoint_dir=None if checkpoint_dir is None else Path(checkpoint_dir),
    )
    if rules_check:
        if rules_check.status == "fail" and result.status == "pass":
            where = "The engine works with these settings, so look at what the rules name."
            result = replace(result, notes=[where, *result.notes])
        result = replace(result, checks=[rules_check, *result.checks])
    return ProbeReport(**vars(result))


def _read(path: str, gpus: int | None) -> tuple[Job | Translation, CheckResult]:
    """The settings to probe with, and what the rules say of the files."""
    workspace, rules = Workspace(gpus, None, {}), all_rules()
    settings: Job | Translation | None = None
    if not os.path.exists(path) or (os.path.isfile(path) and _is_trainer_config(path, workspace)):
        settings, setup = load_setup(path, (), workspace)
        setups = [setup]
    else:
        setups = find_setups([path], workspace)
    findings = apply_rules(setups, workspace, list(rules.values()), rules).findings
    errors = [
        f"{f.rule} at {f.at.path}:{f.at.line}: {f.message}"
        for f in findings
        if f.severity == "error"
    ]

    if settings is None:
        jobs = [each for each in setups if each.at and each.trains]
        for fault in workspace.faults.unparsable_files:
            raise UsageError(f"{fault.at.path}:{fault.at.line}: {fault.message}.")
        if not jobs:
            raise UsageError(f"{path} holds no training job that the probe can take settings from.")
        settings, *others = map(translate, jobs)
        if any(replace(other, notes=settings.notes) != settings for other in others):
            places = ", ".join(dict.fromkeys(f"{j.at.path}:{j.at.line}" for j in jobs if j.at))
            raise UsageError(f"{path} holds jobs with different settings ({places}); name one.")
    if errors:
        return settings, CheckResult("rules", "fail", " ".join(errors))
    return settings, CheckResult("rules", "pass", "zdoctor check finds no error")


def _is_trainer_config(path: str, workspace: Workspace) -> bool:
    try:
        return kind_of(path, workspace.files) == "zdoctor"
    except Refused:
        return False
