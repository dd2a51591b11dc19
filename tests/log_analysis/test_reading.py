"""Logs that are compressed, damaged, huge or oddly encoded."""

import gzip
import json
import random
import tracemalloc
from pathlib import Path

import jsonschema
import pytest
from job_logs import (
    CRASH,
    SCHEMA,
)
from support import ROOT

from zdoctor.api.triage import triage
from zdoctor.log_analysis import reading
from zdoctor.model.errors import UsageError


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"ValueError", b"\x1b[1;35mValueError\x1b[0m"),
        lambda text: text.replace(b"4.0", b"\xff\xfe\0\0\0" + b"\r 1%|#|" * 99_000),
        lambda text: text.replace(b"4.0\n", b"\n" + b"." * 3_000_000),
        lambda text: text.decode().encode("utf-16"),
        lambda text: text.replace(b" ", "\N{NO-BREAK SPACE}".encode()),
        lambda text: text.rstrip(),
        gzip.compress,
        lambda text: gzip.compress(text[:50]) + gzip.compress(text[50:]),
    ],
)
def test_encoding_and_compression_do_not_change_the_finding(write_log, transform):
    [finding] = triage(write_log(transform(CRASH))).findings
    assert (finding.rule, finding.rank, finding.at.line) == ("sampler-with-shuffle", 1, 4)


@pytest.mark.parametrize("size", [100, 137, 1000, 4099])
def test_block_size_does_not_change_the_report(write_log, size, monkeypatch):
    path = write_log(b"step 0: loss 5\r\n" * 700 + CRASH.replace(b"\n", b"\r\n") + b"bye\n")
    whole = triage(path)
    monkeypatch.setattr(reading, "BLOCK_BYTES", size)
    assert triage(path) == whole
    assert (whole.findings[0].at.line, whole.lines) == (704, 705)


def test_memory_does_not_grow_with_the_log(write_log):
    triage(write_log(CRASH))
    path = write_log(b"x" * 20_000_000 + b"\n" + b"step 1: loss 4.0\n" * 500_000 + CRASH)
    tracemalloc.start()
    report = triage(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (report.findings[0].at.line, peak < 5_000_000) == (500_005, True)


def test_shuffled_log_fragments_never_crash_triage(write_log):
    # The source of these tests is full of fragments of error messages.
    files = [*sorted(Path(__file__).parent.glob("*.py")), ROOT / "tests/helpers/job_logs.py"]
    source = "".join(file.read_text() for file in files) + CRASH.decode() * 40
    fragments, rng = [line.strip(' f[",') for line in source.split("\n")], random.Random(0)
    for _ in range(60):
        picked = rng.choices([*fragments, *CRASH.decode().split("\n") * 30], k=60)
        text = "".join(each + rng.choice("\n\n\n\r ") for each in picked)
        jsonschema.validate(json.loads(triage(write_log(text.encode())).to_json()), SCHEMA)


def test_truncated_gzip_is_read_up_to_the_damage(write_log):
    report = triage(
        write_log(gzip.compress(CRASH + random.Random(0).randbytes(9000).hex().encode())[:-99])
    )
    assert report.findings[0].rank == 1
    assert "damaged gzip" in report.unchecked[0].reason


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\0", "is empty"),
        (random.Random(0).randbytes(9000), "not a text log"),
        (b"\x28\xb5\x2f\xfd....", "zstdcat"),
        (b"\x1f\x8bnonsense....", "damaged gzip"),
    ],
    ids=range(4),
)
def test_files_that_are_not_logs_are_rejected(write_log, content, message):
    with pytest.raises(UsageError, match=rf"job\.log .*{message}"):
        triage(write_log(content))
