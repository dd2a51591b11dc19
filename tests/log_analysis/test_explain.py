"""The report mentions ranks only if the log shows a sign of several ranks."""

import pytest
from job_logs import CLOSED, OOM, prefixed, rank_traceback, steps, traceback

UNKNOWN_RANK = "The log does not show which rank failed."
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94, invalid usage"


@pytest.mark.parametrize(
    "lines",
    [
        traceback("ValueError: bad"),
        traceback(OOM),
        traceback("MemoryError"),
        traceback("ImportError: libnccl.so.2: cannot open shared object file"),
        traceback("EOFError", through="/usr/lib/python3.11/multiprocessing/connection.py"),
        ["/var/spool/slurm_script: line 9:  8156 Killed   python train.py"],
        [*traceback(OOM), "srun: error: gpu1: task 0: Exited with exit code 1"],
        ["srun: error: gpu1: task 0: Out Of Memory"],
        ["world_size=1", *rank_traceback(0, OOM)],
    ],
)
def test_single_process_report_does_not_mention_ranks(triage_lines, lines):
    report = triage_lines(steps(0, 9), lines)
    assert len(report.findings) == 1
    assert "rank" not in report.to_text().replace(report.path, "").lower()


def test_single_process_message_starts_with_the_error(triage_lines):
    [finding] = triage_lines(traceback(OOM)).findings
    assert finding.message == f"The first real error is: {OOM} The GPU ran out of memory."


@pytest.mark.parametrize(
    "lines",
    [
        ["world_size=4", *traceback(OOM)],
        [*prefixed("[rank1]: ", steps(0, 9)), *traceback(OOM)],
        [*traceback(OOM), *traceback(CLOSED)],
        [*traceback(OOM), "srun: error: gpu1: tasks 0-3: Exited with exit code 1"],
        [*traceback(OOM, "worker-1: "), *traceback(OOM, "worker-2: ")],
        ["WORLD INFO DICT: {'localhost': [0, 1]}", *traceback(OOM)],
        traceback(NCCL),
        traceback(CLOSED),
    ],
)
def test_multi_rank_report_says_when_the_rank_is_unknown(triage_lines, lines):
    [finding] = triage_lines(lines).findings
    assert finding.rank is None
    assert UNKNOWN_RANK in finding.message


@pytest.mark.parametrize(
    ("lines", "where"),
    [
        (rank_traceback(0, OOM), "rank 0"),
        (traceback(OOM, "worker-1: [rank3]: "), "rank 3 (worker-1)"),
        (traceback(OOM, "[default1]:"), "local rank 1"),
    ],
)
def test_multi_rank_report_names_the_rank(triage_lines, lines, where):
    [finding] = triage_lines(lines).findings
    assert finding.message.startswith(f"The first real error is on {where}: {OOM}")
    assert UNKNOWN_RANK not in finding.message
