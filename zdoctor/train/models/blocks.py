"""Finds a model's repeated layers, which are the units of sharding."""

from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

from zdoctor.model.errors import UsageError
from zdoctor.model.spelling import nearest

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def find_blocks(root: nn.Module, classes: Collection[str] | None) -> dict[str, nn.Module]:
    """Return the outermost modules whose class name is in `classes`, by module name.

    If `classes` is None, they are the modules that Transformers lists in `_no_split_modules`, or
    else the items of the outermost `ModuleList` or `Sequential` containers.
    """
    present = {type(module).__name__ for module in root.modules()}
    for name in classes or ():
        if name not in present:
            guess = nearest(name, sorted(present))
            hint = f"; did you mean {guess}?" if guess else "."
            raise UsageError(f"model.blocks names {name}, but the model has no such module{hint}")
    if classes is None:
        declared = (getattr(module, "_no_split_modules", None) or () for module in root.modules())
        classes = present & {name for names in declared for name in names} or None

    uses = _count_parameter_uses(root)
    return {
        name: block
        for name, block in _outermost_blocks(root, "", classes)
        # FSDP can shard a tied parameter only if all modules that use it are in one unit.
        if (block_uses := _count_parameter_uses(block))
        and all(uses[key] == count for key, count in block_uses.items())
    }


def _outermost_blocks(
    module: nn.Module, prefix: str, classes: Collection[str] | None
) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if classes is None:
            has_forward = type(child).forward is not nn.Module.forward
            is_block = isinstance(module, _CONTAINERS) and has_forward
        else:
            is_block = type(child).__name__ in classes
        if is_block:
            yield prefix + name, child
        else:
            yield from _outermost_blocks(child, f"{prefix}{name}.", classes)


def _count_parameter_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(tensor) for _, tensor in module.named_parameters(remove_duplicate=False))
