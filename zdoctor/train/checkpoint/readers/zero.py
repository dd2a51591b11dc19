"""Reads DeepSpeed checkpoints without importing DeepSpeed."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zdoctor.train.checkpoint.layout import ModelLayout

TAG = "deepspeed"
# The `client_state` key under which the trainer lists the flat buffers offloaded to NVMe.
SWAPPED = "zdoctor_swapped"
# The classes that DeepSpeed pickles beside its tensors.
_PICKLED_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    # Some releases of Python 3.11 pickle an enum's member as a call of this.
    "builtins.getattr",
)


class _Placeholder:
    """Replaces each of `_PICKLED_CLASSES` when unpickling, and only stores the attributes."""

    def __init__(self, *_: object) -> None:
        pass


def is_scalar(state: object) -> bool:
    """Return whether an optimizer's state is one number for the whole tensor, as Adam's step is."""
    return not isinstance(state, torch.Tensor) or state.dim() == 0


def open_files(folder: Path, selection: slice = slice(None)) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and memory-mapped content of each file, in rank order.

    Raises if loading a file would run code.
    """
    paths = sorted((folder / TAG).glob("*.pt"), key=_natural_sort_key)
    with torch.serialization.safe_globals([(_Placeholder, name) for name in _PICKLED_CLASSES]):
        return [
            (p.name, torch.load(p, "cpu", weights_only=True, mmap=True)) for p in paths[selection]
        ]


class UnshardedZeroState:
    """Full tensors from a ZeRO stage 0 checkpoint, in which nothing is sharded.

    In half precision, DeepSpeed's optimizer wrapper holds the state and the fp32 weights.
    """

    def __init__(self, folder: Path, layout: ModelLayout | None) -> None:
        [(_, saved)] = open_files(folder)
        self.names = list(saved["module"])
        # At stage 0, the trainer uses a fixed loss scale.
        self.loss_scale: float | None = None
        optimizer = saved["optimizer"]
        trained = [*chain(*layout.groups.values())] if layout else self.names
        self._weights: dict[str, torch.Tensor] = dict(saved["module"])
        if "fp32_groups" in optimizer:
            self._weights.update(zip(trained, chain(*optimizer["fp32_groups"]), strict=True))
        states = optimizer.get("optimizer_state_dict", optimizer)["state"]
        self._states = {trained[index]: state for index, state in states.items()}

    def weight(self, name: str) -> torch.Tensor:
        return self._weights[name].detach().clone()

    def optimizer_state(self, name: str) -> dict[str, torch.Tensor]:
        return {key: copy.deepcopy(each) for key, each in self._states.get(name, {}).items()}


class _Fragment(NamedTuple):
    """A contiguous part of one parameter, at `span` in one of a rank's flat buffers."""

    weights: torch.Tensor
    state: dict[str, torch.Tensor]
    span: slice


