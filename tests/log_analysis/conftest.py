"""Fixtures that write a log into the test's temporary directory."""

import pytest

from zdoctor.api.triage import triage


@pytest.fixture
def triage_lines(tmp_path):
    """Return a function that triages a log, given as lines and lists of lines."""

    def run(*parts):
        lines = [line for part in parts for line in ([part] if isinstance(part, str) else part)]
        (tmp_path / "job.log").write_text("".join(f"{line}\n" for line in lines))
        report = triage(tmp_path / "job.log")
        for finding in report.findings:
            assert finding.at.line <= len(lines)
        return report

    return run


@pytest.fixture
def write_log(tmp_path):
    """Return a function that writes bytes to a log file and returns its path."""

    def write(content):
        (tmp_path / "job.log").write_bytes(content)
        return tmp_path / "job.log"

    return write
