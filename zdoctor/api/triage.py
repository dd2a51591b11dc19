"""`zdoctor.triage`: finds the first real error in a log."""

from __future__ import annotations

import os

from zdoctor.api.check import Names, check
from zdoctor.log_analysis import triage as logs
from zdoctor.model.errors import UsageError
from zdoctor.model.triage import TriageResult, as_check_result
from zdoctor.reports import formats
from zdoctor.rules.registry import RULES


class TriageReport(TriageResult):
    """The result of `zdoctor.triage`, with methods to print it and to assert on it."""

    def fails(self, fail_on: str = "error") -> bool:
        return as_check_result(self).fails(fail_on)

    def to_text(self) -> str:
        return self.render("text")

    def to_json(self) -> str:
        return self.render("json")

    def render(self, format: str, fail_on: str = "error") -> str:
        """Return the report in any format that `--format` accepts."""
        return formats.render_triage(self, format, fail_on)

    def assert_ok(self, fail_on: str = "error") -> None:
        __tracebackhide__ = True
        if self.fails(fail_on):
            raise AssertionError(self.to_text())


def triage(
    log: str | os.PathLike[str],
    *paths: str | os.PathLike[str],
    gpus: int | None = None,
    nodes: int | None = None,
    target: Names = (),
) -> TriageReport:
    """Read a log, plain or gzipped; "-" is standard input. Raises UsageError if it cannot.

    `paths` are the job's files. They are checked as by `zdoctor.check` with the same `gpus`,
    `nodes` and `target`, and the error is linked to the line in them that caused it.
    """
    if not paths and (gpus is not None or nodes is not None or target):
        raise UsageError(
            "gpus, nodes and target describe the job's files; pass those after the log."
        )
    checked = check(*paths, gpus=gpus, nodes=nodes, target=target) if paths else None
    summaries = {name: rule.summary for name, rule in RULES.items()}
    return TriageReport(**vars(logs.triage(os.fspath(log), summaries, checked)))
