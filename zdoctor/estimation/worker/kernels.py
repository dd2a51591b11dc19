"""Makes operations on the CPU allocate and keep the tensors that their CUDA kernels do."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# CUDA's autocast runs these in fp32, and the CPU's does not.
_FP32_ON_CUDA = (
    *("pow.Tensor_Scalar", "exp", "log", "rsqrt", "softplus", "layer_norm", "group_norm"),
    *("softmax.int", "log_softmax.int", "sum.dim_IntList", "cumsum"),
)
# The tokens and the vocabulary entries whose logits TRL's fused loss holds at one time.
_LOSS_CHUNK = 4096, 32768
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    """Apply the patches to this process, for good."""
    for name in _FP32_ON_CUDA:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        _library.impl(name, functools.partial(_in_fp32, op), "AutocastCPU")
    # CUDA's autocast casts only after the log-softmax.
    _library.impl("cross_entropy_loss", torch.library.fallthrough_kernel, "AutocastCPU")
    # The values that it would check do not exist.
    torch.distributions.Distribution.set_default_validate_args(False)
    functional.dropout = functools.partial(_dropout, functional.dropout)
    functional.scaled_dot_product_attention = _attention


def _in_fp32(op: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        args = tuple(_cast(each, torch.float32) for each in args)
    with torch.autocast("cpu", enabled=False):
        return op(*args, **kwargs)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _autocast(*values: Any) -> list[Any]:
    is_on = torch.is_autocast_enabled("cpu")
    return [_cast(each, torch.get_autocast_dtype("cpu")) if is_on else each for each in values]


def _dropout(
    original: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """CUDA keeps a mask of booleans, and the CPU one of floats."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return original(input, p, training, inplace)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
) -> Any:
    query, key, value, mask = _autocast(query, key, value, attn_mask)
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_empty(mask.shape)
    return _FusedAttention.apply(query, key, value, mask)


class _FusedAttention(torch.autograd.Function):
    """Flash or memory-efficient attention, which keeps no matrix of scores, even with dropout."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        output = _heads_last(query, (*query.shape[:-1], value.shape[-1]))
        log_sums = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        query, key, value, _mask, *_rest = ctx.saved_tensors
        gradients = [_heads_last(each, each.shape) for each in (query, key, value)]
        scores = (*query.shape[:-1], key.shape[-2])
        mask_gradient = query.new_empty(scores) if ctx.needs_input_grad[3] else None
        if query.dtype != torch.float32:
            # The query's gradient is summed in fp32, and grouped keys get one for every head.
            _workspace = [query.new_empty(query.shape, dtype=torch.float32)]
            if key.shape[:-2] != query.shape[:-2]:
                _workspace += [e.new_empty(*query.shape[:-2], *e.shape[-2:]) for e in (key, value)]
        return *gradients, mask_gradient


def _heads_last(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if len(shape) != 4:
        return like.new_empty(shape)
    _, heads, length, width = shape
    return like.new_empty_strided(shape, (length * heads * width, width, heads * width, 1))


class QuantizedLinear(torch.autograd.Function):
    """A linear layer of bitsandbytes, which unpacks its weight for each product."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, features: int) -> Any:
        (cast,) = _autocast(inputs)
        ctx.weight, ctx.shape, ctx.dtype = weight, inputs.shape, cast.dtype
        _unpacked = weight.to(cast.dtype, copy=True)
        return inputs.new_empty(*inputs.shape[:-1], features, dtype=cast.dtype).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        cast = gradients[0].to(ctx.dtype)
        _unpacked = ctx.weight.to(ctx.dtype, copy=True)
        return cast.new_empty(ctx.shape), None, None


class KeptInput(torch.autograd.Function):
    """Makes a layer keep its input for the backward pass, though that does not read it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        _inputs = ctx.saved_tensors
        return gradients[0], None


class FusedLoss(torch.autograd.Function):
    """The output layer and the cross-entropy in one, over a chunk of the logits at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.dtype = _autocast(hidden.new_empty(0))[0].dtype
        _chunk = FusedLoss.chunk(hidden, weight, ctx.dtype)
        return hidden.new_empty(*hidden.shape[:-1], 1)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        inputs = ctx.saved_tensors
        sums = [
            torch.empty_like(each, dtype=torch.float32) if is_needed else None
            for each, is_needed in zip(inputs, ctx.needs_input_grad, strict=True)
        ]
        _chunk = FusedLoss.chunk(inputs[0], inputs[1], ctx.dtype)
        return tuple(_cast(total, each.dtype) for total, each in zip(sums, inputs, strict=True))

    @staticmethod
    def chunk(hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        tokens = min(hidden.shape[:-1].numel(), _LOSS_CHUNK[0])
        return weight.new_empty(tokens, _LOSS_CHUNK[1], dtype=dtype)