class ShardedZeroState:
    """Full tensors from a ZeRO stage 1, 2 or 3 checkpoint, joined from each rank's fragments."""

    def __init__(self, folder: Path, stage: int) -> None:
        files = open_files(folder)
        shards = [saved["optimizer_state_dict"] for name, saved in files if "_optim_" in name]
        self._models = [saved for name, saved in files if "_model_" in name]
        self._stage, groups = stage, self._models[0]["param_shapes"]
        for shard, files_of_rank in zip(
            shards,
            sorted(folder.glob(f"{TAG}/offloaded_tensors/rank*"), key=_natural_sort_key),
            strict=False,
        ):
            _map_swapped(shard, files_of_rank, self._models[0][SWAPPED])
        self._shapes = {name: shape for group in groups for name, shape in group.items()}
        self.names = list(self._shapes)
        is_dynamic = shards[0]["dynamic_loss_scale"]
        self.loss_scale = float(shards[0]["loss_scaler"].cur_scale) if is_dynamic else None
        self._fragments: dict[str, list[_Fragment]] = defaultdict(list)
        if stage == 3:
            fragments = chain(*(self._stage_3_fragments(shard, len(shards)) for shard in shards))
        else:
            fragments = chain(
                *(
                    _stage_1_or_2_fragments(shards, number, shapes)
                    for number, shapes in enumerate(groups)
                )
            )
        for name, fragment in fragments:
            self._fragments[name].append(fragment)

    def weight(self, name: str) -> torch.Tensor:
        if name in self._shapes:
            return self._concatenate(name, lambda fragment: fragment.weights)
        # Stage 3 shards frozen parameters too, and keeps them with the buffers.
        if self._stage == 3 and name in (
            shapes := self._models[0].get("frozen_param_shapes") or {}
        ):
            padded = torch.cat([saved["frozen_param_fragments"][name] for saved in self._models])
            return padded[: shapes[name].numel()].view(shapes[name])
        whole: torch.Tensor = self._models[0]["module"][name]
        return whole.detach().clone()

    def optimizer_state(self, name: str) -> dict[str, torch.Tensor]:
        def whole(key: str, sample: torch.Tensor) -> torch.Tensor:
            if is_scalar(sample):
                return copy.deepcopy(sample)
            return self._concatenate(name, lambda fragment: fragment.state[key])

        state = self._fragments[name][0].state if name in self._shapes else {}
        return {key: whole(key, sample) for key, sample in state.items()}

    def _concatenate(self, name: str, buffer: Callable[[_Fragment], torch.Tensor]) -> torch.Tensor:
        shape = self._shapes[name]
        padded = torch.cat(
            [buffer(fragment).detach()[fragment.span] for fragment in self._fragments[name]]
        )
        return padded[: shape.numel()].view(shape)

    def _stage_3_fragments(
        self, shard: dict[str, Any], ranks: int
    ) -> Iterator[tuple[str, _Fragment]]:
        """Yield one rank's fragments. Stage 3 pads each parameter and splits it evenly."""
        buffers, states = shard["fp32_flat_groups"], shard["optimizer_state_dict"]["state"]
        group = start = 0
        for name, shape in self._shapes.items():
            if start == len(buffers[group]):
                group, start = group + 1, 0
            end = start + math.ceil(shape.numel() / ranks)
            yield name, _Fragment(buffers[group], states.get(group, {}), slice(start, end))
            start = end


def _map_swapped(shard: dict[str, Any], folder: Path, swapped: dict[int, tuple[str, int]]) -> None:
    """Replace the empty tensors of NVMe-offloaded buffers with their memory-mapped files."""

    def mapped(name: str, elements: int) -> torch.Tensor:
        file = folder / Path(f"{name}.tensor.swp").name
        return torch.from_file(str(file), shared=False, size=elements, dtype=torch.float32)

    for number, (name, elements) in swapped.items():
        shard["fp32_flat_groups"][number] = mapped(name, elements)
        state = shard["optimizer_state_dict"]["state"].get(number, {})
        state.update({key: mapped(f"{key}-{name}", elements) for key in state.keys() - {"step"}})


def _natural_sort_key(path: Path) -> list[int]:
    return [*map(int, re.findall(r"\d+", path.name))]


def _stage_1_or_2_fragments(
    shards: list[dict[str, Any]], group: int, shapes: dict[str, torch.Size]
) -> Iterator[tuple[str, _Fragment]]:
    """Yield a parameter group's fragments. Stages 1 and 2 split one flat buffer over the ranks."""
    paddings = shards[0].get("param_alignment_paddings")
    sizes, start = [shape.numel() for shape in shapes.values()], 0
    for shard in shards:
        buffer = shard["single_partition_of_fp32_groups"][group]
        state = shard["base_optimizer_state"]["state"].get(group, {})
        parts = parts_within(sizes, paddings[group] if paddings else None, start, len(buffer))
        for name, (in_parameter, span) in zip(shapes, parts, strict=True):
            if in_parameter.start < in_parameter.stop:
                yield name, _Fragment(buffer, state, span)
        start += len(buffer)


def parts_within(
    sizes: list[int], paddings: list[int] | None, start: int, length: int
) -> Iterator[tuple[slice, slice]]:
    """Yield the overlap of each parameter in a flat buffer with one rank's partition.

    The partition has `length` elements from `start`. Each overlap is a pair of slices, one into the
    flattened parameter and one into the partition, and may be empty.

    DeepSpeed's own mapping is wrong with `round_robin_gradients`, and so are its setters.
    """
    offset = 0
    for size, padding in zip(sizes, paddings or [0] * len(sizes), strict=True):
        first = max(offset, start)
        end = max(first, min(offset + size, start + length))
        yield slice(first - offset, end - offset), slice(first - start, end - start)
        offset += size + padding
