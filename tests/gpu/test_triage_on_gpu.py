"""Triage of the logs of torchrun jobs that really fail in CUDA and NCCL, on one GPU."""

import os
import subprocess
import sys

import pytest
from job_logs import blamed
from support import write

import zdoctor

JOB = """
    import datetime, os, signal, sys, time
    import torch, torch.distributed as dist

    fault, rank = sys.argv[1], int(os.environ["RANK"])
    if fault != "two-ranks-on-one-gpu":
        # NCCL lets ranks share a GPU if they appear to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"host{rank}"
    torch.cuda.set_device(rank * 99 if fault == "no-such-gpu" else 0)
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=15))
    values = torch.ones(8, device="cuda")
    dist.all_reduce(values)
    print("step 1: loss", values.sum().item(), flush=True)
    if rank == 1:
        if fault == "out-of-memory":
            torch.empty(1 << 40, device="cuda")
        elif fault == "label-out-of-range":
            torch.nn.functional.cross_entropy(values[None], torch.tensor([8], device="cuda"))
        elif fault == "cpu-tensor":
            values = values.cpu()
        elif fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hangs":
            time.sleep(120)
    dist.all_reduce(values)
    print("step 2: loss", values.sum().item(), flush=True)
"""


@pytest.mark.parametrize(
    ("fault", "rule", "ranks"),
    [
        ("out-of-memory", "cuda-out-of-memory", {1}),
        ("label-out-of-range", "device-side-assert", {1}),
        ("two-ranks-on-one-gpu", "gpu-shared", {0, 1}),
        ("no-such-gpu", "no-such-gpu", {1}),
        ("cpu-tensor", "cpu-tensor-under-nccl", {1}),
        ("killed", "killed", {1}),
        ("hangs", "collective-timeout", {1}),
    ],
)
def test_the_first_error_and_its_rank_are_named(fault, rule, ranks, tmp_path):
    write(tmp_path, {"job.py": JOB})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    with open("job.log", "wb") as log:
        subprocess.run(
            [*torchrun, "--standalone", "--local-addr=127.0.0.1", "job.py", fault],
            env={**os.environ, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"},
            stdout=log,
            stderr=log,
            timeout=200,
        )
    assert blamed(zdoctor.triage("job.log")) in [[(rule, rank)] for rank in ranks]
