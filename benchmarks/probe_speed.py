"""A whole ZeRO-2 probe on two CPU ranks, against an empty torchrun job that only imports.

With --healthy N, it instead runs N probes in a row, every other one with all cores kept busy, and
counts those that do not pass.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from zdoctor.model.job import STRATEGIES

ROUNDS = 5
ENVIRONMENT = {**os.environ, "DS_ACCELERATOR": "cpu"}


def probe(folder, *flags):
    return [sys.executable, "-m", "zdoctor", "probe", "--cpu", "2", "--log-dir", folder, *flags]


def seconds(command):
    started = time.perf_counter()
    subprocess.run(command, env=ENVIRONMENT, check=True, capture_output=True)
    return time.perf_counter() - started


def speed(folder):
    empty = Path(folder, "empty.py")
    empty.write_text("import torch, deepspeed\n")
    baseline = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    baseline += ["--master-addr", "127.0.0.1", str(empty)]
    ours = probe(folder, "--strategy", "zero2")
    pairs = [(seconds(ours), seconds(baseline)) for _ in range(ROUNDS)]
    probe_s, empty_s = map(statistics.median, zip(*pairs, strict=True))
    print(f"probe {probe_s:.1f} s, empty job {empty_s:.1f} s: {probe_s / empty_s:.2f} (target 2)")


def healthy(folder, count):
    failed = 0
    for number in range(count):
        spin = [sys.executable, "-c", "while True: pass"]
        busy = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0) if number % 2]
        flags = ["--strategy", STRATEGIES[number % len(STRATEGIES)]]
        try:
            done = subprocess.run(probe(folder, *flags), capture_output=True, text=True)
        finally:
            for process in busy:
                process.kill()
                process.wait()
        if done.returncode:
            failed += 1
            print(done.stdout)
    print(f"{failed} of {count} healthy probes did not pass (target 0)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, metavar="N")
    count = parser.parse_args().healthy
    with tempfile.TemporaryDirectory() as folder:
        healthy(folder, count) if count else speed(folder)


if __name__ == "__main__":
    main()
