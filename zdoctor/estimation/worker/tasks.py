"""The worker's two tasks: describe a model, and trace a pass over it."""

from __future__ import annotations

import functools
import gc
import itertools
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from zdoctor.estimation.trace import Build, ModelFacts, Parameter, Run, Trace
from zdoctor.estimation.worker import adapters, kernels
from zdoctor.estimation.worker.dataless import DatalessMode, aten
from zdoctor.estimation.worker.recorder import Recorder
from zdoctor.memory.job import FULL, HALF, Checkpointing, Model
from zdoctor.model.errors import UsageError
from zdoctor.train.models.blocks import find_blocks

_DTYPES = {HALF: torch.bfloat16, FULL: torch.float32}
kernels.install()


class _Built(NamedTuple):
    network: nn.Module
    forward: Callable[[Run], tuple[Tensor, Any]]
    blocks: list[nn.Module]
    # A trace without its passes.
    outline: Trace


def answer(request: Model | Run) -> ModelFacts | Trace | UsageError:
    """Return the facts of a model or the trace of a run, or the error to raise."""
    model = request.build.model if isinstance(request, Run) else request
    try:
        if isinstance(request, Run):
            return _trace(request)
        source = _source(model)
        with DatalessMode():
            facts: ModelFacts = source.describe(model)
        return facts
    except UsageError as error:
        return error
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:600]
        return UsageError(
            f"the model {model.name} could not be built or run: {cause} "
            f"(at {frame.filename}:{frame.lineno})."
        )
    finally:
        # What the imports made need not be searched for garbage again.
        gc.freeze()


def _source(model: Model) -> Any:
    if model.is_factory:
        return import_module("zdoctor.estimation.worker.factory")
    return import_module("zdoctor.estimation.worker.pretrained")


def _trace(run: Run) -> Trace:
    built = _build(run.build)
    parameters: list[Tensor] = [*built.network.parameters()]
    recorder = Recorder(parameters)
    hooks = [
        each.register_post_accumulate_grad_hook(functools.partial(recorder.take_gradient, index))
        for index, each in enumerate(parameters)
        if each.requires_grad
    ]
    built.network.train(run.trains)
    for block in built.blocks:
        _set_checkpointing(block, run.checkpointing)
    with recorder, torch.set_grad_enabled(run.trains):
        with torch.autocast("cpu", torch.bfloat16, run.autocasts):
            loss, outputs = built.forward(run)
        if run.upcasts_outputs and outputs:
            outputs = [each.float() for each in outputs.values() if isinstance(each, Tensor)]
        outputs = outputs if run.keeps_outputs else None
        forward = recorder.end_pass()
        if run.trains:
            loss.backward()
        recorder.free_all()
        backward = recorder.end_pass()
    for hook in hooks:
        hook.remove()
    return built.outline._replace(sizes=recorder.sizes, forward=forward, backward=backward)


@functools.lru_cache(1)
def _build(build: Build) -> _Built:
    source, dtype = _source(build.model), _DTYPES[build.sizes.frozen]
    if build.adapter:
        # An import under the mode would leave its constants without data.
        import_module("peft")
    with DatalessMode():
        made = source.make(build.model) if build.model.is_factory else None
        base = made.network.to(dtype) if made else source.new_model(build, dtype)
        blocks = [*find_blocks(base, None).values()]
        quantized = adapters.quantize(base, build.quantization) if build.quantization else {}
        for layer in base.modules() if build.keeps_linear_inputs and not quantized else ():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(lambda _, x, y: kernels.KeptInput.apply(y, x[0]))
        network = adapters.attach(base, build.adapter) if build.adapter else base
        for each in network.parameters():
            if each.requires_grad and build.adapter:
                each.data = each.data.to(_DTYPES[build.sizes.trainable])
    if not any(each.requires_grad for each in network.parameters()):
        raise UsageError(f"the model {build.model.name} has no trainable parameters.")
    if made:
        forward = functools.partial(source.run_forward, made, dtype=dtype)
    else:
        forward = functools.partial(source.run_forward, network, base)
    return _Built(network, forward, blocks, _outline(network, base, blocks, quantized))


def _outline(
    network: nn.Module, base: Any, blocks: list[nn.Module], quantized: dict[int, int]
) -> Trace:
    names = {module: name for name, module in network.named_modules()}
    listed = Counter(id(each) for _, each in network.named_parameters(remove_duplicate=False))
    parameters = [
        Parameter(
            name.rpartition(".")[0],
            tuple(each.shape),
            each.requires_grad,
            listed[id(each)],
            quantized.get(id(each)),
        )
        for name, each in network.named_parameters()
    ]
    embedding, head = (_layer(base, f"get_{end}_embeddings") for end in ("input", "output"))
    return Trace(
        parameters,
        sum(each.nbytes for each in network.buffers()),
        {name: type(module).__name__ for module, name in reversed(names.items())},
        [names[block] for block in blocks if block in names],
        names.get(embedding),
        names.get(head),
        [],
        [],
        [],
    )


def _layer(model: Any, getter: str) -> Any:
    try:
        return getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        return None


def _set_checkpointing(block: nn.Module, kind: Checkpointing) -> None:
    vars(block).pop("forward", None)
    if kind != "off":
        context = _selective_contexts if kind == "selective" else checkpoint.noop_context_fn
        block.forward = functools.partial(
            checkpoint.checkpoint, block.forward, use_reentrant=False, context_fn=context
        )


def _selective_contexts() -> Any:
    """Keep attention's result and every other matrix product of a block, as torchtitan does."""
    products: dict[bool, Iterator[int]] = {False: itertools.count(1), True: itertools.count(1)}

    def policy(context: Any, op: Any, *_: Any, **__: Any) -> bool:
        if op is aten.mm.default:
            return next(products[context.is_recompute]) % 2 == 1
        return op is aten.new_empty_strided.default

    return checkpoint.create_selective_checkpoint_contexts(policy)
