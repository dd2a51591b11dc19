"""Measure the trainer's peak memory per rank, as a ratio to DDP on one rank.

On CPU ranks this is the peak resident size, minus the memory used by imports. With --gpus, it is
the peak that torch allocated on the GPU. "set-up" is the peak before the first step, and "run" is
the peak after training and saving a checkpoint. Each figure is the maximum over the ranks.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import torch

import zdoctor
from zdoctor.environment import devices
from zdoctor.launch.events import emit
from zdoctor.model.train_config import DataSettings, ModelSettings, TrainConfig
from zdoctor.train import launcher
from zdoctor.train.checkpoint.run_dir import RunDir

# 76 million parameters and a tiny context, so parameters and optimizer state dominate the memory.
MODEL = ModelSettings(24, 512, 4, 8)


class Peak(zdoctor.Callback):
    """Reports how far this rank's peak memory has grown at the start and the end of training."""

    def __init__(self):
        self.before = self.peak()

    def peak(self):
        if torch.cuda.is_available():
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def on_start(self, run):
        emit("set-up", size=self.peak() - self.before)

    def on_end(self, run):
        emit("run", size=self.peak() - self.before)


def measure(supervisor, strategy, chosen):
    """Return the peak bytes of set-up and of the whole run, each the maximum over the ranks."""
    job = TrainConfig(
        strategy,
        model=MODEL,
        data=DataSettings(None, chosen.count, 1),
        callbacks={"peak_memory:Peak": {}},
    )
    with tempfile.TemporaryDirectory() as output:
        folder = RunDir(Path(output))
        outcome = launcher.run_training(
            supervisor, strategy, job, chosen, folder, range(1, 3), save_last=True, on_event=id
        )
    if outcome.failure:
        raise SystemExit(outcome.logs[0].read_text()[-3000:])
    return [max(event["size"] for event in outcome.of_kind(kind)) for kind in ("set-up", "run")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int)
    gpus = parser.parse_args().gpus
    counts = [count for count in (1, 2, 4, 8) if count <= (gpus or 4)]
    sets = [
        devices.choose(count, None) if gpus else devices.choose(None, count) for count in counts
    ]
    with (
        tempfile.TemporaryDirectory() as logs,
        launcher.new_supervisor(sets[-1], Path(logs), ["zero3"]) as supervisor,
    ):
        base = measure(supervisor, "ddp", sets[0])
        print(f"DDP on one rank: {base[0] >> 20} MiB in set-up, {base[1] >> 20} MiB in the run")
        print(f"{'set-up, run':<13}" + "".join(f"{f'on {count}':<13}" for count in counts))
        for strategy in ("fsdp1", "fsdp2", "zero3"):
            peaks = (measure(supervisor, strategy, chosen) for chosen in sets)
            cells = (f"{set_up / base[0]:.2f}, {run / base[1]:.2f}" for set_up, run in peaks)
            print(f"{strategy:<13}" + "".join(f"{cell:<13}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
