"""`zdoctor.probe`: train a tiny model on real ranks and check the result."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from zdoctor.api.checker import Checker, CheckOptions
from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.file_types import kind_of
from zdoctor.frontends.trainer_config.config import load_setup
from zdoctor.frontends.workspace import Workspace
from zdoctor.launch.placement import find_placement
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import Finding
from zdoctor.model.probe import ProbeCheck, ProbeResult
from zdoctor.model.train_config import TrainConfig
from zdoctor.parsers.tree import NotAnalyzed
from zdoctor.probes import causes
from zdoctor.probes.nodes import Process
from zdoctor.probes.progress import Progress
from zdoctor.probes.request import Request
from zdoctor.probes.runner import probe_this_machine
from zdoctor.probes.translation import Translation, translate
from zdoctor.reports import as_json, formats, probe_text
from zdoctor.reports.terminal import printable

# Reserved from the time limit, for collecting the ranks' stacks and stopping them.
_SHUTDOWN_S = 1.5


class ProbeReport(ProbeResult):
    """The result of `zdoctor.probe`, with methods that render it or assert that it passed."""

    def to_text(self) -> str:
        return probe_text.render(self)

    def to_json(self) -> str:
        return as_json.render_probe(self)

    def render(self, format: str) -> str:
        """Return the report in any format that `zdoctor probe --format` accepts."""
        return formats.render_probe(self, format)

    def assert_ok(self) -> None:
        """Raise AssertionError with the text report unless the probe passed."""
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
    share_gpu: bool = False,
    model: str | None = None,
    on_report: Callable[[ProbeReport], None] | None = None,
    min_bandwidth: float | None = None,
) -> ProbeReport:
    """Train a tiny model on real ranks, and check its loss, gradients and checkpoints.

    `config` is a file or directory to take the settings from. `timeout` is in seconds and covers
    the whole call. `min_bandwidth` is the least bus bandwidth of an all-reduce, in GB/s.

    Under a launcher, every rank returns the report. `on_report` is called on one rank, and
    the other ranks return only after that call has finished.
    """
    if timeout is not None and not timeout > 0:
        raise UsageError("the timeout must be more than 0 seconds.")
    if min_bandwidth is not None and not 0 < min_bandwidth < math.inf:
        raise UsageError("the least bandwidth must be a number of GB/s above 0.")
    deadline = time.monotonic() + (timeout or math.inf) - _SHUTDOWN_S
    path, findings = None if config is None else os.fspath(config), list[Finding]()

    def read_settings() -> TrainConfig | Translation | None:
        settings, findings[:] = (None, ()) if path is None else _read_settings(path, gpus)
        return settings

    logs, checkpoints = (None if each is None else Path(each) for each in (log_dir, checkpoint_dir))
    request = Request(
        read_settings,
        gpus,
        cpu,
        share_gpu,
        strategy,
        precision,
        model,
        deadline,
        logs,
        checkpoints,
        (min_bandwidth or 0) * 1e9,
    )

    def as_report(result: ProbeResult) -> ProbeReport:
        return replace(ProbeReport(**vars(result)), config=path, findings=findings)

    def publish(result: ProbeResult) -> ProbeResult:
        result = result if path is None else _add_rule_findings(result, findings)
        if on_report:
            on_report(as_report(result))
        return result

    shown, placement = Progress(progress, printable), find_placement(os.environ)
    if placement is None:
        return as_report(publish(probe_this_machine(request, shown)))
    process = Process(request, placement, shown)
    return as_report(process.follow(publish) if placement.rank else process.lead(publish))


def _add_rule_findings(result: ProbeResult, findings: Sequence[Finding]) -> ProbeResult:
    """Add the `rules` check, and link each failed check to the findings that may explain it."""
    check, notes = ProbeCheck("rules", "pass", "zdoctor check finds no error"), result.notes
    if errors := [each for each in findings if each.severity == "error"]:
        detail = " ".join(f"{f.rule} at {f.at.path}:{f.at.line}: {f.message}" for f in errors)
        check = ProbeCheck("rules", "fail", detail, rules=(*dict.fromkeys(f.rule for f in errors),))
        if result.status == "pass":
            notes = [
                "The engine works with these settings, so look at the rule findings.",
                *notes,
            ]
    runs = [causes.link_rules(run, findings) for run in result.runs]
    return replace(result, runs=runs, notes=notes, checks=[check, *result.checks])


def _read_settings(
    path: str, gpus: int | None
) -> tuple[TrainConfig | Translation, Sequence[Finding]]:
    """Return the settings to probe with, and the findings of `zdoctor check` for `path`."""
    checker = Checker(CheckOptions(gpus))
    workspace = checker.new_workspace()
    settings: TrainConfig | Translation | None = None
    if not os.path.exists(path) or (os.path.isfile(path) and _is_trainer_config(path, workspace)):
        settings, setup = load_setup(path, (), workspace)
        settings, setups = _with_optimizer_file(settings, path), [setup]
    else:
        setups = find_setups([path], workspace)
    findings = checker.run(setups, workspace).findings

    if settings is None:
        jobs = [each for each in setups if each.at and each.trains]
        for unparsable in workspace.faults.unparsable_files:
            raise UsageError(f"{unparsable.at.path}:{unparsable.at.line}: {unparsable.message}.")
        if not jobs:
            raise UsageError(
                f"{path} contains no training job that the probe can take settings from."
            )
        settings, *others = map(translate, jobs)
        if any(other != settings for other in others):
            locations = ", ".join(dict.fromkeys(f"{j.at.path}:{j.at.line}" for j in jobs if j.at))
            raise UsageError(
                f"{path} contains jobs with different settings ({locations}); pass just one."
            )
    return settings, findings


def _with_optimizer_file(config: TrainConfig, path: str) -> TrainConfig:
    """Name an optimizer by its absolute path if it is in the working or the config's folder."""
    location, _, name = (config.optimizer.factory or "").rpartition(":")
    file = location if location.endswith(".py") else location.replace(".", os.sep) + ".py"
    for folder in (os.curdir, os.path.dirname(path)) if location else ():
        if os.path.isfile(found := os.path.abspath(os.path.join(folder, file))):
            return replace(config, optimizer=replace(config.optimizer, factory=f"{found}:{name}"))
    return config


def _is_trainer_config(path: str, workspace: Workspace) -> bool:
    try:
        return kind_of(path, workspace.files) == "zdoctor"
    except NotAnalyzed:
        return False
