"""The user's own code: what a config names by import path, or a `Trainer` was handed."""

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

# The key of the callbacks that came as objects. Those that the config names come beside them.
CALLBACKS = "a callback"


@dataclass
class UserCode:
    # Where modules and files are looked for first.
    folders: list[str] = field(default_factory=list)
    # By config key, such as "model.loss".
    objects: dict[str, Any] = field(default_factory=dict)

    def get(self, key: str, path: str | None) -> Any:
        """What the setting `key`, whose value is `path`, stands for."""
        if path is None or key in self.objects:
            return self.objects.get(key)
        if path == OBJECT:
            raise UsageError(f"{key} was an object given to zdoctor.Trainer; give it again.")
        location, _, name = path.rpartition(":")
        found: Any = self._import(key, path, location)
        for part in name.split("."):
            if not hasattr(found, part):
                raise UsageError(f"{key} is {path}, and {location} has no {name}.")
            found = getattr(found, part)
        return found

    def make(self, key: str, path: str | None, arguments: Mapping[str, Any]) -> Any:
        """The result of a function or class. Anything else is taken as made already."""
        found = self.get(key, path)
        if not (inspect.isroutine(found) or isinstance(found, type | functools.partial)):
            if arguments:
                raise UsageError(f"{key} is no function or class, and takes no arguments.")
            return found
        try:
            # A function that is written in C may have no signature.
            with contextlib.suppress(ValueError):
                inspect.signature(found).bind(**arguments)
        except TypeError as error:
            raise UsageError(f"{key} is {path}, which its arguments do not fit: {error}.") from None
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
    name = os.path.basename(file).removesuffix(".py")
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(file))
    spec.loader.exec_module(module)
    return module
