"""Keeps the earlier names of moved modules importable, for the files that store those names.

A checkpoint's manifest names its model's factory. A pickled report names the module of each of
its classes, and so does a Lightning checkpoint that holds a Preflight callback.
"""

from __future__ import annotations

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# Earlier module: (today's module, {earlier name: today's name}).
MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "zdoctor.api.checking": ("zdoctor.api.check", {}),
    "zdoctor.api.probing": ("zdoctor.api.probe", {}),
    "zdoctor.api.training": ("zdoctor.api.train", {}),
    "zdoctor.api.triaging": ("zdoctor.api.triage", {}),
    "zdoctor.model.machine": ("zdoctor.model.environment", {}),
    "zdoctor.model.mends": ("zdoctor.model.autofix", {"Mend": "Autofix"}),
    "zdoctor.model.runs": ("zdoctor.model.probe", {"CheckResult": "ProbeCheck"}),
    "zdoctor.train.examination": ("zdoctor.probes.worker", {}),
    "zdoctor.train.examination.guest": ("zdoctor.probes.worker.user_model", {}),
}


class MovedModuleFinder:
    """The last entry of `sys.meta_path`, so it is asked only about modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        target, renamed = MOVED[module.__name__]
        names = vars(import_module(target))
        vars(module).update({name: names[name] for name in names if not name.startswith("_")})
        vars(module).update({earlier: names[name] for earlier, name in renamed.items()})
