"""Writing fixed files: links, permissions, concurrent edits and a full disk."""

import os
import resource
import subprocess

import pytest
from fixing import ALL, SAFE, TYPOS
from support import ZDOCTOR, found, run, write

from zdoctor.fixes import disk
from zdoctor.model.errors import UsageError


def test_a_link_stays_a_link_and_the_mode_is_kept(apply_fixes, tmp_path):
    write(tmp_path, {"real/ds.json": TYPOS})
    real = tmp_path / "real" / "ds.json"
    real.chmod(0o640)
    (tmp_path / "link.json").symlink_to("real/ds.json")
    assert found(apply_fixes({})) == []
    assert (tmp_path / "link.json").is_symlink()
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (ALL, 0o640)
    assert os.listdir(real.parent) == ["ds.json"]


@pytest.mark.parametrize("obstacle", ["is read-only", "has a second hard link"])
def test_a_file_that_cannot_be_replaced_is_named(obstacle, tmp_path):
    write(tmp_path, {"ds.json": TYPOS, "other.json": TYPOS})
    if obstacle == "is read-only":
        (tmp_path / "ds.json").chmod(0o444)
    else:
        os.link(tmp_path / "ds.json", tmp_path / "copy.txt")
    result = run("check", ".", "--fix", cwd=tmp_path)
    assert (result.returncode, f"ds.json {obstacle}" in result.stdout) == (1, True)
    assert [(tmp_path / name).read_bytes() for name in ("ds.json", "other.json")] == [TYPOS, SAFE]


def test_a_file_that_changes_meanwhile_is_not_overwritten(apply_fixes, tmp_path, monkeypatch):
    real = disk.write

    def after_an_editor(changes):
        (tmp_path / "b.json").write_text("{}")
        real(changes)

    monkeypatch.setattr(disk, "write", after_an_editor)
    with pytest.raises(UsageError, match=r"b\.json changed while it was being checked"):
        apply_fixes({"a.json": TYPOS, "b.json": TYPOS})
    left = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert left == {"a.json": TYPOS, "b.json": b"{}"}


def test_a_full_disk_leaves_the_file_whole(tmp_path):
    write(tmp_path, {"ds.json": TYPOS})
    result = subprocess.run(
        [ZDOCTOR, "check", ".", "--fix"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20)),
    )
    assert (result.returncode, "cannot write ds.json" in result.stderr) == (2, True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"ds.json": TYPOS}
