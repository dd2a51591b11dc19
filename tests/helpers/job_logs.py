"""Build logs in the wording of GPUs, SLURM and launchers that the tests cannot run."""

import json
import random

from support import ROOT

SCHEMA = json.loads((ROOT / "reports" / "triage.schema.json").read_text())
SITE = "/env/lib/python3.11/site-packages"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
CLOSED = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:91"
CRASH = b"""\
step 1: loss 4.0
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 3, in <module>
[rank1]: ValueError: sampler option is mutually exclusive with shuffle
"""


def traceback(error, prefix="", top="<module>", through=f"{SITE}/torch/nn/modules/linear.py"):
    """Return the lines of a traceback from the function `top`, through the file `through`."""
    lines = [
        "Traceback (most recent call last):",
        f'  File "/job/train.py", line 40, in {top}',
        "    loss = model(batch)",
        f'  File "{through}", line 125, in forward',
        '    raise KeyError("no error")',
        *error.split("\n"),
    ]
    return [prefix + line for line in lines]


def rank_traceback(rank, error, **options):
    """Return a traceback with the prefix that torch's excepthook adds."""
    return traceback(error, f"[rank{rank}]: ", **options)


def nccl_error(result, reason):
    """Return torch's message for an NCCL call that ended with `result`."""
    return (
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94, NCCL version 2.28.9\n"
        f"{result}: The call failed.\nLast error:\n{reason}"
    )


def steps(first, last):
    return [f"step {n}: loss {5 / (n + 1):.4f}" for n in range(first, last)]


def watchdog(rank, work=70, kind="ALLREDUCE"):
    """Return the lines that NCCL's watchdog prints when a collective times out."""
    head = f"[rank{rank}]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:616] "
    timeout = (
        f"[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={work}, "
        f"OpType={kind}, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600012 milliseconds."
    )
    group = f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
    return [
        head + timeout,
        f"{head}{group}Exception (either an error or timeout) detected by watchdog at work: {work}"
        f", last enqueued NCCL work: {work}, last completed NCCL work: {work - 1}.",
        f"{head}{group}Process group watchdog thread terminated with exception: {timeout}",
        "terminate called after throwing an instance of 'c10::DistBackendError'",
        f"  what():  {group}Process group watchdog thread terminated with exception: {timeout}",
    ]


def torchrun(rank, code, local_rank=None, host="gpu1"):
    """Return torchrun's report that `rank` was the first to fail, with exit code `code`."""
    local_rank = rank if local_rank is None else local_rank
    return [
        f"E0301 10:00:01.000 7 torch/distributed/elastic/multiprocessing/api.py:869] failed "
        f"(exitcode: {code}) local_rank: {local_rank} (pid: 9) of binary: /env/bin/python",
        *traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
        "Root Cause (first observed failure):",
        "[0]:",
        f"  host      : {host}",
        f"  rank      : {rank} (local_rank: {local_rank})",
        f"  exitcode  : {code} (pid: 9)",
        "  error_file: <N/A>",
    ]


def prefixed(prefix, lines):
    return [prefix + line for line in lines]


def interleave(*logs, seed=0):
    """Merge `logs` at random, keeping the order of each log's own lines."""
    turns = [index for index, log in enumerate(logs) for _ in log]
    random.Random(seed).shuffle(turns)
    readers = [iter(log) for log in logs]
    return [next(readers[turn]) for turn in turns]


def blamed(report):
    """Return each finding's rule, without "log/", and its rank."""
    return [(each.rule.removeprefix("log/"), each.rank) for each in report.findings]
