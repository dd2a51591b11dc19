"""The exceptions that users are meant to see."""

from typing import Any


class UsageError(Exception):
    """Nothing could be checked or run. The message is one sentence; the exit code is 2."""


class TrainingError(Exception):
    """The setup has a fault: a finding stopped the run, or a rank failed. The exit code is 1."""


class PreflightError(TrainingError):
    """A Preflight callback stopped the job. `report` is its CheckReport."""

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        # Launchers and triage quote only the first line, so it names the worst finding.
        worst = "".join(f": {each.rule} at {each.at}" for each in self.report.findings[:1])
        report = self.report.to_text().rstrip()
        return f"zdoctor stopped the job at its start{worst}.\n\n{report}"
