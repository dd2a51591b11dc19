"""Time `zdoctor check`, including process start-up, against `ds_report` on the same machine.

python benchmarks/check_speed.py [--corpus FOLDER]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETUP = Path(__file__).parent / "three-files"
BIN = Path(sys.executable).parent
CHECK = [str(BIN / "zdoctor"), "check", "."]


def measure(command, folder, runs):
    """Return the median wall time of `command` in seconds, and its peak memory in MB."""
    times, peaks = [], []
    # The first run warms the disk cache, so its time is not counted.
    for _ in range(runs + 1):
        start = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        times.append(time.perf_counter() - start)
        peaks.append(usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))
        if os.waitstatus_to_exitcode(status) not in (0, 1):
            sys.exit(f"{' '.join(command)} failed in {folder}")
    return statistics.median(times[1:]), max(peaks)


def copies(count):
    """Return the seconds that it takes to check a folder of `count` independent setups."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            shutil.copytree(SETUP, Path(folder, str(number)))
        return measure(CHECK, folder, runs=3)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--corpus", type=Path, help="a folder of real configs to check in a single run"
    )
    corpus = parser.parse_args().corpus

    baseline, _ = measure([str(BIN / "ds_report")], SETUP, runs=3)
    seconds, megabytes = measure(CHECK, SETUP, runs=21)
    print(f"ds_report    {baseline:.2f} s")
    print(f"three files  {seconds:.3f} s, {baseline / seconds:.0f} times faster (target 25)")
    print(f"             {megabytes:.0f} MB (target 60)")
    few, many = copies(30), copies(300)
    print(f"90 files     {few:.2f} s")
    print(f"900 files    {many:.2f} s, {many / few:.1f} times as long (target 10)")
    if corpus:
        seconds, _ = measure(CHECK, corpus, runs=3)
        files = sum(path.is_file() for path in corpus.rglob("*"))
        print(f"{files} configs  {seconds:.2f} s, {seconds / baseline:.2f} of ds_report's time")


if __name__ == "__main__":
    main()
