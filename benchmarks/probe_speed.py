"""Time a ZeRO-2 probe on two CPU ranks against a torchrun job that only imports the frameworks.

With --gpus N, time the default probe on N GPUs against the same empty job, and print the probe's
GPU memory. With --healthy N, count false alarms: run N probes that should pass, every second one
with all cores under load, and report how many do not.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from zdoctor.model.train_config import STRATEGIES

ROUNDS = 5
ENVIRONMENT = {**os.environ, "DS_ACCELERATOR": "cpu"}


def probe(folder, *flags):
    return [sys.executable, "-m", "zdoctor", "probe", "--cpu", "2", "--log-dir", folder, *flags]


def seconds(command):
    started = time.perf_counter()
    subprocess.run(command, env=ENVIRONMENT, check=True, capture_output=True)
    return time.perf_counter() - started


def empty_job(folder, ranks):
    empty = Path(folder, "empty.py")
    empty.write_text("import torch, deepspeed\n")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    return [*launcher, "--master-addr", "127.0.0.1", str(empty)]


def speed(folder):
    baseline = empty_job(folder, 2)
    ours = probe(folder, "--strategy", "zero2")
    pairs = [(seconds(ours), seconds(baseline)) for _ in range(ROUNDS)]
    probe_s, empty_s = map(statistics.median, zip(*pairs, strict=True))
    print(f"probe {probe_s:.1f} s, empty job {empty_s:.1f} s: {probe_s / empty_s:.2f} (target 2)")


def on_gpus(folder, count):
    del ENVIRONMENT["DS_ACCELERATOR"]
    report = Path(folder, "report.json")
    ours = [sys.executable, "-m", "zdoctor", "probe", "--gpus", str(count), "--log-dir", folder]
    ours += ["--format", "json", "--output", str(report)]
    # Run the empty job once to warm the disk cache for both measurements.
    seconds(empty_job(folder, count))
    probe_s, empty_s = seconds(ours), seconds(empty_job(folder, count))
    result = json.loads(report.read_text())
    print(
        f"{result['hardware']}: probe {probe_s:.1f} s (target 40), {probe_s / empty_s:.2f} times "
        f"the empty job; {result['peak_gpu_bytes'] >> 20} MiB reserved (target 500)"
    )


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
    parser.add_argument("--gpus", type=int, metavar="N")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.healthy:
            healthy(folder, options.healthy)
        elif options.gpus:
            on_gpus(folder, options.gpus)
        else:
            speed(folder)


if __name__ == "__main__":
    main()
