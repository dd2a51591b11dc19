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
# One config for each way in which a fix can go, and whether that way ends in a patch.
CONFIGS = {
    "two fixes": (".json", json.dumps({MICRO: "4", "zero_optimization": {"stge": 2}}), True),
    "a follow-up fix": (".json", json.dumps({MICRO: 4, "zero_optimisation": {"stge": 2}}), True),
    "a syntax error": (".yaml", "trainer:\n\tdevices: 2\n\tstrategy: ddp\n", True),
    "a skipped fix": (".json", json.dumps({MICRO: 4, "zero_optimization": {"stge": 7}}), False),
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


def measure(suffix, text, is_patched, count):
    """Return the CPU time of `--diff`, and of a plain check, on `count` copies of a config."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            Path(folder, f"config_{number}{suffix}").write_text(text)
        seconds, patch = cpu_seconds(folder, "--diff", "--unsafe-fixes")
        if patch.count("+++ ") != count * is_patched:
            sys.exit(f"the patch changes {patch.count('+++ ')} of {count} files")
        return seconds, cpu_seconds(folder)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=300, help="the smaller count (default: 300)")
    count = parser.parse_args().files
    for name, config in CONFIGS.items():
        (few, plain), (many, _) = (measure(*config, n) for n in (count, 4 * count))
        print(
            f"{name:<16} {count} files {few:.2f} s, {few / plain:.1f} plain checks; "
            f"4 times the files take {many / few:.1f} times as long (target 4)"
        )


if __name__ == "__main__":
    main()
