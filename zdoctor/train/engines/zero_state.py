"""Puts whole tensors into a fresh DeepSpeed engine's fp32 weights and optimizer state."""

from itertools import chain
from typing import Any

import torch
from deepspeed import utils

from zdoctor.train.saved import SavedState
from zdoctor.train.saved.layout import Layout
from zdoctor.train.world import World


def fill_whole(optimizer: torch.optim.Optimizer, layout: Layout, saved: SavedState) -> None:
    """At stage 0, the optimizer has an fp32 tensor for each parameter."""
    masters = chain(*(group["params"] for group in optimizer.param_groups))
    for name, master in zip(chain(*layout.groups.values()), masters, strict=True):
        master.data.copy_(saved.weight(name))
        optimizer.state[master] = {
            key: _placed(key, value, master, optimizer)
            for key, value in saved.optimizer_state(name).items()
        }


def fill_shards(
    engine: Any, optimizer: torch.optim.Optimizer, saved: SavedState, world: World
) -> None:
    is_stage_3 = engine.zero_optimization_stage() == 3
    # The optimizer would make its state only at the first step, and DeepSpeed link to it then.
    trained = {name: each for name, each in engine.module.named_parameters() if each.requires_grad}
    sample = next(filter(None, map(saved.optimizer_state, trained)), {})
    zero = engine.optimizer
    for flat in (
        zero.fp32_partitioned_groups_flat if is_stage_3 else zero.single_partition_of_fp32_groups
    ):
        optimizer.state[flat] = {
            key: _placed(key, value, flat, optimizer) if key == "step" else torch.zeros_like(flat)
            for key, value in sample.items()
        }
    if sample and not is_stage_3:
        zero._lazy_init_hp_params_optimizer_state()

    for name, parameter in trained.items():
        moments = {k: value for k, value in saved.optimizer_state(name).items() if k != "step"}
        if is_stage_3:
            # Its setters of whole tensors fail where the ranks do not divide a parameter.
            utils.safe_set_local_fp32_param(parameter, _part(saved.weight(name), world))
            for key, value in moments.items():
                utils.safe_set_local_optimizer_state(parameter, _part(value, world), key)
        else:
            utils.safe_set_full_fp32_param(parameter, saved.weight(name))
            for key, value in moments.items():
                utils.safe_set_full_optimizer_state(parameter, value, key)


def _placed(
    key: str, value: torch.Tensor, parameter: torch.Tensor, optimizer: torch.optim.Optimizer
) -> torch.Tensor:
    """Only a fused optimizer counts its steps on the device."""
    stays = key == "step" and not optimizer.defaults["fused"]
    return value.to("cpu" if stays else parameter.device, copy=True)


def _part(whole: torch.Tensor, world: World) -> torch.Tensor:
    padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % world.size))
    return padded.view(world.size, -1)[world.rank]
