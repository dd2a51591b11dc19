"""Tests of the generated compatibility page and the probe reports that it is built from."""

import json
import runpy
from types import SimpleNamespace

import jsonschema
import pytest
from support import ROOT, write

from zdoctor.rules.registry import RULES

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "write_compatibility.py")))
TIMED_OUT = "one process could not use it: the time limit passed during shutdown"


def test_the_page_is_current():
    for path, text in script.render().items():
        assert path.read_text() == text, "run scripts/write_compatibility.py"


@pytest.mark.parametrize(
    ("rule", "cell"),
    [
        ("fsdp-norm-clipping", ("Lightning", "FSDP1")),
        ("model-parallel-precision", ("Lightning", "FSDP2")),
        ("clipping-not-passed-on", ("Transformers", "DeepSpeed")),
        ("espnet-skipped-layers-under-ddp", ("ESPnet", "DDP")),
        ("fsdp2-root-first", (script.PLAIN, "FSDP2")),
    ],
)
def test_a_rule_is_listed_under_the_framework_and_engine_of_its_example(rule, cell):
    assert script.cell_of(RULES[rule]) == cell


def recorded(folder, status, details, world_size=8):
    """Write a probe report and two unrelated files, and return the records that are found."""
    checks = [{"name": "finished", "status": status, "detail": detail} for detail in details]
    run = {"trainer": "lightning", "strategy": "zero3", "precision": "fp16", "device": "cuda"}
    runs = [{**run, "world_size": world_size, "status": status, "checks": checks}]
    report = {"runs": runs, "hardware": "8 GPUs", "versions": {"torch": "2.6.0"}}
    others = {"reports/sarif.json": {"runs": [{"results": []}]}, "reports/times.json": "[1.5]"}
    write(folder, {"reports/new/card.json": report, **others})
    return script.records(folder)


@pytest.mark.parametrize(
    ("status", "details", "world_size", "shown"),
    [
        ("pass", ["30 steps"], 8, "GPU pass: fp16"),
        ("pass", ["30 steps"], 1, "GPU (1 rank) pass: fp16"),
        ("fail", [TIMED_OUT], 8, "GPU **fail** at the time limit: fp16"),
        ("fail", [TIMED_OUT, "the loss is not finite"], 8, "GPU **fail**: fp16"),
        ("unknown", [TIMED_OUT], 8, "GPU unknown at the time limit: fp16"),
        ("unknown", ["this GPU lacks fp16"], 8, "GPU unknown: fp16"),
        ("skipped", [], 8, "GPU skipped: fp16"),
    ],
)
def test_a_report_in_any_folder_is_shown_with_its_status(
    status, details, world_size, shown, tmp_path
):
    records = recorded(tmp_path, status, details, world_size)
    row = script.overview(["Lightning"], records).splitlines()[-1]
    assert row == f"| [Lightning](#lightning) | {'no record | ' * 6}{shown} |"
    assert "(../../reports/new/card.json)" in script.details(records)
    assert "| 8 GPUs | torch 2.6.0 |" in script.details(records)
    assert script.hardware(records).splitlines()[2:] == ["| 8 GPUs | 1 |"]


def test_a_reason_is_escaped_and_omits_the_log_path(tmp_path):
    [record] = recorded(tmp_path, "fail", ["a |\n<lambda> (log: /home/me/rank0.log)"])
    assert record.reason == r"`finished`: a \| &lt;lambda>"


@pytest.mark.parametrize("path", sorted(ROOT.glob("reports/cpu/*.json")), ids=lambda p: p.stem)
def test_a_cpu_report_matches_the_schema_and_its_file_name(path):
    report = json.loads(path.read_text())
    jsonschema.validate(report, json.loads((ROOT / "reports" / "probe.schema.json").read_text()))
    assert {f"{run['trainer']}-{run['strategy']}" for run in report["runs"]} == {path.stem}
    assert report["log_dir"].startswith("logs/")
