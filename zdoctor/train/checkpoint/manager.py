"""Saves and restores a whole run: the engine's state, and the state of each rank."""

from __future__ import annotations

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from zdoctor.instrument import randomness
from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig, zero_stage
from zdoctor.train import engines, models
from zdoctor.train.callbacks import CallbackList
from zdoctor.train.checkpoint.layout import ModelLayout
from zdoctor.train.checkpoint.rank_files import rank_state, write_rank_state
from zdoctor.train.checkpoint.readers import open_state
from zdoctor.train.checkpoint.run_dir import ADAPTER, PRETRAINED, Checkpoint, RunDir
from zdoctor.train.data.loader import BatchLoader
from zdoctor.train.data.tokens import Tokenizer
from zdoctor.train.engines.base import Engine
from zdoctor.train.engines.zero_config import deepspeed_config
from zdoctor.train.models import Model
from zdoctor.train.user_code import UserCode


def start_engine(
    config: TrainConfig,
    code: UserCode,
    world: World,
    checkpoint: Checkpoint | None,
    for_training: bool = True,
) -> tuple[Model, Engine]:
    """Build the model and its engine, and load `checkpoint` if there is one.

    The optimizer state is loaded only if `for_training` is set.
    """
    saved = None
    if checkpoint and not (for_training and _engine_can_load(checkpoint, config, world)):
        emit("phase", name="loading")
        saved = open_state(checkpoint, world)
    model = models.build(config, code, saved)
    layout = ModelLayout.read(checkpoint.path) if checkpoint else None
    if checkpoint and layout and (difference := model.layout.difference(layout)):
        raise UsageError(f"{checkpoint.path} holds a different model: {difference}.")
    if checkpoint and layout and for_training and layout.groups != model.layout.groups:
        raise UsageError(f"{checkpoint.path} was saved with a different set of frozen parameters.")
    engine = engines.create(model, config, world, code)
    if checkpoint and saved is None:
        emit("phase", name="loading")
        engine.load(checkpoint.path)
    elif saved and for_training:
        engine.load_resharded(saved)
    return model, engine


def _engine_can_load(checkpoint: Checkpoint, config: TrainConfig, world: World) -> bool:
    """Return whether the engine's own loader can read `checkpoint` directly.

    DDP, FSDP1 and FSDP2 share one format. ZeRO's files depend on the stage and the world size.
    """
    saved_config, stage = checkpoint.config, zero_stage(config.strategy)
    # The engine's own loader would restore the old values of these settings.
    if (saved_config.optimizer.fused, saved_config.deepspeed) != (
        config.optimizer.fused,
        config.deepspeed,
    ):
        return False
    # With NVMe offload, DeepSpeed restores neither torch's optimizer nor the smaller buffers.
    sections = deepspeed_config(config, world.size, 0)["zero_optimization"].values()
    if any(isinstance(each, dict) and each.get("device") == "nvme" for each in sections):
        return False
    # Under DDP, each rank would open the file of every rank that saved a shard.
    if config.strategy == "ddp" != saved_config.strategy and world.size > 1:
        return False
    return stage == zero_stage(saved_config.strategy) and (
        stage is None or checkpoint.world_size == world.size
    )


@dataclass
class Checkpointer:
    """Saves checkpoints, and restores the data, random and callback state from them.

    `start_engine` restores the weights and the optimizer. All ranks must call `save` and `restore`
    together.
    """

    config: TrainConfig
    world: World
    folder: RunDir
    model: Model
    engine: Engine
    loader: BatchLoader
    tokenizer: Tokenizer
    callbacks: CallbackList

    def __post_init__(self) -> None:
        # Its thread finishes a save while training goes on.
        self._background = ThreadPoolExecutor(1)
        self._unfinished: Future[None] | None = None
        self._saved_at = time.monotonic()

    def is_due(self) -> bool:
        """Return whether it is time for a checkpoint. Raises if a background save has failed."""
        if self._unfinished and self._unfinished.done():
            self.wait()
        minutes = self.config.checkpoint.minutes
        return bool(minutes) and time.monotonic() - self._saved_at >= 60 * minutes

    def wait(self) -> None:
        """Wait until this rank's part of the last save is done, and raise its error, if any."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            unfinished.result()

    def data_state(self) -> dict[str, Any]:
        """Return this rank's position in the data and the state of its random generators."""
        return {"data": self.loader.state_dict(), "random": randomness.capture(self.world.device)}

    def restore(self, checkpoint: Checkpoint | None) -> list[str]:
        """Seed or restore this rank's state. Return a note on each part that was not restored."""
        world, step = self.world, checkpoint.step if checkpoint else 0
        # All ranks built the model from the same seed. From here on, their dropout must differ.
        randomness.seed(self.config.seed, step, world.rank, 1, device=world.device)
        if checkpoint is None:
            return []
        same_world_size = checkpoint.world_size == world.size
        state = rank_state(checkpoint.path, world.rank if same_world_size else 0)
        if state is None:
            return []
        if same_world_size and checkpoint.config.seed == self.config.seed:
            randomness.restore(state["random"], world.device)
        notes = [
            f"{name} has no state in the checkpoint, so it starts from its initial state."
            for name in self.callbacks.load(state["callbacks"])
        ]
        return [*filter(None, [self.loader.load_state_dict(state["data"])]), *notes]

    def save(self, step: int, data_state: dict[str, Any], in_background: bool) -> list[str]:
        """Save a checkpoint, and return a message for each callback state that was left out.

        The checkpoint is complete and usable even if a callback's state could not be saved.
        """
        emit("phase", name="saving")
        self.wait()
        world, staging = self.world, self.folder.staging_path()
        if world.rank == 0:
            self.folder.clear_staging()
            self.model.layout.write(staging)
            self._save_pretrained_files(staging / PRETRAINED)
            if self.config.model.lora:
                lora = import_module("zdoctor.train.models.lora")
                lora.save_config(self.model.network, staging / ADAPTER)
        world.barrier()
        states, problems = self.callbacks.states()
        write_rank_state(staging, world.rank, {**data_state, "callbacks": states})
        problems = [problem for each in world.collect(problems) for problem in each]
        writing = self.engine.save(staging, in_background)
        world.barrier()

        def finish() -> None:
            # On rank 0, the engine's writing ends only once that of all ranks has.
            if writing:
                writing.result()
            if world.rank == 0:
                self.folder.commit(step, world.size, self.config)

        if in_background:
            self._unfinished = self._background.submit(finish)
        else:
            finish()
            world.barrier()
        self._saved_at = time.monotonic()
        emit("phase", name="training")
        return problems

    def _save_pretrained_files(self, folder: Path) -> None:
        if not self.config.model.pretrained:
            return
        try:
            tokenizer = self.tokenizer.pretrained
        except UsageError:
            tokenizer = None  # The user's own dataset may need no tokenizer.
        save = import_module("zdoctor.train.models.pretrained").save_config_and_tokenizer
        save(self.model.network, tokenizer, folder)
