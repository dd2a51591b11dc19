"""Tracebacks are reassembled when they are interleaved, chained, quoted or reformatted."""

import json

from job_logs import CLOSED, OOM, blamed, prefixed, rank_traceback, torchrun, traceback

DURING = ["", "During handling of the above exception, another exception occurred:", ""]


def test_ranks_that_write_to_the_same_line(triage_lines):
    name, message = "AssertionError", "Check batch related parameters."
    report = triage_lines(traceback(f"{name}{name}: : {message}{message}"))
    assert blamed(report) == [("batch-arithmetic", None)]
    first, *rest = rank_traceback(1, OOM)
    report = triage_lines(
        f"\r 5%|#| 5/100 [00:01<00:19, 5it/s]{first}",
        rest[:-1],
        rank_traceback(0, CLOSED)[0] + rest[-1],
    )
    assert blamed(report) == [("cuda-out-of-memory", 1)]


def test_chained_exceptions(triage_lines):
    cleanup = rank_traceback(1, "AttributeError: 'NoneType' object has no attribute 'close'")
    during = prefixed("[rank1]: ", DURING)
    assert blamed(triage_lines(rank_traceback(1, OOM), during, cleanup)) == [
        ("cuda-out-of-memory", 1)
    ]
    report = triage_lines(
        rank_traceback(1, CLOSED), during, cleanup, rank_traceback(0, "ValueError: bad")
    )
    assert (blamed(report), report.findings[0].error) == (
        [("unrecognised-error", 0)],
        "ValueError: bad",
    )
    [finding] = triage_lines(
        rank_traceback(1, "ImportError: no apex"), during, rank_traceback(1, "ValueError: bad")
    ).findings
    assert (finding.rule, finding.error) == ("log/unrecognised-error", "ValueError: bad")
    assert "ImportError: no apex" in finding.related[-1].message


def test_error_quoted_by_a_parent_process(triage_lines):
    spawn = traceback("torch.multiprocessing.spawn.ProcessRaisedException: ")
    quoted = ["", "-- Process 1 terminated with the following error:", *traceback(OOM, top="_wrap")]
    [finding] = triage_lines(spawn, quoted).findings
    assert (finding.rule, finding.local_rank) == ("log/cuda-out-of-memory", 1)

    first, *rest = traceback("KeyError: 'text'", top="wrapper")
    [finding] = triage_lines(
        torchrun(5, 1), f"  traceback : {first}", prefixed("  ", rest)
    ).findings
    assert (finding.error, finding.rank) == ("KeyError: 'text'", 5)

    ray = traceback("ray.exceptions.RayTaskError(KeyError): ray::Worker.run() (pid=7, ip=10.0.0.2)")
    assert triage_lines(ray, rest).findings[0].error == "KeyError: 'text'"


def test_rich_json_and_truncated_tracebacks(triage_lines):
    rich = ["╭── Traceback (most recent call last) ──╮", "│ /job/train.py:9 in <module> │", "╰──╯"]
    one_line = json.dumps({"level": "error", "text": "\n".join(traceback(OOM))})
    for log in ([*rich, OOM], one_line, traceback(OOM)[3:], OOM):
        assert blamed(triage_lines(log)) == [("cuda-out-of-memory", None)]
    [finding] = triage_lines(rank_traceback(4, "")[:3]).findings
    assert (finding.rank, "breaks off" in finding.error) == (4, True)
