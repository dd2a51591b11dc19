"""`zdoctor.probe`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from zdoctor.frontends.trainer_config import load_job
from zdoctor.model.runs import ProbeResult
from zdoctor.probes.progress import Progress
from zdoctor.probes.runner import run_probe
from zdoctor.reports import as_json, probe_text
from zdoctor.reports.terminal import printable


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
    result = run_probe(
        None if config is None else load_job(os.fspath(config)),
        gpus=gpus,
        cpu=cpu,
        strategy=strategy,
        precision=precision,
        timeout_s=timeout,
        log_dir=None if log_dir is None else Path(log_dir),
        progress=Progress(progress, printable),
        checkpoint_dir=None if checkpoint_dir is None else Path(checkpoint_dir),
    )
    return ProbeReport(**vars(result))
