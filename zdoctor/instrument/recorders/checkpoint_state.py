"""Checks that a callback's state can be saved, and that a resumed job gets it back."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from zdoctor.instrument.pickle_check import unpicklable

_MAX_DEPTH = 8
_MAX_ITEMS = 1000


class Unsavable(Exception):
    """A state contains a value that cannot be serialized. The message gives its attribute path."""

    pass


def require_savable(value: Any, path: str, save: unpicklable.Save) -> None:
    """Raise Unsavable, naming the deepest part of `value` that `save` fails on, if there is one."""
    for found in unpicklable.find(value, path, save):
        raise Unsavable(f"{found.path} is {found.what}, which {found.problem}")


def summary(get_state: Callable[[], Any], path: str) -> dict[str, str]:
    """Return a short text for each tensor, number and string in a state, by attribute path.

    The state is read twice, and values that differ between the two reads are left out.
    """
    first, second = (dict(_leaves(get_state(), path, 0)) for _ in range(2))
    return {key: value for key, value in first.items() if second.get(key) == value}


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, torch.Tensor):
        local = getattr(value, "_local_tensor", value).detach().cpu().float().numpy()
        yield path, f"the tensor {hashlib.sha256(local.tobytes()).hexdigest()[:8]}"
    elif value is None or isinstance(value, int | float | str):
        yield path, repr(value)[:80]
    elif depth < _MAX_DEPTH:
        for step, item in [*unpicklable.parts(value)][:_MAX_ITEMS]:
            yield from _leaves(item, path + step, depth + 1)


def first_mismatch(saved: Mapping[str, str], *restored: Mapping[str, str]) -> str | None:
    """Describe the first value in `saved` that no `restored` summary has, or return None."""
    for path, value in saved.items():
        if all(each.get(path) != value for each in restored):
            return f"{path} was {value} when saved, and is {restored[-1].get(path, 'gone')} now"
    return None
