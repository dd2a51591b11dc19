"""Adapters that run a probe's tasks under Lightning's or Transformers' own Trainer.

They emit the same events as the reference trainer, so the same checks apply.
"""

from __future__ import annotations

import traceback
from importlib import import_module
from pathlib import Path

from zdoctor.instrument import cpu_patches
from zdoctor.instrument.world import World
from zdoctor.instrument.write_guard import BlockedByGuard
from zdoctor.launch.events import emit
from zdoctor.model.train_config import UNSHARDED, TrainConfig, zero_stage
from zdoctor.model.trainer_spec import TrainerSpec
from zdoctor.probes.adapters.base import AdapterContext, checkpoint_in
from zdoctor.probes.adapters.callbacks import UserCallbacks
from zdoctor.probes.adapters.consolidate import merged_weights
from zdoctor.probes.worker import runs
from zdoctor.train.engines.base import Unsupported
from zdoctor.train.user_code import UserCode


def train(
    config: TrainConfig, code: UserCode, world: World, output: Path, steps: range, spec: TrainerSpec
) -> None:
    """Train for `steps` under the framework's Trainer, with the user's callbacks."""
    user_callbacks = UserCallbacks(spec, output).build_all()
    try:
        _fit(AdapterContext(config, code, world, output, steps, spec, user_callbacks))
    except BlockedByGuard as error:
        raise Unsupported(f"a callback had to be stopped because {error}") from error


def screen_callbacks(
    config: TrainConfig, code: UserCode, world: World, output: Path, steps: range, spec: TrainerSpec
) -> None:
    """Train in one process, and drop the callbacks that cannot work with the probe's model."""
    callbacks = UserCallbacks(spec, output)
    while True:
        emit("attempt")
        user_callbacks = callbacks.build_available()
        try:
            return _fit(AdapterContext(config, code, world, output, steps, spec, user_callbacks))
        except Exception as error:
            traceback.print_exc()
            if not callbacks.drop_if_incompatible(error):
                raise


def reopen(
    config: TrainConfig, code: UserCode, world: World, output: Path, steps: range, spec: TrainerSpec
) -> None:
    """Merge the framework's checkpoint and report its loss, then resume it on one rank."""
    emit("phase", name="merging")
    # Define the callbacks' classes before reading a checkpoint that may contain instances.
    user_callbacks = UserCallbacks(spec, output).build_all()
    savers = (getattr(each, "on_save_checkpoint", None) for each in user_callbacks)
    if any(hook and not hook.__qualname__.startswith("Callback.") for hook in savers):
        # Such a hook may save other weights than the trained ones, as weight averaging does.
        emit("weights-may-differ")
    checkpoint = checkpoint_in(output, steps.start - 1)
    batch = runs.local_batches(config, code, world, steps.start)[-1]
    if (checkpoint / "adapter_model.safetensors").exists():
        runs.report_adapter(config, code, batch, checkpoint, is_held=True)
    else:
        runs.report_merged(config, code, batch, merged_weights(checkpoint, output))
    # Neither framework resumes ZeRO's shards on another number of ranks.
    if zero_stage(config.strategy) is None:
        _fit(AdapterContext(config, code, world, output, steps, spec, user_callbacks))


def _fit(context: AdapterContext) -> None:
    if zero_stage(context.config.strategy) is not None:
        import_module("zdoctor.train.engines.zero").require_precision(context.config, context.world)
    if context.world.device.type == "cpu":
        _patch_for_cpu(context.config, context.spec)
    import_module(f"{__name__}.{context.spec.framework}").fit(context)


def _patch_for_cpu(config: TrainConfig, spec: TrainerSpec) -> None:
    """Apply only the patches that this strategy needs under this framework."""
    if config.strategy == UNSHARDED:
        return
    if config.strategy == "fsdp1":
        cpu_patches.patch_fsdp()
    if spec.framework == "transformers":
        cpu_patches.patch_accelerate()
        return
    cpu_patches.patch_lightning(spec.package)
    if zero_stage(config.strategy) is not None:
        cpu_patches.patch_lightning_deepspeed(spec.package)
