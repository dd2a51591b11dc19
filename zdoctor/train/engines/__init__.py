"""The engines (DDP, FSDP and ZeRO). Each is imported only when a config selects it."""

from importlib import import_module

import torch

from zdoctor.instrument.world import World
from zdoctor.model.train_config import UNSHARDED, TrainConfig, zero_stage
from zdoctor.train.engines.base import Engine, Unsupported
from zdoctor.train.engines.optimization import Optimization
from zdoctor.train.models import Model
from zdoctor.train.user_code import UserCode

_CLASSES = {
    UNSHARDED: ("native", "NativeEngine"),
    "ddp": ("ddp", "DDPEngine"),
    "fsdp1": ("fsdp1", "FSDP1Engine"),
    "fsdp2": ("fsdp2", "FSDP2Engine"),
}


def create(model: Model, config: TrainConfig, world: World, code: UserCode | None = None) -> Engine:
    """Wrap `model` in the engine for `config.strategy`, or raise Unsupported."""
    on_gpu = world.device.type == "cuda"
    if on_gpu and config.precision == "bf16" and not torch.cuda.is_bf16_supported():
        raise Unsupported("this GPU does not support bf16")
    # A probe runs one config under several strategies, so this one may not have been validated.
    if conflict := config.conflict():
        raise Unsupported(f"under {config.strategy}, {conflict[0]} must be {conflict[1]}")
    is_zero = zero_stage(config.strategy) is not None
    module, name = ("zero", "ZeroEngine") if is_zero else _CLASSES[config.strategy]
    optimization = Optimization(config, code or UserCode(), world.device)
    engine_class = getattr(import_module(f"{__name__}.{module}"), name)
    engine: Engine = engine_class(model, config, world, optimization)
    return engine
