"""Measure the peak memory and speed of `zdoctor triage` on large logs.

The baseline is a Python process that only reads the same lines. Each log is generated in a
temporary folder, and ends in a crash that triage must find.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tabulate import tabulate

LIMIT_MB = 100
BASELINE = "import sys; print(sum('Error' in line for line in open(sys.argv[1], errors='replace')))"
CRASH = """
[rank0]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout
[rank5]: Traceback (most recent call last):
[rank5]:   File "/job/train.py", line 40, in <module>
[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
"""


def progress(n: int) -> str:
    loss = 2 + 1000 / (n + 200)
    return f"[rank{n % 8}]: 2026-03-01 10:00:00 INFO step {n // 8} loss {loss:.4f} lr 3.0e-04\n"


def progress_bar(n: int) -> str:
    return f"\r\x1b[32m 42%|████▏     | {n}/99999999 [10:00<20:00, 5.00it/s, loss=2.31]\x1b[0m"


def caught_errors(n: int) -> str:
    """Return log text where one line in seven is part of a unique traceback, from 4096 ranks."""
    if n % 24:
        return progress(n)
    name = f"{n:x}".translate(str.maketrans("0123456789", "ghijklmnop"))
    lines = (
        "Traceback (most recent call last):",
        '  File "/job/data.py", line 12, in load',
        "    return decode(path)",
        f"OSError: cannot decode {name}.flac",
    )
    return "".join(f"{n // 24 % 4096}: {line}\n" for line in lines)


SHAPES: dict[str, Callable[[int], str]] = {
    "progress lines": progress,
    "one progress bar": progress_bar,
    "one line, unbroken": lambda n: "x" * 4096,
    "caught errors": caught_errors,
}


def write(path: Path, piece: Callable[[int], str], size: int) -> None:
    with path.open("wb") as file:
        start = 0
        while file.tell() < size:
            file.write("".join(map(piece, range(start, start + 240))).encode())
            start += 240
        file.write(CRASH.encode())


def measure(*command: str | Path) -> tuple[float, float, bytes]:
    """Run `command`, and return its seconds, peak resident megabytes and output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    arguments = parser.parse_args()
    zdoctor, rows = Path(sys.executable).with_name("zdoctor"), []
    for name in arguments.shape or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "job.log")
            write(log, SHAPES[name], arguments.megabytes * 10**6)
            base_s, base_mb, _ = measure(sys.executable, "-c", BASELINE, log)
            seconds, peak_mb, output = measure(zdoctor, "triage", log, "--format", "json")
        finding = json.loads(output)["findings"][0]
        assert (finding["rule"], finding["rank"]) == ("log/cuda-out-of-memory", 5), finding
        rows.append((name, peak_mb, base_mb, seconds, base_s, seconds / base_s))
    headers = ("log", "peak MB", "baseline MB", "seconds", "baseline s", "time ratio")
    print(tabulate(rows, headers, floatfmt=".1f"))
    return int(any(row[1] >= LIMIT_MB for row in rows))


if __name__ == "__main__":
    sys.exit(main())
