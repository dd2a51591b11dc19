"""A full or closed standard stream is the user's to fix, and is never reported as a bug."""

import json
import os
import subprocess
import sys

import pytest
from support import write

FILES = {"ds.json": {"zero_optimization": {"stge": 2}}, "job.log": "RuntimeError: CUDA error\n"}
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")


def in_shell(command, folder):
    write(folder, FILES)
    words = ["bash", "-c", f'"$0" -m zdoctor {command}', sys.executable]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("redirect", [">&-", pytest.param(">/dev/full", marks=needs_full_device)])
@pytest.mark.parametrize(
    "command",
    ["check ds.json", "check ds.json --diff", "rules", "triage job.log", "--help", "--version"],
)
def test_an_unwritable_standard_output_gets_one_sentence(command, redirect, tmp_path):
    done = in_shell(f"{command} {redirect}", tmp_path)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2
    assert line.startswith("zdoctor: cannot write to standard output: ")


def test_a_report_to_a_file_needs_no_standard_streams(tmp_path):
    done = in_shell("check ds.json --format json --output report.json >&- 2>&-", tmp_path)
    assert done.returncode == 1
    assert json.loads((tmp_path / "report.json").read_text())["findings"]


@pytest.mark.parametrize("redirect", ["2>&-", pytest.param("2>/dev/full", marks=needs_full_device)])
def test_an_unwritable_standard_error_changes_no_exit_code(redirect, tmp_path):
    missing = in_shell(f"check gone.json {redirect}", tmp_path)
    assert (missing.returncode, missing.stdout) == (2, "")
    patch = in_shell(f"check ds.json --diff {redirect}", tmp_path)
    assert (patch.returncode, patch.stdout[:3]) == (1, "---")
