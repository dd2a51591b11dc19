"""`check --fix` and `--diff` on the command line, in plugins and through the Python API."""

import json
import shutil
import subprocess
import sys

import jsonschema
import pytest
from fixing import ALL, SAFE, TYPOS
from support import ROOT, ZDOCTOR, run, write


def test_fix_makes_the_safe_fixes_and_names_the_rest(tmp_path):
    path = tmp_path / "ds.json"
    path.write_bytes(TYPOS)
    plain = run("check", "ds.json", cwd=tmp_path)
    assert "--fix: rename stge to stage." in plain.stdout
    summary = "2 findings can be fixed with --fix; 1 finding can be fixed with --fix --unsafe"
    assert summary in plain.stdout
    assert path.read_bytes() == TYPOS

    safe = run("check", "ds.json", "--fix", cwd=tmp_path)
    assert (safe.returncode, path.read_bytes()) == (1, SAFE)
    assert "ds.json:5: rename stge to stage [unknown-key]" in safe.stdout
    assert "--fix --unsafe-fixes: rename gradient_cliping to gradient_clipping." in safe.stdout

    every = run("check", "ds.json", "--fix", "--unsafe-fixes", "--format", "json", cwd=tmp_path)
    report = json.loads(every.stdout)
    jsonschema.validate(report, json.loads((ROOT / "reports" / "check.schema.json").read_text()))
    assert (every.returncode, path.read_bytes(), report["findings"]) == (0, ALL, [])
    assert [each["autofix"]["safe"] for each in report["fixed"]] == [False]


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1", "--binary"]])
def test_diff_writes_nothing_and_its_patch_applies(tool, tmp_path):
    if not shutil.which(tool[0]):
        pytest.skip(f"{tool[0]} is not installed")
    names = ["ds.json", "my configs/é.json", 'odd/a"\x1b.json']
    write(tmp_path, dict.fromkeys(names, TYPOS))
    command = [ZDOCTOR, "check", ".", "--diff", "--unsafe-fixes"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (shown.returncode, b"9 findings would be fixed" in shown.stderr) == (1, True)
    assert b"\x1b" not in shown.stdout + shown.stderr
    assert {(tmp_path / name).read_bytes() for name in names} == {TYPOS}
    subprocess.run(tool, input=shown.stdout, cwd=tmp_path, check=True, capture_output=True)
    assert {(tmp_path / name).read_bytes() for name in names} == {ALL}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fix", "--diff"], "not allowed with"),
        (["--unsafe-fixes"], "needs --fix or --diff"),
        (["--diff", "--format", "sarif"], "cannot hold"),
        (["--fix", "--output", "ds.json"], "would overwrite"),
        (["--diff", "--output", "ds.json"], "would overwrite"),
    ],
)
def test_bad_usage_changes_nothing(flags, cause, tmp_path):
    write(tmp_path, {"ds.json": TYPOS})
    result = run("check", ".", *flags, cwd=tmp_path)
    assert (result.returncode, (tmp_path / "ds.json").read_bytes()) == (2, TYPOS)
    assert cause in result.stderr


def test_a_plain_check_does_not_import_the_fixes_package(tmp_path):
    write(tmp_path, {"ds.json": TYPOS})
    command = [sys.executable, "-X", "importtime", "-m", "zdoctor", "check", "."]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert ("zdoctor.rules.runner" in imports, "zdoctor.fixes" in imports) == (True, False)


def test_a_suppressed_or_ignored_finding_is_not_fixed(apply_fixes, tmp_path):
    text = TYPOS.replace(b"# typo", b"# zdoctor: ignore[unknown-key]")
    apply_fixes({"ds.json": text}, ignore=["invalid-value"])
    assert (tmp_path / "ds.json").read_bytes() == text.replace(b"stge", b"stage")


def test_explain_says_whether_a_rule_has_a_fix():
    assert "Unsafe. check --fix --unsafe-fixes" in run("explain", "batch-arithmetic").stdout


def test_the_plugin_in_the_docs_fixes_its_finding(tmp_path):
    page = (ROOT / "docs" / "fixes.md").read_text()
    files = {
        "site/house.py": page.partition("```python\n")[2].partition("```")[0],
        "site/house-1.0.dist-info/METADATA": "Name: house\nVersion: 1.0",
        "site/house-1.0.dist-info/entry_points.txt": "[zdoctor.rules]\nhouse = house",
        "ds.json": '{"train_batch_size": 8, "steps_per_print": 1}',
    }
    write(tmp_path, files)
    run("check", "ds.json", "--fix", cwd=tmp_path, env={"PYTHONPATH": "site"})
    assert (tmp_path / "ds.json").read_text() == '{"train_batch_size": 8, "steps_per_print": 100}'


def test_the_library_fixes_files_too(check, tmp_path):
    files = {"ds.json": {"train_batch_size": 8, "zero_optimization": {"stge": 2}}}
    report = check(files, gpus=2, fix=True)
    assert ([each.rule for each in report.mended], report.findings) == (["unknown-key"], [])
    assert '"stage": 2' in (tmp_path / "ds.json").read_text()
