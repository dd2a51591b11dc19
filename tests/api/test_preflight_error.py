"""PreflightError, as it leaves a rank and appears in a log."""

import pickle
import textwrap
import traceback

import zdoctor


def test_the_error_keeps_its_report_when_pickled(check):
    report = check({"ds.json": {"train_batch_size": 8, "zero_optimization": {"stage": 7}}})
    error = pickle.loads(pickle.dumps(zdoctor.PreflightError(report)))
    assert error.report.findings == report.findings
    assert str(error).endswith(report.to_text().rstrip())


def test_triage_recognizes_the_error_and_quotes_its_rule(check, tmp_path):
    report = check({"ds.json": {"train_batch_size": 8, "zero_optimization": {"stage": 7}}})
    printed = "".join(traceback.format_exception(zdoctor.PreflightError(report)))
    (tmp_path / "job.log").write_text(textwrap.indent(printed, "[rank1]: "))
    [finding], first = zdoctor.triage("job.log").findings, report.findings[0]
    assert (finding.rule, finding.rank) == ("log/preflight-stopped", 1)
    assert f"{first.rule} at ds.json:{first.at.line}:" in finding.message
