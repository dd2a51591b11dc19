"""Materializes a model's weights one module at a time, in private memory and usually in fp32.

Until then, a tensor may be on the meta device, or in a memory-mapped file that all ranks share.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from zdoctor.model.errors import UsageError
from zdoctor.train.checkpoint.readers import SavedState

InitFn = Callable[[], object]


class WeightInitializer:
    """Gives modules their initial or saved weights, in any order, with the same result.

    A module on the meta device is initialized by its `reset_parameters`, and then by its entries in
    `init_fns`. If `saved` is given, its weights replace the initial ones.
    """

    def __init__(
        self,
        root: nn.Module,
        init_fns: list[tuple[nn.Module, InitFn]],
        saved: SavedState | None,
        frozen_type: torch.dtype = torch.float32,
    ) -> None:
        self._saved, self._frozen_type = saved, frozen_type
        self._state_dict_keys = set(root.state_dict()) - set(saved.left_out if saved else ())
        self._unfilled = {module: name for name, module in root.named_modules()}
        # A dry run, in the order of the constructors, records the random state before each
        # function. So the weights match a normally built model's, in any order of `materialize`
        # calls.
        self._init_fns: dict[nn.Module, list[tuple[Tensor, InitFn]]] = defaultdict(list)
        resets = [
            (module, self._find_reset_parameters(module))
            for module in _post_order(root)
            if _has_meta_tensors(module)
        ]
        for module, init_fn in (*resets, *init_fns):
            self._init_fns[module].append((torch.get_rng_state(), init_fn))
            on_meta = _materialize(module)
            with torch.no_grad():
                init_fn()
            for tensor in on_meta:
                _swap(tensor, torch.empty_like(tensor, device="meta"))

    @torch.no_grad()
    def materialize(self, unit: nn.Module) -> None:
        """Materialize the weights of each module in `unit` that has not been filled yet."""
        modules = [module for module in _post_order(unit) if module in self._unfilled]
        for module in modules:
            for weight in module.parameters(recurse=False):
                if not weight.is_meta and weight.is_floating_point():
                    dtype = torch.float32 if weight.requires_grad else self._frozen_type
                    weight.data = weight.data.to("cpu", dtype, copy=True)
            on_meta = _materialize(module)
            for rng_state, init_fn in self._init_fns.pop(module, ()):
                torch.set_rng_state(rng_state)
                init_fn()
            if any(tensor.isnan().any() for tensor in on_meta):
                raise UsageError(
                    f"{self._describe(module)}'s reset_parameters leaves one of them uninitialized."
                )
        for module in modules:
            prefix = self._unfilled.pop(module)
            for key, tensor in _direct_tensors(module) if self._saved else ():
                if self._saved and (name := f"{prefix}.{key}".lstrip(".")) in self._state_dict_keys:
                    tensor.copy_(self._saved.weight(name))

    def _find_reset_parameters(self, module: nn.Module) -> InitFn:
        for name in ("reset_parameters", "_reset_parameters"):
            if hasattr(module, name):
                reset: InitFn = getattr(module, name)
                return reset
        raise UsageError(f"{self._describe(module)} has no reset_parameters to initialize them.")

    def _describe(self, module: nn.Module) -> str:
        return (
            f"{self._unfilled[module]} has tensors on the meta device, and {type(module).__name__}"
        )


def _post_order(module: nn.Module) -> Iterator[nn.Module]:
    """Iterate over `module` and its descendants once each, children before their parent."""

    def walk(each: nn.Module) -> Iterator[nn.Module]:
        for child in each.children():
            yield from walk(child)
        yield each

    return iter(dict.fromkeys(walk(module)))


def _direct_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _has_meta_tensors(module: nn.Module) -> bool:
    return any(tensor.is_meta for _, tensor in _direct_tensors(module))


def _materialize(module: nn.Module) -> list[Tensor]:
    """Allocate the module's meta tensors on the CPU, and return them.

    Floats are filled with NaN, so that a tensor which is never initialized can be detected.
    """
    on_meta = [tensor for _, tensor in _direct_tensors(module) if tensor.is_meta]
    for tensor in on_meta:
        if tensor.is_floating_point():
            _swap(tensor, torch.full(tensor.shape, torch.nan, dtype=torch.float32))
        else:
            _swap(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype))
    return on_meta


def _swap(tensor: Tensor, data: Tensor) -> None:
    """Replace the data of `tensor` but keep the object, so that tied weights stay tied."""
    is_parameter = isinstance(tensor, nn.Parameter)
    other = nn.Parameter(data, tensor.requires_grad) if is_parameter else data
    torch.utils.swap_tensors(tensor, other)
