"""The entry point of each rank, and its tasks: train, evaluate and predict."""

import contextlib
import json
import os
import pickle
import signal
import time
import uuid
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from zdoctor.instrument.world import World
from zdoctor.launch import storage
from zdoctor.launch.events import emit
from zdoctor.launch.streams import guard_standard_streams
from zdoctor.model.callback import Run
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train import evaluation, prediction, signals
from zdoctor.train.callbacks import CallbackList
from zdoctor.train.checkpoint.manager import Checkpointer, start_engine
from zdoctor.train.checkpoint.run_dir import RunDir, open_checkpoint
from zdoctor.train.data import LoaderFactory
from zdoctor.train.engines.base import Engine, Unsupported
from zdoctor.train.loop import TrainingLoop
from zdoctor.train.metrics import MetricsLogger
from zdoctor.train.models import Model
from zdoctor.train.trackers import Trackers
from zdoctor.train.user_code import UserCode


def main(
    task: str, settings: dict[str, Any], device_kind: str, rendezvous: str | None, payload: str
) -> None:
    """Join the process group, run `task`, and report the outcome as events.

    `task` is the name of a function in this module, or a "module:function". `payload` is the path
    of the launcher's own pickle of the user's code and the task's arguments.
    """
    emit("phase", name="rendezvous")
    world = World.join(device_kind, rendezvous)
    emit("phase", name="set-up")
    try:
        code, arguments = pickle.loads(Path(payload).read_bytes())
        if rendezvous == "env://":
            # Under torchrun or srun, each rank has its own supervisor. Any of them may report a
            # usage error, and only rank 0's knows the task's real arguments.
            # That goes for the settings too, some of which it has derived from the data.
            everything = world.collect((arguments, settings))
            for rank_arguments, _ in everything:
                if "usage_error" in rank_arguments:
                    raise UsageError(rank_arguments["usage_error"])
            arguments, settings = everything[0]
        module, _, name = task.rpartition(":")
        getattr(import_module(module or __name__), name)(
            TrainConfig.from_dict(settings), code, world, **arguments
        )
    except Unsupported as reason:
        emit("unsupported", message=str(reason))
        raise
    except UsageError as error:
        emit("usage-error", message=str(error))
        raise
    if world.device.type == "cuda":
        emit("memory", bytes=torch.cuda.max_memory_reserved())
    emit("phase", name="shutdown")
    world.leave()


def train(
    config: TrainConfig, code: UserCode, world: World, output: Path, steps: range, save_last: bool
) -> None:
    """Train `steps` on this rank. With `save_last`, also save at the end and on SIGTERM."""
    if not steps:
        return
    guard_standard_streams(both_are_logs=True)
    signals.shield_forks()
    loop = build_loop(config, code, world, output, steps)
    if save_last:
        signal.signal(signal.SIGTERM, lambda *_: setattr(loop, "sigterm_received", True))
    with contextlib.closing(loop.metrics_logger), contextlib.closing(loop.loader):
        try:
            reason = loop.train(steps, save_last)
        finally:
            # An error in training must not cost the checkpoint that is being written.
            with contextlib.suppress(Exception):
                loop.checkpointer.wait()
    emit("ended", step=loop.run.step, reason=reason)


def build_loop(
    config: TrainConfig, code: UserCode, world: World, output: Path, steps: range
) -> TrainingLoop:
    """Build the training loop for `steps`.

    If the first step is not 1, all state is restored from the checkpoint of the step before it.
    """
    folder, completed_steps = RunDir(output), steps.start - 1
    _require_shared_storage(output, world)
    checkpoint = folder.checkpoint(completed_steps) if completed_steps else None
    callbacks = CallbackList.from_config(config, code)
    data = LoaderFactory(config, code, world, folder.data)
    loader = data.training()
    validation = data.validation() if config.validation.has_data else None
    model, engine = start_engine(config, code, world, checkpoint)
    if config.validation.path or not config.data.factory:
        data.tokenizer.require_matching_vocabulary(model.network)
    if config.data.packing:
        evaluation.require_separate_samples(engine, model, world, config.precision)
    if config.zdoctor > 1:
        emit("note", message=model.layout.summary())
    if validation:
        # Otherwise bad validation data would fail mid-run, before that step's checkpoint is saved.
        evaluation.smoke_test_validation(engine, model, validation, world)

    checkpointer = Checkpointer(
        config, world, folder, model, engine, loader, data.tokenizer, callbacks
    )
    for note in checkpointer.restore(checkpoint):
        emit("note", message=note)
    trackers = Trackers(config, folder, steps.start) if world.rank == 0 else None
    metrics_logger = MetricsLogger(world, folder, trackers)
    run = Run(world.rank, world.size, output, model.network, completed_steps)
    return TrainingLoop(
        config,
        world,
        engine,
        loader,
        validation,
        callbacks,
        checkpointer,
        metrics_logger,
        run,
    )


def evaluate(config: TrainConfig, code: UserCode, world: World, checkpoint: Path) -> None:
    """Compute a checkpoint's loss on the validation data, and emit it as a "score" event."""
    loader = LoaderFactory(config, code, world).validation()
    model, engine = _load_for_inference(config, code, world, checkpoint)
    emit("phase", name="evaluating")
    emit("score", **evaluation.evaluate(engine, model, loader, world)._asdict())


def predict(
    config: TrainConfig,
    code: UserCode,
    world: World,
    checkpoint: Path,
    prompts: list[str] | Path | None,
    max_new_tokens: int,
    output: Path,
) -> None:
    """Write the prompts' completions, or the outputs for the validation data, as JSON Lines."""
    data = LoaderFactory(config, code, world)
    model, engine = _load_for_inference(config, code, world, checkpoint)
    emit("phase", name="predicting")
    if prompts is None:
        rows = prediction.outputs(engine, data.validation(), world)
    else:
        texts = (
            prediction.read_prompts(prompts, config, data.tokenizer)
            if isinstance(prompts, Path)
            else iter(prompts)
        )
        rows = prediction.completions(engine, texts, config, data.tokenizer, world, max_new_tokens)
    with (
        evaluation.eval_mode(model, world),
        open(output if world.rank == 0 else os.devnull, "w") as file,
    ):
        for row in rows:
            print(json.dumps(row), file=file)


def _load_for_inference(
    config: TrainConfig, code: UserCode, world: World, path: Path
) -> tuple[Model, Engine]:
    checkpoint = open_checkpoint(path)
    emit("loaded", step=checkpoint.step)
    return start_engine(config, code, world, checkpoint, for_training=False)


def _require_shared_storage(output: Path, world: World) -> None:
    """Raise unless all ranks see `output`: each writes a shard, and rank 0 must find them all."""
    for rank in ranks_without_access(output, world):
        raise UsageError(
            f"rank {rank} cannot see the files that rank 0 writes to {output}; "
            "the output folder must be on storage that all nodes share."
        )


def ranks_without_access(folder: Path, world: World) -> list[int]:
    """Return the ranks that cannot see a file which rank 0 creates in `folder`."""
    marker = folder / world.collect(f".{uuid.uuid4().hex}")[0]
    if world.rank == 0:
        marker.touch()
    world.barrier()
    deadline = time.monotonic() + storage.cache_seconds(folder)
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    [found_marker] = world.gather(marker.exists())
    if world.rank == 0:
        marker.unlink()
    return [rank for rank, found in enumerate(found_marker) if not found]
