"""Rehearse each runtime rule's broken example, and the healthy job that it is made from."""

import json
from importlib import metadata

import pytest
import yaml
from rehearsing import JOBS, assert_passes_through_resume, copy_job
from support import ROOT, found

import zdoctor
from zdoctor.rules.registry import RULES
from zdoctor.rules.runtime import RUNTIME_RULES


@pytest.mark.older
@pytest.mark.parametrize("job", sorted(each.name for each in JOBS.iterdir()))
def test_the_healthy_job_passes(job, monkeypatch):
    monkeypatch.chdir(JOBS / job)
    assert_passes_through_resume(zdoctor.rehearse("run.sh"))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNTIME_RULES)
def test_the_broken_example_has_this_finding_and_no_other(name, tmp_path, monkeypatch):
    rule = RUNTIME_RULES[name].rule
    evidence = yaml.safe_load((ROOT / rule.evidence / "evidence.yaml").read_text())
    copy_job(evidence["job"], tmp_path, *((e["old"], e["new"]) for e in evidence["edits"]))
    monkeypatch.chdir(tmp_path)
    report = zdoctor.rehearse("run.sh", select=[*RUNTIME_RULES])

    assert {each.rule for each in report.findings} == {name}, report.to_text()
    finding, expected = report.findings[0], evidence["finding"]
    assert expected["says"] in finding.message
    assert expected["line_has"] in report.check.excerpts[finding.at.path, finding.at.line]
    assert (finding.fix, finding.severity) == (
        expected["fix"],
        expected.get("severity", rule.severity),
    )


def test_the_rules_that_a_runtime_rule_names_exist():
    for each in RUNTIME_RULES.values():
        assert set(each.confirms) <= RULES.keys()
        assert set(each.explained_by) <= RUNTIME_RULES.keys()
    assert not RULES.keys() & RUNTIME_RULES.keys()


@pytest.mark.older
@pytest.mark.parametrize("job", sorted(each.name for each in JOBS.iterdir()))
def test_a_check_of_the_healthy_job_uses_the_installed_releases(job):
    report = zdoctor.check(JOBS / job)
    assert found(report) == []
    versions = json.loads(report.to_json())["versions"]
    assert versions == {
        name: {"version": metadata.version(name), "source": "installed"} for name in versions
    }
