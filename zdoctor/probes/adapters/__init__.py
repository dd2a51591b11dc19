"""A probe's tasks under Lightning's or Transformers' own Trainer. They send the usual events."""

from __future__ import annotations

import traceback
from importlib import import_module
from pathlib import Path

from zdoctor.instrument import cpu_patches
from zdoctor.instrument.world import World
from zdoctor.instrument.write_guard import Confined
from zdoctor.launch.events import emit
from zdoctor.model.train_config import Job, zero_stage
from zdoctor.model.trainer_spec import Stack
from zdoctor.probes.adapters.base import Drive, checkpoint_in
from zdoctor.probes.adapters.callbacks import UsersCallbacks
from zdoctor.probes.adapters.consolidate import merged_weights
from zdoctor.probes.worker import runs
from zdoctor.train.engines.base import Unsupported
from zdoctor.train.user_code import Code


def train(job: Job, code: Code, world: World, output: Path, steps: range, stack: Stack) -> None:
    made = UsersCallbacks(stack, output).make_all()
    try:
        _fit(Drive(job, code, world, output, steps, stack, made))
    except Confined as error:
        raise Unsupported(f"a callback had to be stopped, since {error}") from error


def rehearse(job: Job, code: Code, world: World, output: Path, steps: range, stack: Stack) -> None:
    """In one plain process, finds the callbacks that cannot work with the probe's model."""
    callbacks = UsersCallbacks(stack, output)
    while True:
        emit("attempt")
        made = callbacks.make_those_that_can_be()
        try:
            return _fit(Drive(job, code, world, output, steps, stack, made))
        except Exception as error:
            traceback.print_exc()
            if not callbacks.excuse(error):
                raise


def reopen(job: Job, code: Code, world: World, output: Path, steps: range, stack: Stack) -> None:
    emit("phase", name="merging")
    # Their classes must be there before a checkpoint that holds one is read.
    made = UsersCallbacks(stack, output).make_all()
    savers = (getattr(each, "on_save_checkpoint", None) for each in made)
    if any(hook and not hook.__qualname__.startswith("Callback.") for hook in savers):
        # As one that averages the weights does, it may save others than those in training.
        emit("weights-may-differ")
    weights = merged_weights(checkpoint_in(output, steps.start - 1), output)
    runs.report_merged(job, code, runs.shares(job, code, world, steps.start)[-1], weights)
    # Neither framework resumes ZeRO's shards on another number of ranks.
    if zero_stage(job.strategy) is None:
        _fit(Drive(job, code, world, output, steps, stack, made))


def _fit(drive: Drive) -> None:
    if zero_stage(drive.job.strategy) is not None:
        import_module("zdoctor.train.engines.zero").require_precision(drive.job, drive.world)
    if drive.world.device.type == "cpu":
        cpu_patches.lift_gpu_checks(drive.job, drive.stack)
    import_module(f"{__name__}.{drive.stack.framework}").fit(drive)
