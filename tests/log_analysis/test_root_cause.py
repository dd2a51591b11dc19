"""The root cause is told apart from follow-on errors and from errors that were caught."""

import random

import pytest
from job_logs import (
    CLOSED,
    OOM,
    blamed,
    interleave,
    prefixed,
    rank_traceback,
    steps,
    torchrun,
    traceback,
    watchdog,
)


@pytest.mark.parametrize("seed", range(20))
def test_the_real_error_is_found_in_any_interleaving(triage_lines, seed):
    peers = [watchdog(0), watchdog(1), rank_traceback(3, CLOSED), steps(0, 2)]
    lines = [
        *steps(0, 30),
        *interleave(*peers, rank_traceback(2, OOM), seed=seed),
        *torchrun(0, -6),
    ]
    report = triage_lines(lines)
    assert blamed(report) == [("cuda-out-of-memory", 2)]
    assert lines[report.findings[0].at.line - 1] == f"[rank2]: {OOM}"
    assert str(report.findings[0].related[0].at) == "/job/train.py:40:1"
    assert {(0, 1), (3,)} <= {each.ranks for each in report.follow_on}


HARMLESS = [
    [
        "WARNING download failed, retrying",
        *traceback("TimeoutError: slow", top="fetch"),
        *steps(9, 10),
    ],
    [*traceback("OSError: truncated image", top="load"), *steps(9, 14)],
    [*traceback("OSError: truncated image"), *steps(9, 19)],
    [
        *steps(9, 19),
        "Exception ignored in: <function Pool.__del__>",
        *traceback("OSError: bad file"),
    ],
    ["--- Logging error ---", *traceback("TypeError: not all arguments converted")],
    prefixed(
        "[rank0]:W0301 10:00:00.1 7 torch/_dynamo/convert_frame.py:1] ",
        traceback("KeyError: 1", top="f"),
    ),
    ["WARNING: CUDA out of memory, skipping batch", *steps(9, 10)],
    [*traceback(OOM, top="find_batch_size"), *steps(9, 14)],
    ["ERROR could not reach the tracker", "Training finished"],
    ["[rank1]:[W301 10:00:00.1 TCPStore.cpp:125] [c10d] recvValue failed: Broken pipe"],
    ["[W socket.cpp:464] The server socket has failed to bind (98 - Adtransform already in use)."],
    ["word error rate: 0.2", "TORCH_NCCL_ASYNC_ERROR_HANDLING=1", "timeout: 1800", "Killed: 0"],
    ["df: /root/.triton/autotune: No such file or directory", "collect2: error: ld returned 1"],
    ["gpu1:7:7 [0] NCCL WARN NET/IB : Got completion with error 12", *steps(9, 14)],
]


@pytest.mark.parametrize("lines", HARMLESS)
def test_recovered_errors_are_not_reported_as_the_failure(triage_lines, lines):
    report = triage_lines(steps(0, 9), lines)
    assert report.findings == []
    assert "No known error" in report.to_text()
    assert "does not prove that the job was healthy" in report.unchecked[0].reason
    report = triage_lines(steps(0, 9), lines, rank_traceback(1, "ValueError: bad"), torchrun(1, 1))
    assert (blamed(report), report.findings[0].error) == (
        [("unrecognised-error", 1)],
        "ValueError: bad",
    )


def test_crash_is_reported_when_buffered_progress_follows_it(triage_lines):
    for crash in (
        rank_traceback(1, OOM),
        [*traceback(OOM, "1: "), "srun: error: gpu1: task 1: Exited with exit code 1"],
    ):
        assert blamed(triage_lines(crash[:6], steps(0, 60), crash[6:])) == [
            ("cuda-out-of-memory", 1)
        ]
    warning = ["/env/x.py:1: UserWarning: could not do it, falling back", "  warnings.warn("]
    assert blamed(triage_lines(warning, traceback(OOM), steps(0, 1))) == [
        ("cuda-out-of-memory", None)
    ]


def test_a_flood_of_caught_errors_does_not_hide_the_crash(triage_lines):
    names = (f"OSError: {''.join(random.Random(n).choices('abcdef', k=9))}" for n in range(900))
    noise = [line for name in names for line in (*traceback(name, top="load"), *steps(0, 3))]
    report = triage_lines(noise, rank_traceback(1, OOM), noise)
    assert blamed(report) == [("cuda-out-of-memory", 1)]
    assert 0 < len(report.passed_over) <= 400


def test_error_is_the_cause_if_only_its_rank_stops_reporting_progress(triage_lines):
    caught, peers = traceback(OOM, "2: ", top="train"), prefixed("[rank0]: ", steps(0, 9))
    assert blamed(triage_lines(caught, peers, watchdog(0), watchdog(1))) == [
        ("cuda-out-of-memory", 2)
    ]
    own = prefixed("[rank2]: ", steps(0, 9))
    for error in (caught, rank_traceback(2, OOM, top="train")):
        assert blamed(triage_lines(error, own, watchdog(0), watchdog(1))) == [
            ("collective-timeout", 2)
        ]
