"""Time `zdoctor estimate` on large jobs, against a process that imports torch and Transformers.

python benchmarks/estimate_speed.py
"""

import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from model_configs import write_config
from tabulate import tabulate

ESTIMATE = [str(Path(sys.executable).parent / "zdoctor"), "estimate", "--precision", "bf16"]
ESTIMATE += ["--sequence-length", "4096", "--activation-checkpointing"]


def measure(command, runs=3):
    """Return the median seconds, and the peak GB of the process together with its children."""
    times, peak = [], 0
    for _ in range(runs):
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = (process, *process.children())
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.02)
        times.append(time.perf_counter() - start)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed")
    return statistics.median(times), peak / 1e9


def main():
    baseline, _ = measure([sys.executable, "-c", "import torch, transformers"])
    print(f"import torch, transformers: {baseline:.1f} s")
    jobs = itertools.product(("llama-3.1-8b", "llama-3.1-70b"), ("fsdp2", "zero3"), ("8", "512"))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, strategy, gpus in jobs:
            model = write_config(Path(folder), name)
            flags = ["--model", str(model), "--strategy", strategy, "--gpus", gpus]
            seconds, size = measure(ESTIMATE + flags)
            rows.append((name, strategy, gpus, seconds, seconds / baseline, size))
    headers = ("model", "engine", "ranks", "s", "ratio (target: 3)", "GB (target: 2)")
    print(tabulate(rows, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
