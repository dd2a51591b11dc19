"""Triage of the output of real torchrun and deepspeed jobs on CPU ranks."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from job_logs import SCHEMA
from support import ZDOCTOR, write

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
def test_launcher_output_piped_to_triage(launcher, rank, fault, rule, tmp_path):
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
