"""`zdoctor triage` on real launchers' output, and on files that are awkward to read."""

import gzip
import json
import os
import random
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jsonschema
import pytest
from support import ROOT, ZDOCTOR, run, write

from zdoctor.api.triage import triage
from zdoctor.cli.main import main
from zdoctor.log_analysis import reading
from zdoctor.model.errors import UsageError
from zdoctor.reports.formats import FORMATS

SCHEMA = json.loads((ROOT / "reports" / "triage.schema.json").read_text())
CRASH = b"""\
step 1: loss 4.0
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 3, in <module>
[rank1]: ValueError: sampler option is mutually exclusive with shuffle
"""
JOB = """
    import os, signal, sys
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == int(sys.argv[-2]):
        if sys.argv[-1] == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        torch.utils.data.DataLoader([1], sampler=[0], shuffle=True)
    dist.barrier()
"""
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--tee=3"]
DEEPSPEED = ["deepspeed", "--num_accelerators=2", "--master_addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("launcher", "rank", "fault", "rule"),
    [
        (TORCHRUN, 1, "raises", "sampler-with-shuffle"),
        (TORCHRUN, 1, "dies", "log/killed"),
        (DEEPSPEED, 0, "raises", "sampler-with-shuffle"),
    ],
)
def test_a_real_launch_piped_in(launcher, rank, fault, rule, tmp_path):
    write(tmp_path, {"job.py": JOB})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = f"--master_port={free.getsockname()[1]}"
    tool = Path(sys.executable).with_name(launcher[0])
    with subprocess.Popen(
        [tool, *launcher[1:], port, "job.py", str(rank), fault],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as job:
        command = [ZDOCTOR, "triage", "-", "--format", "json"]
        done = subprocess.run(command, stdin=job.stdout, capture_output=True, timeout=300)
    report = json.loads(done.stdout)
    jsonschema.validate(report, SCHEMA)
    assert [(each["rule"], each["rank"]) for each in report["findings"]] == [(rule, rank)]
    assert (done.returncode, bool(report["follow_on"])) == (1, True)


@pytest.fixture
def log(tmp_path):
    def make(content):
        (tmp_path / "job.log").write_bytes(content)
        return tmp_path / "job.log"

    return make


@pytest.mark.parametrize(
    "dress",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"ValueError", b"\x1b[1;35mValueError\x1b[0m"),
        lambda text: text.replace(b"4.0", b"\xff\xfe\0\0\0" + b"\r 1%|#|" * 99_000),
        lambda text: text.replace(b"4.0\n", b"\n" + b"." * 3_000_000),
        lambda text: text.decode().encode("utf-16"),
        lambda text: text.rstrip(),
        gzip.compress,
        lambda text: gzip.compress(text[:50]) + gzip.compress(text[50:]),
    ],
)
def test_awkward_bytes_change_nothing(log, dress):
    [finding] = triage(log(dress(CRASH))).findings
    assert (finding.rule, finding.rank, finding.at.line) == ("sampler-with-shuffle", 1, 4)


@pytest.mark.parametrize("size", [100, 137, 1000, 4099])
def test_where_the_blocks_part_changes_nothing(log, size, monkeypatch):
    path = log(b"step 0: loss 5\r\n" * 700 + CRASH.replace(b"\n", b"\r\n") + b"bye\n")
    whole = triage(path)
    monkeypatch.setattr(reading, "BLOCK_BYTES", size)
    assert triage(path) == whole
    assert (whole.findings[0].at.line, whole.lines) == (704, 705)


def test_memory_does_not_grow_with_the_log(log):
    triage(log(CRASH))
    path = log(b"x" * 20_000_000 + b"\n" + b"step 1: loss 4.0\n" * 500_000 + CRASH)
    tracemalloc.start()
    report = triage(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (report.findings[0].at.line, peak < 5_000_000) == (500_005, True)


def test_scraps_of_logs_in_any_order_never_crash_it(log):
    source = (ROOT / "tests" / "log_analysis" / "test_triage.py").read_text() + CRASH.decode() * 40
    source += (ROOT / "tests" / "log_analysis" / "test_triage_skips.py").read_text()
    scraps, chance = [line.strip(' f[",') for line in source.split("\n")], random.Random(0)
    for _ in range(60):
        picked = chance.choices([*scraps, *CRASH.decode().split("\n") * 30], k=60)
        text = "".join(each + chance.choice("\n\n\n\r ") for each in picked)
        jsonschema.validate(json.loads(triage(log(text.encode())).to_json()), SCHEMA)


def test_an_archive_that_is_cut_short_is_read_as_far_as_it_goes(log):
    report = triage(
        log(gzip.compress(CRASH + random.Random(0).randbytes(9000).hex().encode())[:-99])
    )
    assert report.findings[0].rank == 1
    assert "damaged gzip" in report.unchecked[0].reason


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"\n\0", "is empty"),
        (random.Random(0).randbytes(9000), "not a text log"),
        (b"\x28\xb5\x2f\xfd....", "zstdcat"),
        (b"\x1f\x8bnonsense....", "damaged gzip"),
    ],
    ids=range(4),
)
def test_what_is_no_log_is_refused(log, content, said):
    with pytest.raises(UsageError, match=rf"job\.log .*{said}"):
        triage(log(content))


def test_exit_codes_and_output(log, tmp_path):
    path, report = log(CRASH), tmp_path / "report.json"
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
    done = run("triage", log(b"all is well\n"))
    assert (done.returncode, "Nothing recognised in 1 line." in done.stdout) == (0, True)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_the_finding_and_no_control_character(log, name, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    path = log(CRASH.replace(b"shuffle", b"shuffle \x1bc\x07\xc2\x9b"))
    assert main(["triage", str(path), "--format", name]) == 1
    text = capsys.readouterr().out
    assert ("sampler-with-shuffle" in text, "rank 1" in text) == (True, True)
    assert not {"\x1b", "\x07", "\x9b"} & set(text)


def test_assert_ok(log):
    triage(log(b"step 1: loss 4.0\n")).assert_ok()
    with pytest.raises(AssertionError, match="zdoctor explain sampler-with-shuffle"):
        triage(log(CRASH)).assert_ok()
