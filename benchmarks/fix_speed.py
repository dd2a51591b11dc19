"""Show that `zdoctor check --diff` takes time in proportion to the number of files.

python benchmarks/fix_speed.py [--files N]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

MICRO = "train_micro_batch_size_per_gpu"
THREE_FILES = Path(__file__).parent / "three-files"


def config(**keys):
    return {"ds.json": json.dumps({MICRO: 4, **keys})}


# The files of one setup for each way in which a fix can go, and whether that way ends in a patch.
SETUPS = {
    "two fixes": (config(**{MICRO: "4"}, zero_optimization={"stge": 2}), True),
    "a follow-up fix": (config(zero_optimisation={"stge": 2}), True),
    "a syntax error": ({"fit.yaml": "trainer:\n\tdevices: 2\n\tstrategy: ddp\n"}, True),
    "a skipped fix": (config(zero_optimization={"stge": 7}), False),
    "whole jobs": ({file.name: file.read_text() for file in THREE_FILES.glob("*.*")}, True),
}


def cpu_seconds(folder, *flags):
    """Return the CPU time of one check, and what it printed."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "zdoctor", "check", ".", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def measure(files, is_patched, total):
    """Return the CPU time of `--diff`, and of a plain check, on `total` files."""
    count = total // len(files)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            Path(folder, str(number)).mkdir()
            for name, text in files.items():
                Path(folder, str(number), name).write_text(text)
        seconds, patch = cpu_seconds(folder, "--diff", "--unsafe-fixes")
        if patch.count("+++ ") != count * is_patched:
            sys.exit(f"the patch changes {patch.count('+++ ')} of {count} files")
        return seconds, cpu_seconds(folder)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=300, help="the smaller count (default: 300)")
    count = parser.parse_args().files
    for name, setup in SETUPS.items():
        (few, plain), (many, _) = (measure(*setup, n) for n in (count, 4 * count))
        print(
            f"{name:<16} {count} files {few:.2f} s, {few / plain:.1f} plain checks; "
            f"4 times the files take {many / few:.1f} times as long (target 4)"
        )


if __name__ == "__main__":
    main()
