"""Compare tiny-gpt.yaml's losses under each strategy and rank count with a single process."""

import tempfile
from dataclasses import replace
from pathlib import Path

from zdoctor.environment import devices
from zdoctor.frontends.trainer_config.config import load_config
from zdoctor.model.train_config import STRATEGIES, UNSHARDED
from zdoctor.train import launcher
from zdoctor.train.checkpoint.run_dir import RunDir

JOB = load_config(str(Path(__file__).parent.parent / "examples" / "tiny-gpt.yaml"))
EARLY = 30


def train(supervisor, route):
    """Return the losses of one run that resumes under each (strategy, ranks) pair of `route`.

    The steps are split equally among the pairs.
    """
    folder, losses = RunDir(Path(tempfile.mkdtemp(dir=supervisor.log_dir))), []
    for leg, (strategy, ranks) in enumerate(route, 1):
        job, cpus = replace(JOB, strategy=strategy), devices.choose(None, ranks)
        steps = range(len(losses) + 1, JOB.steps * leg // len(route) + 1)
        outcome = launcher.run_training(
            supervisor, strategy, job, cpus, folder, steps, save_last=True, on_event=lambda _: None
        )
        if outcome.failure:
            raise SystemExit(outcome.failure.detail)
        losses += launcher.step_losses(outcome).values()
    return losses


def main():
    routes = {f"{s} on {n}": [(s, n)] for s in STRATEGIES for n in (1, 2, 4)}
    routes["switching"] = [*zip(STRATEGIES[::-1] * 2, (2, 4, 1) * 5, strict=False)]
    with (
        tempfile.TemporaryDirectory() as logs,
        launcher.new_supervisor(devices.choose(None, 4), Path(logs), STRATEGIES) as supervisor,
    ):
        reference = train(supervisor, [(UNSHARDED, 1)])
        print(f"{'largest gap':<14}{EARLY} steps (target 1e-4)  {JOB.steps} steps (target 1e-3)")
        for name, route in routes.items():
            gaps = [abs(a - b) for a, b in zip(train(supervisor, route), reference, strict=True)]
            print(f"{name:<14}{max(gaps[:EARLY]):<24.1e}{max(gaps):.1e}", flush=True)


if __name__ == "__main__":
    main()
