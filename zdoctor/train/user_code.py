"""Resolves the user's code: import paths in a config, and objects passed to `Trainer`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import OBJECT

# The key in `UserCode.objects` of the callbacks that were passed as objects. An error message
# uses it as a subject: "a callback cannot be sent to the ranks".
CALLBACKS = "a callback"


@dataclass
class UserCode:
    """Looks up the user's models, functions and datasets by config key. Each rank gets a copy."""

    # Searched first for modules and files.
    folders: list[str] = field(default_factory=list)
    # The objects passed to `Trainer`, by config key, such as "model.loss".
    objects: dict[str, Any] = field(default_factory=dict)

    def get(self, key: str, path: str | None) -> Any:
        """Return the object passed for `key`, or else the one that `path` names, or else None."""
        if path is None or key in self.objects:
            return self.objects.get(key)
        if path == OBJECT:
            raise UsageError(f"{key} was passed to zdoctor.Trainer as an object; pass it again.")
        location, _, name = path.rpartition(":")
        found: Any = self._import(key, path, location)
        for part in name.split("."):
            if not hasattr(found, part):
                raise UsageError(f"{key} is {path}, and {location} has no {name}.")
            found = getattr(found, part)
        return found

    def make(self, key: str, path: str | None, arguments: Mapping[str, Any]) -> Any:
        """Look up a function or class as `get` does, and call it with `arguments`.

        Any other object, such as a ready model or dataset, is returned as it is.
        """
        found = self.get(key, path)
        if not (inspect.isroutine(found) or isinstance(found, type | functools.partial)):
            if arguments:
                raise UsageError(f"{key} is not a function or class, so it takes no arguments.")
            return found
        try:
            # A function written in C may have no signature.
            with contextlib.suppress(ValueError):
                inspect.signature(found).bind(**arguments)
        except TypeError as error:
            raise UsageError(
                f"{key} is {path}, which does not accept the configured arguments: {error}."
            ) from None
        return found(**arguments)

    def _import(self, key: str, path: str, location: str) -> ModuleType:
        sys.path[:0] = [folder for folder in self.folders if folder not in sys.path]
        if location.endswith(".py"):
            files = (
                os.path.abspath(os.path.join(f, location)) for f in self.folders or [os.curdir]
            )
            if file := next(filter(os.path.isfile, files), None):
                return _import_file(file)
            raise UsageError(f"{key} is {path}, and there is no file {location}.")
        try:
            return importlib.import_module(location)
        except ModuleNotFoundError as error:
            raise UsageError(f"{key} is {path}, and there is no module {error.name}.") from error


@functools.cache
def _import_file(file: str) -> ModuleType:
    """Import a Python file once, under a module name that is not in use."""
    name = os.path.basename(file).removesuffix(".py")
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(file))
    spec.loader.exec_module(module)
    return module
