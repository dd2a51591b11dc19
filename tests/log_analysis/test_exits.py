"""Processes that die without a traceback, as launchers, SLURM and the shell report them."""

import pytest
from job_logs import CLOSED, OOM, blamed, rank_traceback, steps, torchrun, traceback, watchdog

STEP = "slurmstepd: error: *** STEP 7.0 ON gpu1 CANCELLED AT 2026-03-01T10:00:00"
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."
SIGNALLED = traceback(
    "torch.distributed.elastic.multiprocessing.api.SignalException: got signal: 15"
)
DEEPSPEED = (
    "[ERROR] [launch.py:321:sigkill_handler] ['t.py', '--local_rank=7'] exits with return code = "
)


@pytest.mark.parametrize(
    ("lines", "rule", "rank"),
    [
        ([*watchdog(0), *torchrun(1, -9)], "killed", 1),
        (
            [*torchrun(1, -9), OOM_KILL, "srun: error: gpu1: task 0: Out Of Memory"],
            "host-out-of-memory",
            1,
        ),
        (
            [OOM_KILL, "srun: error: gpu1: task 3: Out Of Memory", f"{STEP} ***"],
            "host-out-of-memory",
            3,
        ),
        (["srun: error: gpu1: task 3: Segmentation fault (core dumped)"], "segmentation-fault", 3),
        (
            traceback("ProcessExitedException: process 1 terminated with signal SIGKILL"),
            "killed",
            None,
        ),
        (["during training, rank 1 died of signal 9 (Killed) (log: rank1.log)"], "killed", 1),
        (
            ["during training, rank 1 raised MemoryError: x (log: rank1.log)"],
            "host-out-of-memory",
            1,
        ),
        (torchrun(2, -7), "bus-error", 2),
        (torchrun(2, -6), "aborted", 2),
        ([DEEPSPEED + "-11"], "segmentation-fault", None),
        ([DEEPSPEED + "1"], "rank-failed", None),
        ([*rank_traceback(0, CLOSED), *torchrun(1, 3)], "rank-failed", 1),
        (["/var/spool/slurm_script: line 9:  8156 Killed   python train.py"], "killed", None),
        (
            [
                "mpirun noticed that process rank 3 with PID 0 on node gpu1 "
                "exited on signal 9 (Killed)."
            ],
            "killed",
            3,
        ),
        (
            [f"{STEP} DUE TO TIME LIMIT ***", *SIGNALLED, "srun: error: gpu1: task 0: Killed"],
            "time-limit",
            None,
        ),
        (
            [*SIGNALLED, *rank_traceback(1, CLOSED), f"{STEP} DUE TO PREEMPTION ***"],
            "preempted",
            None,
        ),
        (
            [f"{STEP} ***", *SIGNALLED, *rank_traceback(1, "ValueError: closed file")],
            "stopped",
            None,
        ),
        ([*rank_traceback(2, OOM), f"{STEP} DUE TO TIME LIMIT ***"], "cuda-out-of-memory", 2),
        ([*watchdog(1), f"{STEP} DUE TO TIME LIMIT ***"], "collective-timeout", 0),
        ([*watchdog(0), *watchdog(1), *torchrun(1, -9)], "collective-timeout", None),
        (["[rank1]: ERROR no shard for this rank", *torchrun(1, 1)], "unrecognised-error", 1),
    ],
)
def test_exits_without_a_traceback(triage_lines, lines, rule, rank):
    assert blamed(triage_lines(steps(0, 20), lines)) == [(rule, rank)]
