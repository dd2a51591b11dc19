"""scripts/ecosystem.py, on made-up checkouts."""

import json
import subprocess
import sys

import pytest
import yaml
from support import ROOT

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2},
    "fp16": {"enabled": False},
    "bf16": {"enabled": True},
}
BOTH_PRECISIONS = {"file": "ds_config.json", "old": "false", "new": "true"}
# A version of zdoctor whose behaviour a test chooses: `body` may add findings, or fail.
VERSION = """
import json, os, pathlib, time
findings = []
def find(rule, message="wrong", line=1):
    findings.append(dict(path="train.py", line=line, severity="error", rule=rule, message=message))
{body}
print(json.dumps(dict(findings=findings, undecided=[dict(rule="unsure")], unchecked=[])))
"""


@pytest.fixture
def checkouts(tmp_path):
    (tmp_path / "checkouts/one").mkdir(parents=True)
    (tmp_path / "checkouts/one/ds_config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "checkouts"


@pytest.fixture
def version(tmp_path_factory):
    def write(body=""):
        folder = tmp_path_factory.mktemp("version")
        (folder / "zdoctor").mkdir()
        (folder / "zdoctor/__init__.py").touch()
        (folder / "zdoctor/__main__.py").write_text(VERSION.format(body=body))
        return folder

    return write


def ecosystem(*arguments):
    command = [sys.executable, ROOT / "scripts/ecosystem.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def plant(checkouts, old, new, *faults):
    listed = checkouts.parent / "faults.yaml"
    defaults = {"repository": "one", "rule": "fp16-with-bf16", "edits": [BOTH_PRECISIONS]}
    listed.write_text(yaml.safe_dump([{**defaults, **fault} for fault in faults]))
    return ecosystem(checkouts, old, new, "--plant", listed)


def cells(output, first):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    return next(row[1:] for row in rows if row[:1] == [first])


def test_findings_that_are_added_removed_and_reworded(checkouts, version):
    old = version("find('kept'); find('gone'); find('worded', 'before')")
    new = version("find('kept'); find('kept', line=7); find('worded', 'after'); find('fresh')")
    result = ecosystem(checkouts, old, new)
    assert [line for line in result.stdout.splitlines() if line[:2] in ("+ ", "- ", "~ ")] == [
        "+ train.py:1: error[fresh] wrong",
        "~ train.py:1: error[worded] after",
        "+ train.py:7: error[kept] wrong",
        "- train.py:1: error[gone] wrong",
    ]
    assert cells(result.stdout, "total")[:4] == ["3 -> 4", "0 -> 0", "1 -> 1", "0 -> 0"]
    assert result.returncode == 0


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("raise KeyError('stage')", "! new crashed: exit 1: KeyError: 'stage'"),
        ("find('rule', str(hash('text')))", "! new gave 2 different outputs in 2 runs"),
    ],
)
def test_a_crash_or_varying_output_fails_only_the_new_version(checkouts, version, body, said):
    result = ecosystem(checkouts, version(), version(body))
    assert said in result.stdout
    assert result.returncode == 1
    assert ecosystem(checkouts, version(body), version()).returncode == 0


def test_a_check_that_never_ends_is_stopped(checkouts, version):
    result = ecosystem(checkouts, version(), version("time.sleep(600)"), "--timeout=1", "--runs=1")
    assert "! new crashed: no result in 1 s" in result.stdout


def test_a_checkout_is_not_imported(checkouts, version):
    (checkouts / "one/json.py").write_text("raise RuntimeError('imported')")
    assert ecosystem(checkouts, version(), version()).returncode == 0


def test_a_git_revision_is_compared_with_a_folder(checkouts, version):
    if not (ROOT / ".git").exists():
        pytest.skip("needs zdoctor's git history")
    (checkouts / "one/ds_config.json").write_text(json.dumps(CONFIG).replace("false", "true"))
    (checkouts / "empty").mkdir()
    result = ecosystem(checkouts, version(), "HEAD", "--runs=1")
    assert "+ ds_config.json:1: error[fp16-with-bf16]" in result.stdout
    assert cells(result.stdout, "empty")[0] == "0 -> 0"
    assert result.returncode == 0


def test_a_planted_fault_is_named_in_a_copy(checkouts, version):
    harmless = {"edits": [{"file": "ds_config.json", "old": "1.0", "new": "0.5"}]}
    result = plant(checkouts, version(), ROOT, {}, harmless, {"rule": ["unsure", "other"]})
    assert cells(result.stdout, "1")[2:] == ["missed", "named"]
    assert cells(result.stdout, "2")[2:] == ["missed", "missed"]
    assert cells(result.stdout, "3")[2:] == ["undecided", "missed, but added fp16-with-bf16"]
    assert "Named: 0 -> 1 of 3" in result.stdout
    assert result.returncode == 0
    assert json.loads((checkouts / "one/ds_config.json").read_text()) == CONFIG


def test_a_finding_that_only_moved_does_not_name_the_fault(checkouts, version):
    read = "text = pathlib.Path('ds_config.json').read_text()\n"
    notices = version(read + "if 'false' not in text: find('fp16-with-bf16')")
    always = version(read + "find('fp16-with-bf16', line=len(text))")
    result = plant(checkouts, notices, always, {})
    assert cells(result.stdout, "1")[2:] == ["named", "missed"]
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"edits": [{**BOTH_PRECISIONS, "old": "enabled"}]}, "has 'enabled' 2 times, not once"),
        ({"edits": [{**BOTH_PRECISIONS, "file": "absent.json"}]}, "No such file"),
        ({"edits": [{**BOTH_PRECISIONS, "file": "link.json"}]}, "link.json is outside"),
        ({"repository": "two"}, "has no checkout named two"),
        ({"rules": "typo"}, "'rules' was unexpected"),
    ],
)
def test_a_bad_fault_is_refused_by_its_number(checkouts, version, fault, said):
    (checkouts.parent / "shared.json").write_text("false")
    (checkouts / "one/link.json").symlink_to(checkouts.parent / "shared.json")
    result = plant(checkouts, version(), version(), {}, fault)
    assert "faults.yaml: fault 2: " in result.stderr
    assert said in result.stderr
    assert result.returncode == 2


def test_bad_arguments_are_refused(checkouts, version):
    for arguments, said in [
        ((checkouts, version(), "no-such-revision"), "no-such-revision is neither a folder"),
        ((checkouts / "one", version(), version()), "has no checkouts"),
        ((checkouts, version(), version(), "--only=two"), "has no checkout named two"),
    ]:
        result = ecosystem(*arguments)
        assert (result.returncode, said in result.stderr) == (2, True), result.stderr
