"""The rank that failed is identified from prefixes, launchers and timeouts."""

import pytest
from job_logs import (
    CLOSED,
    OOM,
    blamed,
    interleave,
    prefixed,
    rank_traceback,
    torchrun,
    traceback,
    watchdog,
)


@pytest.mark.parametrize(
    ("prefix", "rank", "host"),
    [
        ("[rank3]: ", 3, None),
        ("[default1]:[rank9]: ", 9, None),
        (" 3: ", 3, None),
        ("[Rank 3] ", 3, None),
        ("1: [rank11]: ", 11, None),
        ("worker-1: [rank3]: ", 3, "worker-1"),
        ("10.0.0.2: ", None, "10.0.0.2"),
        ("master: ", None, "master"),
        ("[1,3]<stderr>:", 3, None),
        ("[1,mpirank:3,algo-1]<stderr>:", 3, None),
        ("\x1b[36m(RayTrainWorker pid=77, ip=10.0.0.2)\x1b[0m [rank3]: ", 3, "10.0.0.2"),
        ("2026-03-01T10:00:00.123456Z [rank3]: ", 3, None),
        ("[2026-03-01 10:00:00] 3: ", 3, None),
        ("[pod/job-worker-1/pytorch] ", None, "job-worker-1"),
        ("some tool's own prefix || ", None, None),
    ],
)
def test_rank_and_host_are_read_from_prefixes(triage_lines, prefix, rank, host):
    [finding] = triage_lines(traceback("StopIteration", prefix)).findings
    assert (finding.error, finding.rank, finding.host) == ("StopIteration", rank, host)


def test_srun_label_or_local_rank_is_not_mistaken_for_the_rank(triage_lines):
    assert blamed(triage_lines(traceback(OOM, "[default1]:"))) == [("cuda-out-of-memory", None)]
    for prefix in ("1: ", "1: [default1]:"):
        other = prefixed("0: ", torchrun(0, -6, host="gpu0"))
        [finding] = triage_lines(
            traceback(OOM, prefix), other, prefixed("1: ", torchrun(9, 1, 1))
        ).findings
        assert (finding.rank, finding.local_rank, finding.host) == (9, 1, "gpu1")


def test_without_prefixes_the_launcher_names_the_rank_unless_a_peer_failed_too(triage_lines):
    assert blamed(triage_lines(traceback(OOM), torchrun(2, 1))) == [("cuda-out-of-memory", 2)]
    lines = interleave(traceback(OOM), traceback(CLOSED))
    assert blamed(triage_lines(lines, torchrun(2, 1))) == [("cuda-out-of-memory", None)]


def test_all_ranks_with_the_error_are_listed(triage_lines):
    [finding] = triage_lines(
        interleave(*(rank_traceback(rank, OOM) for rank in (1, 2, 3, 6)))
    ).findings
    assert finding.ranks == (1, 2, 3, 6)


def test_timeouts_identify_the_missing_rank(triage_lines):
    waiting = interleave(*map(watchdog, (0, 1, 2)))
    report = triage_lines("dist_world_size=4", waiting, torchrun(0, -6))
    assert blamed(report) == [("collective-timeout", 3)]
    assert "collective-on-some-ranks" in report.findings[0].rules
    # The launcher stopped the others before they could time out.
    assert blamed(triage_lines("dist_world_size=8", waiting)) == [("collective-timeout", None)]
    late = (
        "[rank5]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0 Rank 5] Received a "
        "dump signal due to a collective timeout. Last enqueued NCCL work: 69, last completed: 69."
    )
    assert blamed(triage_lines("dist_world_size=8", waiting, late)) == [("collective-timeout", 5)]
    [finding] = triage_lines(waiting, watchdog(3, kind="BROADCAST")).findings
    assert (finding.rank, "rank 3 in BROADCAST" in finding.message) == (3, True)
