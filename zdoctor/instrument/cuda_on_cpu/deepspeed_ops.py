"""Runs DeepSpeed on its CPU accelerator, with torch operations in place of its compiled Adam.

The optimizers' own classes still run, so DeepSpeed's checks of their types and state hold.
"""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

from zdoctor.instrument.cuda_on_cpu import gpus
from zdoctor.instrument.job.patching import around, when_imported

_is_decoupled: dict[int, bool] = {}


def _adam(
    tensors: tuple[Any, ...],
    step: int,
    settings: tuple[float, ...],
    corrects_bias: bool,
    is_decoupled: bool,
) -> None:
    weight, gradient, mean, variance = (each.detach() for each in tensors)
    rate, beta1, beta2, epsilon, decay = settings
    gradient = gradient.float()
    if is_decoupled:
        weight.mul_(1 - rate * decay)
    else:
        gradient = gradient + decay * weight
    mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
    variance.mul_(beta2).add_(gradient.square(), alpha=1 - beta2)
    first, second = (1 - beta1**step, 1 - beta2**step) if corrects_bias else (1, 1)
    weight.sub_(mean.float() / ((variance.float() / second).sqrt() + epsilon) * (rate / first))


def _fused_adam(chunk: int, overflow: Any, lists: Any, *args: Any) -> None:
    rate, beta1, beta2, epsilon, step, is_decoupled, corrects_bias, decay = args
    for gradient, weight, *moments in zip(*lists, strict=True):
        settings = rate, beta1, beta2, epsilon, decay
        _adam((weight, gradient, *moments), step, settings, corrects_bias, is_decoupled)


def _cpu_adam(optimizer: int, step: int, *args: Any) -> None:
    _adam(args[6:10], step, args[:5], args[5], _is_decoupled[optimizer])


class _Extension(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.endswith("_supported"):
            return lambda: False
        raise AttributeError(name)


_OPERATIONS = {
    "fused_adam": _Extension(multi_tensor_adam=_fused_adam),
    "cpu_adam": _Extension(
        create_adam=lambda optimizer, *args: _is_decoupled.update({optimizer: args[5]}),
        destroy_adam=lambda optimizer: None,
        adam_update=_cpu_adam,
    ),
}


def _load(original: Any, builder: Any, *args: Any, **kwargs: Any) -> Any:
    if builder.NAME not in _OPERATIONS:
        raise gpus.needed_for(f"DeepSpeed's compiled operation {builder.NAME}")
    gpus.swapped("torch operations, not DeepSpeed's compiled Adam")
    return _OPERATIONS[builder.NAME]


def _patch_package(package: Any) -> None:
    from zdoctor.instrument import cpu_patches

    accelerator = package.get_accelerator()
    cpu_patches.allow_deepspeed_fp16(accelerator)
    cpu_patches.order_zero3_gathers(lambda: True)
    if accelerator.Stream is None:
        # The activation checkpointing of older releases creates a stream that it does not use.
        type(accelerator).Stream = staticmethod(lambda *_, **__: None)
    accelerator.device_count = gpus.count
    # The shared-memory collectives take a minute to compile, and would bypass the recorder.
    vars(package.ops)["__compatible_ops__"] = {"deepspeed_shm_comm": False}
    builders = [accelerator.get_op_builder(name) for name in ("FusedAdamBuilder", "unknown")]
    for cls in {cls for builder in builders for cls in builder.__mro__ if "load" in vars(cls)}:
        around(cls, "load")(_load)

    @around(package.DeepSpeedEngine, "_set_distributed_vars")
    def place(original: Any, self: Any, args: Any) -> None:
        gpus.select(self.local_rank if self.local_rank >= 0 else None)
        original(self, args)


def _patch_cpu_info(module: Any) -> None:
    # It starts a process and measures the clock, only to warn about AMD processors.
    around(module, "get_cpu_info")(lambda original: original() if gpus.are_visible() else {})


def patch() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    when_imported("deepspeed")(_patch_package)
    when_imported("cpuinfo")(_patch_cpu_info)
