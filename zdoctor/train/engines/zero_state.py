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


def fill_stage_1_or_2(engine: Any, optimizer: torch.optim.Optimizer, saved: SavedState) -> None:
    trained = {name: each for name, each in engine.module.named_parameters() if each.requires_grad}
    # The optimizer would make its state only at the first step, and DeepSpeed link to it then.
    if sample := next(filter(None, map(saved.optimizer_state, trained)), {}):
        for flat in engine.optimizer.single_partition_of_fp32_groups:
            optimizer.state[flat] = _blank(sample, flat, optimizer)
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    for name, parameter in trained.items():
        utils.safe_set_full_fp32_param(parameter, saved.weight(name))
        for key, value in saved.optimizer_state(name).items():
            if key != "step":
                utils.safe_set_full_optimizer_state(parameter, value, key)


def fill_stage_3(
    engine: Any, optimizer: torch.optim.Optimizer, saved: SavedState, world: World
) -> None:
    """A flat buffer at a time. DeepSpeed's setters would fetch it from NVMe for each tensor."""
    zero = engine.optimizer
    for number, flat in enumerate(zero.fp32_partitioned_groups_flat):
        if is_on_nvme := zero._swappable_optimizer_subgroup(number):
            zero._optimizer_states_and_gradient_swap_in(number)
        start = 0
        for name in map(engine.param_names.get, zero.fp16_groups[number]):
            weight, state = _part(saved.weight(name), world), saved.optimizer_state(name)
            span = slice(start, start := start + len(weight))
            flat.data[span] = weight
            if state and not optimizer.state.get(flat):
                optimizer.state[flat] = _blank(state, flat, optimizer)
            for key in state.keys() - {"step"}:
                optimizer.state[flat][key][span] = _part(state[key], world)
        if is_on_nvme:
            zero._optimizer_states_and_gradient_swap_out(number)


def _blank(
    sample: dict[str, torch.Tensor], flat: torch.Tensor, optimizer: torch.optim.Optimizer
) -> dict[str, torch.Tensor]:
    return {
        key: _placed(key, value, flat, optimizer) if key == "step" else torch.zeros_like(flat)
        for key, value in sample.items()
    }


def _placed(
    key: str, value: torch.Tensor, parameter: torch.Tensor, optimizer: torch.optim.Optimizer
) -> torch.Tensor:
    """Only a fused optimizer counts its steps on the device."""
    stays = key == "step" and not optimizer.defaults["fused"]
    return value.to("cpu" if stays else parameter.device, copy=True)


def _part(whole: torch.Tensor, world: World) -> torch.Tensor:
    padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % world.size))
    return padded.view(world.size, -1)[world.rank]
