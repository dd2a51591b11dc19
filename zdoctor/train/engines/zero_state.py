"""Loads full tensors into the fp32 weights and optimizer state of a new DeepSpeed engine."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch

from zdoctor.instrument.world import World
from zdoctor.train.checkpoint.layout import ModelLayout
from zdoctor.train.checkpoint.readers import SavedState
from zdoctor.train.checkpoint.readers.zero import is_scalar, parts_within


def fill_stage_0(optimizer: torch.optim.Optimizer, layout: ModelLayout, saved: SavedState) -> None:
    """Load `saved` at stage 0, where the optimizer has one fp32 tensor for each parameter."""
    masters = chain(*(group["params"] for group in optimizer.param_groups))
    for name, master in zip(chain(*layout.groups.values()), masters, strict=True):
        master.data.copy_(saved.weight(name))
        optimizer.state[master] = {
            key: _to_state_device(key, value, master, optimizer)
            for key, value in saved.optimizer_state(name).items()
        }


def fill_stage_1_or_2(
    engine: Any, optimizer: torch.optim.Optimizer, saved: SavedState, world: World
) -> None:
    """Load this rank's partition of each parameter group's flat buffer from `saved`."""
    zero = engine.optimizer
    paddings = getattr(zero, "round_robin_bit16_padding", None)
    for number, flat in enumerate(zero.single_partition_of_fp32_groups):
        parameters = zero.round_robin_bit16_groups[number]
        sizes, padding = (
            [each.numel() for each in parameters],
            paddings[number] if paddings else None,
        )
        parts = parts_within(sizes, padding, world.rank * len(flat), len(flat))
        for name, (in_parameter, span) in zip(
            map(engine.param_names.get, parameters), parts, strict=True
        ):
            # Every rank asks for every tensor, even if its part of it is empty.
            _fill(flat, span, optimizer, saved, name, partial(_flat_slice, span=in_parameter))


def fill_stage_3(
    engine: Any, optimizer: torch.optim.Optimizer, saved: SavedState, world: World
) -> None:
    """Load this rank's partition of each parameter from `saved`, one flat buffer at a time.

    DeepSpeed's setters would read the buffer from NVMe again for each tensor.
    """
    zero = engine.optimizer
    for number, flat in enumerate(zero.fp32_partitioned_groups_flat):
        if is_on_nvme := zero._swappable_optimizer_subgroup(number):
            zero._optimizer_states_and_gradient_swap_in(number)
        start = 0
        for parameter in zero.fp16_groups[number]:
            span = slice(start, start := start + parameter.ds_tensor.ds_numel)
            _fill(
                flat,
                span,
                optimizer,
                saved,
                engine.param_names[parameter],
                partial(_stage_3_partition, world=world),
            )
        if is_on_nvme:
            zero._optimizer_states_and_gradient_swap_out(number)


def _fill(
    flat: torch.Tensor,
    span: slice,
    optimizer: torch.optim.Optimizer,
    saved: SavedState,
    name: str,
    local_part: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """Copy this rank's part of a parameter and its optimizer state to `span` in the buffers."""
    flat.data[span] = local_part(weight := saved.weight(name))
    for key, value in saved.optimizer_state(name).items():
        # The optimizer creates its state only at the first step.
        state = optimizer.state[flat]
        if key == "step" or (is_scalar(value) and weight.dim()):
            state.setdefault(key, _to_state_device(key, value, flat, optimizer))
            continue
        if key not in state:
            state[key] = torch.zeros_like(flat)
        state[key][span] = local_part(value)


def _flat_slice(full: torch.Tensor, span: slice) -> torch.Tensor:
    return full.flatten()[span]


def _to_state_device(
    key: str, value: Any, parameter: torch.Tensor, optimizer: torch.optim.Optimizer
) -> Any:
    """Copy optimizer state to its device. `step` stays on the CPU unless the optimizer is fused."""
    if not isinstance(value, torch.Tensor):
        return value
    stays_on_cpu = key == "step" and not optimizer.defaults.get("fused")
    return value.to("cpu" if stays_on_cpu else parameter.device, copy=True)


def _stage_3_partition(full: torch.Tensor, world: World) -> torch.Tensor:
    padded = torch.nn.functional.pad(full.flatten(), (0, -full.numel() % world.size))
    return padded.view(world.size, -1)[world.rank]
