"""The exit codes and output formats of `zdoctor triage` and `zdoctor.triage`."""

import subprocess

import pytest
from job_logs import CRASH
from support import ZDOCTOR, run

from zdoctor.api.triage import triage
from zdoctor.cli.main import main
from zdoctor.reports.formats import FORMATS


def test_exit_codes_and_output(write_log, tmp_path):
    path, report = write_log(CRASH), tmp_path / "report.json"
    assert run("triage", path, "--fail-on", "never").returncode == 0
    done = run("triage", path, "--format", "json", "--output", report)
    assert (done.returncode, done.stdout) == (1, "")
    assert report.read_text() == triage(path).to_json()
    for arguments in ([tmp_path / "none.log"], [tmp_path], [path, "--output", path]):
        done = run("triage", *arguments)
        assert (done.returncode, str(arguments[0]) in done.stderr) == (2, True)
    with path.open() as file:
        done = subprocess.run(
            [ZDOCTOR, "triage", "--output", path], stdin=file, capture_output=True
        )
    assert (done.returncode, path.read_bytes()) == (2, CRASH)
    done = run("triage", write_log(b"all is well\n"))
    assert (done.returncode, "No known error in 1 line." in done.stdout) == (0, True)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_the_finding_and_no_control_character(
    write_log, name, capsys, monkeypatch
):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    path = write_log(CRASH.replace(b"shuffle", b"shuffle \x1bc\x07\xc2\x9b"))
    assert main(["triage", str(path), "--format", name]) == 1
    text = capsys.readouterr().out
    assert ("sampler-with-shuffle" in text, "rank 1" in text) == (True, True)
    assert not {"\x1b", "\x07", "\x9b"} & set(text)


def test_assert_ok(write_log):
    triage(write_log(b"step 1: loss 4.0\n")).assert_ok()
    with pytest.raises(AssertionError, match="zdoctor explain sampler-with-shuffle"):
        triage(write_log(CRASH)).assert_ok()
