"""Looks into what a checkpoint holds, and names each part by its attribute path."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_DEPTH = 8
_MOST_ITEMS = 1000


class Unsavable(Exception):
    pass


def pickles(value: Any) -> None:
    torch.save(value, io.BytesIO())


def is_json(value: Any) -> None:
    json.dumps(value)


def require_savable(value: Any, path: str, save: Callable[[Any], None]) -> None:
    """Raises Unsavable, with the deepest part of `value` that `save` fails on."""
    if found := _fault(value, path, save, set()):
        how = "cannot be pickled" if save is pickles else "JSON cannot hold"
        raise Unsavable(f"{found}, which {how}")


def _fault(value: Any, path: str, save: Callable[[Any], None], seen: set[int]) -> str | None:
    if id(value) in seen:
        return None
    seen.add(id(value))
    try:
        save(value)
        return None
    except Exception:
        is_walked = save is pickles or isinstance(value, dict | list | tuple)
    for step, item in _parts(value) if is_walked else ():
        if found := _fault(item, path + step, save, seen):
            return found
    is_lambda = getattr(value, "__name__", "") == "<lambda>"
    return f"{path} is a {'lambda' if is_lambda else type(value).__name__}"


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif hasattr(value, "__dict__") and not isinstance(value, type):
        yield from ((f".{name}", item) for name, item in vars(value).items())
    for name in ("default_factory", "func", "args", "keywords", "__self__"):
        if not isinstance(value, type) and name in dir(type(value)):
            yield f".{name}", getattr(value, name)


def summary(get_state: Callable[[], Any], path: str) -> dict[str, str]:
    """Each plain value of a state, by path. One that differs from call to call is left out."""
    first, second = (dict(_leaves(get_state(), path, 0)) for _ in range(2))
    return {place: value for place, value in first.items() if second.get(place) == value}


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, torch.Tensor):
        local = getattr(value, "_local_tensor", value).detach().cpu().float().numpy()
        yield path, f"the tensor {hashlib.sha256(local.tobytes()).hexdigest()[:8]}"
    elif value is None or isinstance(value, int | float | str):
        yield path, repr(value)[:80]
    elif depth < _DEPTH:
        for step, item in [*_parts(value)][:_MOST_ITEMS]:
            yield from _leaves(item, path + step, depth + 1)


def first_loss(saved: Mapping[str, str], *restored: Mapping[str, str]) -> str | None:
    """The first value of `saved` that is in none of the `restored` summaries."""
    for path, value in saved.items():
        if all(each.get(path) != value for each in restored):
            return f"{path} was {value} when saved, and is {restored[-1].get(path, 'gone')} now"
    return None
