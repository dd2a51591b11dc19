"""The submodules and layer classes of each type of Transformers model.

scripts/dump_architectures.py generates the table. Its lists are upper bounds: they have every name
that some config of the type can lead to.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from zdoctor.facts import facts
from zdoctor.model.spec import ModelSpec
from zdoctor.model.values import Known, Unknown, Value, known_or

# PEFT translates these names for the experts, whose weights Transformers 5 has fused.
_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


class Architecture(NamedTuple):
    """The names that can occur in one type of model."""

    model_type: str
    modules: frozenset[str]
    classes: frozenset[str]


def architecture_of(model: ModelSpec, version: str | None = None) -> Value[Architecture]:
    """Return the model's architecture, located at its config. `version` is that of Transformers."""
    if not isinstance(model.loader, Known):
        return model.loader
    name = known_or(model.name, "the model")
    stated = model.config.text("model_type")
    if model.loader.value.startswith("Auto"):
        if not isinstance(stated, Known):
            return stated if isinstance(stated, Unknown) else Unknown(f"the model_type of {name}")
        kind, at = stated.value, stated.at
    else:
        kind, at = _type_of_class(model.loader.value) or model.loader.value, model.loader.at
        if isinstance(stated, Known) and _entry(stated.value) is _entry(kind):
            kind, at = stated.value, stated.at
    trusts_code = model.options.flag("trust_remote_code")
    if isinstance(model.config["auto_map"], Known) and known_or(trusts_code, True):
        return Unknown(f"the layers of {name}, which comes with its own code")

    entries = [_entry(kind)]
    if entries[0] and entries[0].get("is_composite"):
        sections = {key: known_or(model.config[key], None) for key in model.config}
        entries += [*map(_entry, _part_types(sections))] or [None]
    found = [entry for entry in entries if entry]
    modules = {module for entry in found for module in entry["modules"].split()}
    # Transformers 5 renamed the layers of experts and of vision encoders.
    may_differ = (len(entries) > 1 or "experts" in modules) and not _is_same_major(version)
    if len(found) < len(entries) or may_differ:
        return Unknown(f"the layers of the model type {kind}, which zdoctor does not know")
    if "experts" in modules:
        modules.update(_EXPERT_LAYERS)
    classes = frozenset(cls for entry in found for cls in _classes(entry))
    return Known(Architecture(kind, frozenset(modules), classes), at)


def has_lora_default(model_type: str) -> bool:
    """Return whether PEFT chooses `target_modules` for this type, in its newest version."""
    return model_type in facts("architectures")["lora_defaults"].split()


def classes_beside(cls: str) -> frozenset[str] | None:
    """Return all classes of the model that has the class `cls`, or None if they are not known."""
    entry = _entry(_type_of_class(cls) or "")
    return _classes(entry) if entry and not entry.get("is_composite") else None


def is_known_class(name: str) -> bool:
    return _type_of_class(name) is not None


def _type_of_class(name: str) -> str | None:
    kinds = (k for k, e in _entries() if name.startswith(e["prefix"]) and name in _classes(e))
    return next(kinds, None)


def _entries() -> Iterator[tuple[str, dict[str, Any]]]:
    types = facts("architectures")["types"]
    return ((kind, entry) for kind, entry in types.items() if isinstance(entry, dict))


def _entry(kind: str) -> dict[str, Any] | None:
    types = facts("architectures")["types"]
    entry = types.get(kind)
    found: dict[str, Any] | None = types[entry] if isinstance(entry, str) else entry
    return found


def _classes(entry: dict[str, Any]) -> frozenset[str]:
    return frozenset(entry["prefix"] + rest for rest in entry["classes"].split(" "))


def _part_types(config: dict[str, Any]) -> Iterator[str]:
    """Yield the type of each model that a composite's config describes, or "" if it names none."""
    for key, section in config.items():
        if isinstance(section, dict) and key.endswith("_config") and "quantization" not in key:
            yield str(section.get("model_type", ""))


def _is_same_major(version: str | None) -> bool:
    listed = facts("architectures")["transformers"]
    return version is None or version.partition(".")[0] == listed.partition(".")[0]
