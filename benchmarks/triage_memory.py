"""Measure the peak memory and speed of `zdoctor triage` on large logs of many shapes.

Each log is generated in a temporary folder, and has a crash that triage must find: at its end, or
with --crash-at somewhere before. Each time is the least CPU time of three runs, and is compared
with that of the plain log.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from base64 import b64encode
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

from tabulate import tabulate

LIMIT_MB, LIMIT_RATIO, RUNS = 100, 5, 3
PLAIN = "progress lines"
CRASH = """
[rank0]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout
[rank5]: Traceback (most recent call last):
[rank5]:   File "/job/train.py", line 40, in <module>
[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
"""
NO_DIGITS = str.maketrans("0123456789", "ghijklmnop")
# Python's manual, in which "error" and "exception" are frequent.
WORDS = " ".join(topics.values()).split()


def progress(n: int) -> str:
    loss = 2 + 1000 / (n + 200)
    return f"[rank{n % 8}]: 2026-03-01 10:00:00 INFO step {n // 8} loss {loss:.4f} lr 3.0e-04\n"


def progress_bar(n: int, metric: str = "loss") -> str:
    return f"\r\x1b[32m 42%|████▏     | {n}/99999999 [10:00<20:00, 5.00it/s, {metric}=2.31]\x1b[0m"


def name(n: int) -> str:
    """Return a word that no other `n` has."""
    return f"{n:x}".translate(NO_DIGITS)


def traceback(n: int) -> str:
    """Return a caught traceback that names a file of its own, from one of 4096 ranks."""
    lines = (
        "Traceback (most recent call last):",
        '  File "/job/data.py", line 12, in load',
        "    return decode(path)",
        f"OSError: cannot decode {name(n)}.flac",
    )
    return "".join(f"{n % 4096}: {line}\n" for line in lines)


def caught_errors(n: int) -> str:
    return progress(n) if n % 24 else traceback(n // 24)


def overflows(n: int) -> str:
    skip = "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 2, reducing to 1\n"
    return skip + progress(8 * n)


def hang(n: int) -> str:
    """Return the report of NCCL's watchdog on one of 4096 ranks, with its C++ stack."""
    head = f"[rank{n % 4096}]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank {n % 4096}] "
    frames = (f"frame #{at}: c10d::run() + 0x{n * at:x} (libtorch_cuda.so)\n" for at in range(20))
    return (
        f"{head}Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=BARRIER)\n"
        f"{head}Timeout at NCCL work: 7, last enqueued NCCL work: 7\n{''.join(frames)}"
    )


def lost_peer(n: int) -> str:
    lines = (
        "Traceback (most recent call last):",
        *['  File "/env/site-packages/torch/nn/module.py", line 1751, in _call', "    run()"] * 20,
        "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:91",
    )
    return "".join(f"[rank{n % 4096}]: {line}\n" for line in lines)


def samples(n: int) -> str:
    return " ".join(random.choices(WORDS, k=12)) + "\n"


def docker(text: str) -> str:
    records = ({"log": line, "stream": "stderr"} for line in text.splitlines(keepends=True))
    return "".join(f"{json.dumps(record)}\n" for record in records)


SHAPES: dict[str, Callable[[int], str]] = {
    PLAIN: progress,
    "one progress bar": progress_bar,
    'a progress bar with "error"': lambda n: progress_bar(n, "error_rate"),
    "one line, unbroken": lambda n: "x" * 4096,
    "blank lines": lambda n: "\n" * 100,
    "random letters": lambda n: f"{b64encode(random.randbytes(90)).decode()}\n",
    "generated text, no line twice": samples,
    "a warning every 50 lines": lambda n: progress(n) if n % 50 else "WARNING slow read\n",
    "an overflow in every step": overflows,
    "NCCL warnings only": lambda n: f"gpu{n % 64}:7:7 [0] NCCL WARN NET/IB : Got async event\n",
    "logged errors, no line twice": lambda n: f"ERROR cannot read {name(n)}.jpg, skipping\n",
    "caught errors": caught_errors,
    "tracebacks only": traceback,
    "timeouts on 4096 ranks": hang,
    "a lost peer on 4096 ranks": lost_peer,
    "caught errors in Docker's JSON": lambda n: docker(caught_errors(n)),
}


def write(path: Path, piece: Callable[[int], str], size: int, crash_at: float) -> None:
    with path.open("wb") as file:
        start = 0
        for until, ending in ((size * crash_at, CRASH), (size, "")):
            while file.tell() < until:
                file.write("".join(map(piece, range(start, start + 240))).encode())
                start += 240
            file.write(ending.encode())


def measure(*command: str | Path) -> tuple[float, float, bytes]:
    """Run `command`, and return its CPU seconds, peak resident megabytes and output."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=50)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    parser.add_argument("--crash-at", type=float, default=1, help="a share of the log (default: 1)")
    arguments = parser.parse_args()
    random.seed(0)
    zdoctor, measured = Path(sys.executable).with_name("zdoctor"), {}
    for shape in dict.fromkeys([PLAIN, *(arguments.shape or SHAPES)]):
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "job.log")
            write(log, SHAPES[shape], arguments.megabytes * 10**6, arguments.crash_at)
            runs = (measure(zdoctor, "triage", log, "--format", "json") for _ in range(RUNS))
            seconds, peak_mb, output = min(runs)
        finding = json.loads(output)["findings"][0]
        assert (finding["rule"], finding["rank"]) == ("log/cuda-out-of-memory", 5), (shape, finding)
        measured[shape] = peak_mb, seconds
    rows = [(shape, mb, s, s / measured[PLAIN][1]) for shape, (mb, s) in measured.items()]
    print(tabulate(rows, ("log", "peak MB", "CPU seconds", "relative to plain"), floatfmt=".2f"))
    return int(any(mb >= LIMIT_MB or ratio > LIMIT_RATIO for _, mb, _, ratio in rows))


if __name__ == "__main__":
    sys.exit(main())
