"""Runs torch code on CPU tensors that have a shape but no memory of their own.

Unlike torch's fake tensors, these are ordinary tensors, so a model takes the branches that it takes
in a real run. Integers, masks and small tensors are really computed, since models branch on them.
Every other tensor points into one mapping of untouched pages, and an operation on one only works
out the shape of its result.
"""

from __future__ import annotations

import functools
import mmap
import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_MAX_REAL_FLOATS, _MAX_REAL_INTEGERS = 1 << 12, 1 << 25
_MIN_MAPPED_BYTES = 1 << 20
# Linux's MAP_NORESERVE, which Python exports only from 3.13.
_NO_RESERVE = 0x4000
_CPU, _META = torch.device("cpu"), torch.device("meta")
aten = torch.ops.aten


class _Layout(NamedTuple):
    """The layout of one result of an operation."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    # The elements of its storage.
    length: int

    @property
    def is_small(self) -> bool:
        is_float = self.dtype.is_floating_point or self.dtype.is_complex
        return self.length <= (_MAX_REAL_FLOATS if is_float else _MAX_REAL_INTEGERS)


class _Result(NamedTuple):
    """An operation's return value with layouts in place of its tensors."""

    value: Any
    is_small: bool


# What is remembered of each operation and inputs. None if the result's shape depends on the data.
_results: dict[Any, _Result | None] = {}
# The storages that have no data, by address.
_dataless: dict[int, Any] = {}
_pages = [mmap.mmap(-1, mmap.PAGESIZE)]


class DatalessMode(TorchDispatchMode):
    """Gives the large floating-point results of all operations no memory."""

    def observe(self, inputs: list[int], result: Any) -> None:
        """Called after each operation that is not a view, with the storages that it read."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = _kind_of(op)
        if kind == "view":
            return op(*args, **kwargs)
        inputs: list[int] = []
        key = op, torch.get_default_dtype(), _signature((*args, *kwargs.items()), inputs)
        has_data = kind == "filled" or _dataless.keys().isdisjoint(inputs)
        if kind == "in-place":
            result = op(*args, **kwargs) if has_data else _written(op, args, kwargs)
        else:
            if key not in _results:
                _results[key] = _infer(op, args, kwargs)
            known = _results[key]
            if known is None or (has_data and known.is_small):
                result = op(*args, **kwargs)
            else:
                result = _make(known.value)
            _choose_values(op, args, result)
        self.observe(inputs, result)
        return result


def tensors_in(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, tuple | list):
        for each in result:
            yield from tensors_in(each)


def address(tensor: Tensor) -> int:
    """Return a number that identifies the tensor's storage for as long as that lives."""
    return int(tensor.untyped_storage()._cdata)


@functools.cache
def _kind_of(op: Any) -> str:
    if op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default:
        return "view"
    if op._schema.is_mutable:
        return "in-place"
    # These read only the shape and the dtype of their input.
    return "filled" if re.search(r"::new_|_like$", op._schema.name) else "new"


def _signature(values: Any, storages: list[int]) -> tuple[Any, ...]:
    """Return what decides the shapes of the results, and append the tensors' storages."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            storages.append(value.untyped_storage()._cdata)
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, tuple | list):
            parts.append(_signature(value, storages))
        else:
            # 1 and 1.0 are equal, but promote differently.
            parts.append((type(value), value))
    return tuple(parts)


def _infer(op: Any, args: Any, kwargs: dict[str, Any]) -> _Result | None:
    """Run the operation on the meta device."""

    def to_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
        return _META if isinstance(value, torch.device) else value

    def to_layout(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        length = value.untyped_storage().nbytes() // value.itemsize
        layouts.append(_Layout(value.shape, value.stride(), value.dtype, length))
        return layouts[-1]

    layouts: list[_Layout] = []
    if kwargs.get("device") == _META or any(each.is_meta for each in tensors_in(args)):
        return None
    args, kwargs = tree_map(to_meta, (args, kwargs))
    if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
        kwargs["device"] = _META
    try:
        value = tree_map(to_layout, _META_KERNELS.get(op, op)(*args, **kwargs))
    except Exception:
        # If the inputs are at fault, the real kernel raises the error that the job would get.
        return None
    return _Result(value, all(each.is_small for each in layouts))


def _grouped_mm(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Torch's meta kernel accepts only bf16."""
    result: Tensor = aten._grouped_mm(left.bfloat16(), right.bfloat16(), *args, **kwargs)
    return result.to(left.dtype)


_META_KERNELS = {aten._grouped_mm.default: _grouped_mm} if hasattr(aten, "_grouped_mm") else {}


def _make(value: Any) -> Any:
    if not isinstance(value, _Layout):
        return type(value)(map(_make, value)) if isinstance(value, tuple | list) else value
    shape, strides, dtype, length = value
    size = length * dtype.itemsize
    if not length or (value.is_small and not dtype.is_floating_point):
        if size < _MIN_MAPPED_BYTES:
            return torch.zeros(length, dtype=dtype, device=_CPU).as_strided(shape, strides)
        # Most of these, such as dropout's masks, are never read or written.
        return torch.frombuffer(_untouched(size), dtype=dtype).as_strided(shape, strides)
    if size > len(_pages[0]):
        _pages[0] = _untouched(size)
    tensor = torch.frombuffer(_pages[0], dtype=dtype, count=length).as_strided(shape, strides)
    storage = tensor.untyped_storage()
    key = storage._cdata
    _dataless[key] = weakref.ref(storage, functools.partial(_dataless.pop, key))
    return tensor


def _untouched(size: int) -> mmap.mmap:
    """Return zeros that take no memory until they are written."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what an in-place operation returns, without running it."""
    return kwargs.get("out", args[0]) if op._schema.returns else None


def _choose_values(op: Any, args: Any, result: Any) -> None:
    """Fill in the results that decide how much of the model runs."""
    if op is aten.topk.default and not _dataless.keys().isdisjoint([address(args[0])]):
        # A router spreads the tokens evenly over the experts.
        indices, choices = result[1], args[0].shape[args[2] if len(args) > 2 else -1]
        if address(indices) not in _dataless:
            indices.copy_(torch.arange(indices.numel()).view(indices.shape) % choices)
    elif op is aten.rand.default and result.numel() == 1:
        # LayerDrop skips no layer.
        result.fill_(0.999)
