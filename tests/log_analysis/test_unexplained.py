"""An error that triage cannot explain still fails, and a healthy job's log does not."""

import json

import pytest
from job_logs import OOM, blamed, rank_traceback, steps, traceback

from zdoctor.cli.main import main

SRUN = "srun: error: a message of a future release"
REFUSED = "srun: error: Unable to create step for job 7: Memory specification can not be satisfied"


def docker(lines):
    """Return `lines` as Docker stores them. Go escapes angle brackets."""
    records = (json.dumps({"log": f"{line}\n", "stream": "stderr"}) for line in lines)
    return [each.replace("<", "\\u003c").replace(">", "\\u003e") for each in records]


@pytest.fixture
def exit_code(write_log, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda lines: main(["triage", str(write_log("\n".join(lines).encode()))])


FAILED = {
    "srun's own error": [SRUN],
    "after training began": [*steps(0, 50), SRUN],
    "before the script's last words": [SRUN, "Finished at 10:00"],
    "once for each of many nodes": [SRUN] * 500,
    "a refused step": [REFUSED, "Training finished"],
    "slurmstepd's own error": ["slurmstepd: error: a message of a future release"],
    "a traceback in Docker's JSON": docker(traceback("Boom: of the user's own")),
    "a logged error": [*steps(0, 9), "2026-03-01 10:00:00 ERROR no shard is left"],
    "a logged error with a number": ["ERROR the upload gave up after 3.5 seconds"],
    "after a warning of NCCL": ["gpu1:7:7 [0] NCCL WARN Could not find NET", "OSError: no link"],
}
HEALTHY = {
    "an error rate": [*steps(0, 9), "Error rate: 3 %"],
    "an error as a metric": [*steps(0, 9), "MEAN ABSOLUTE ERROR: 0.031"],
    "an error on a split": [*steps(0, 9), "Error on test set: 4.2%"],
    "a count of errors": [*steps(0, 9), "ERROR: 0"],
    "a log level": ["LOG_LEVEL=ERROR", "Setting the log level to ERROR"],
    "a progress bar": [f" 4%| | {n}/99 [00:10<00:20, 5it/s, error=0.2]" for n in range(99)],
    "srun's error before training": [SRUN, *steps(0, 9)],
    "a step that started the second time": [REFUSED, *steps(0, 9)],
    "a container that was not there": [
        "Error response from daemon: No such container",
        *steps(0, 9),
    ],
    "a step that had to wait": ["srun: Job 7 step creation temporarily disabled, retrying"],
    "a notice of SLURM": ["slurmstepd: error: Unable to create TMPDIR [/x]: Permission denied"],
    "an error after training": [*steps(0, 9), "Training done", "wandb: ERROR cannot upload"],
    "NCCL doing without": ["gpu1:7:7 [0] NCCL INFO Call to ibv_open_device failed"],
    "a caught error in Docker's JSON": docker([*traceback("OSError: x", top="load"), *steps(0, 9)]),
}


@pytest.mark.parametrize("lines", FAILED.values(), ids=FAILED)
def test_a_failure_exits_with_1(exit_code, lines):
    assert exit_code(lines) == 1


@pytest.mark.parametrize("lines", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_job_exits_with_0(exit_code, lines):
    assert exit_code(lines) == 0


def test_docker_json_gives_the_finding_of_the_plain_log(triage_lines):
    lines = [*steps(0, 9), *rank_traceback(2, OOM)]
    plain = triage_lines(lines)
    assert blamed(plain) == [("cuda-out-of-memory", 2)]
    assert triage_lines(docker(lines)).findings == plain.findings


def test_a_ranks_own_error_comes_before_sruns(triage_lines):
    report = triage_lines(rank_traceback(2, OOM), "srun: Job step aborted: Waiting", SRUN)
    assert blamed(report) == [("cuda-out-of-memory", 2)]
