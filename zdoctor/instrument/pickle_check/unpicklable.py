"""Finds the values inside an object that cannot be pickled or written as JSON."""

from __future__ import annotations

import inspect
import json
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from zdoctor.model.pickle_check import SaveAttempt, UnpicklableValue

Save = Callable[[Any], None]
_MAX_DEPTH = 40


class _Pickler(pickle.Pickler):
    """Pickles like `torch.save`, but skips the contents of tensors."""

    def persistent_id(self, value: Any) -> int | None:
        return 0 if isinstance(value, torch.TypedStorage | torch.UntypedStorage) else None


def dump_pickle(value: Any) -> None:
    """Raise if `value` cannot be pickled."""
    with open(os.devnull, "wb") as devnull:
        _Pickler(devnull, torch.serialization.DEFAULT_PROTOCOL).dump(value)


def dump_json(value: Any) -> None:
    """Raise if `value` cannot be written as JSON."""
    json.dumps(value, sort_keys=True)


def attempt(
    holder: str,
    owner: object,
    get: Callable[[], Any],
    *,
    is_always_saved: bool = True,
    path: str | None = None,
    save: Save = dump_pickle,
) -> SaveAttempt:
    """Get one part of a checkpoint with `get`, and return the result of serializing it.

    If `get` raises, the result is undecided rather than a failure, because the part may exist only
    after a training step or a validation run.
    """
    try:
        value = get()
    except Exception as error:
        needs = f"a completed training step; before one, {holder} raises {format_error(error)}"
        return SaveAttempt(holder, owner, is_always_saved, [], needs)
    return SaveAttempt(holder, owner, is_always_saved, find(value, path or holder, save))


def format_error(error: Exception) -> str:
    """Return an exception's type and message on one line, truncated."""
    message = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {message[:300]}{'...' * (len(message) > 300)}"


def find(value: Any, path: str, save: Save = dump_pickle) -> list[UnpicklableValue]:
    """Return the deepest values inside `value` that `save` fails on, with their attribute paths.

    Every failing item of a dictionary, list or tuple is returned, but only the first failing
    attribute of any other object.
    """
    problem = "cannot be pickled" if save is dump_pickle else "cannot be written as JSON"
    # Keyed by id(). Holding each value keeps its id from being reused.
    failed: dict[int, Any] = {}

    def visit(value: Any, path: str, depth: int) -> Iterator[UnpicklableValue]:
        if id(value) in failed or not _fails(value, save):
            return
        failed[id(value)] = value
        is_plain = isinstance(value, dict | list | tuple)
        is_walked = is_plain or (save is dump_pickle and not _fails(type(value), save))
        is_explained = False
        for step, item in parts(value) if is_walked and depth < _MAX_DEPTH else ():
            # A reference back to a value that already failed is not a separate cause.
            is_explained |= id(item) in failed
            for culprit in visit(item, path + step, depth + 1):
                is_explained = True
                yield culprit
                if not is_plain:
                    return
        if not is_explained:
            yield UnpicklableValue(path, _describe(value), problem, value)

    found = [*visit(value, path, 0)]
    return found or [UnpicklableValue(path, _describe(value), problem, value)] * bool(failed)


def _fails(value: Any, save: Save) -> bool:
    try:
        save(value)
    except Exception:
        return True
    return False


def _describe(value: Any) -> str:
    """Return a phrase such as "a lambda" that names `value` in a message."""
    if inspect.isfunction(value):
        if value.__name__ == "<lambda>":
            return "a lambda"
        return f"the {'nested ' * ('<locals>' in value.__qualname__)}function {value.__name__}"
    cls = value if isinstance(value, type) else type(value)
    name = f"threading.{cls.__name__.title()}" if cls.__module__ == "_thread" else cls.__name__
    if "<locals>" in cls.__qualname__:
        return f"{'an instance of ' * (cls is not value)}{name}, a class defined inside a function"
    if isinstance(value, dict):
        return "a dictionary with an unsupported key"
    return f"the class {name}" if cls is value else f"a{'n' * (name[0] in 'AEIOUaeiou')} {name}"


def parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each object that is pickled with `value`, after the path suffix that reaches it."""
    if isinstance(value, type) or inspect.isfunction(value) or inspect.ismodule(value):
        return
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in list(value.items()))
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif not inspect.ismethod(value):
        yield from ((f".{name}", item) for name, item in _attributes(value).items())
    for name in ("default_factory", "func", "args", "keywords", "__self__"):
        if name in dir(type(value)):
            yield f".{name}", getattr(value, name, None)


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    try:
        # Attributes that `__getstate__` leaves out are never pickled.
        state = value.__getstate__()
        states = state if isinstance(state, tuple) else [state]
        found = {k: v for each in states if isinstance(each, dict) for k, v in each.items()}
    except Exception:
        pass
    if isinstance(value, torch.nn.Module):
        return {**value._parameters, **value._buffers, **value._modules, **found}
    return found
