"""Kill a training run at random moments, and count the checkpoints that it loses.

    python benchmarks/kills.py [--kills 200] [--seed 0]

The run saves at every step, so most kills hit a save. Each start picks a strategy at random, and
whether to save in the background. The baseline is a plain loop that is never interrupted.
"""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from zdoctor.frontends.trainer_config.config import load_config
from zdoctor.model.train_config import STRATEGIES


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
    killing = import_module("killing")
    with tempfile.TemporaryDirectory() as folder:
        losses, lost = killing.survive(Path(folder), arguments.kills, STRATEGIES, arguments.seed)
    job = load_config(killing.TINY_GPT, killing.SETTINGS)
    expected = import_module("training").bare_loop(job, len(losses))
    gap = max(abs(ours - plain) for ours, plain in zip(losses, expected, strict=True))
    print(f"{arguments.kills} kills in {len(losses)} steps: {lost} checkpoints lost.")
    print(f"The loss differs from the plain loop's by at most {gap:.0e}.")
    sys.exit(bool(lost or gap > 1e-4))


if __name__ == "__main__":
    main()
