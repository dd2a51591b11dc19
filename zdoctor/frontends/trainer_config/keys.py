"""Validate a trainer config against the types and limits that `TrainConfig` declares."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from zdoctor.frontends import read
from zdoctor.model.setup import InvalidValue, Setup, UnknownKey
from zdoctor.model.train_config import OBJECT
from zdoctor.parsers.tree import Entry, Map, Node, Seq, is_none

_IMPORT_PATH = re.compile(r"(.+\.py|[^\W\d]\w*(\.\w+)*):[^\W\d]\w*(\.\w+)*")


def _is_text(raw: object) -> bool:
    return isinstance(raw, str) and "\0" not in raw


def _is_import_path(raw: object) -> bool:
    return raw == OBJECT or (isinstance(raw, str) and bool(_IMPORT_PATH.fullmatch(raw)))


def _is_mapping(raw: object) -> bool:
    """Return whether `raw` is a dict that survives JSON, the format for ranks and checkpoints."""
    try:
        return isinstance(raw, dict) and json.loads(json.dumps(raw)) == raw
    except (TypeError, ValueError):
        return False


def _are_calls(raw: object) -> bool:
    if isinstance(raw, list):
        return all(map(_is_import_path, raw)) and len(set(raw)) == len(raw)
    return isinstance(raw, dict) and all(
        _is_import_path(path) and _is_mapping(arguments or {}) for path, arguments in raw.items()
    )


def _is_steps(raw: object) -> bool:
    number = None if isinstance(raw, bool | str) else read.number(raw)
    return number is not None and number >= 0 and (number < 1 or read.integer(raw) is not None)


_FORMS: dict[str, tuple[Callable[[object], bool], str]] = {
    "path": (_is_text, "a path"),
    "name": (_is_text, "a name"),
    "import": (_is_import_path, "an import path, such as package.module:name or file.py:name"),
    "names": (lambda raw: isinstance(raw, list) and all(map(_is_text, raw)), "a list of names"),
    "mapping": (_is_mapping, "a section of plain values with string keys"),
    "calls": (_are_calls, "a list of import paths, or a section of them with their arguments"),
    "steps": (_is_steps, "a whole number of at least 0, or a fraction below 1"),
    "deepspeed": (_is_mapping, "a DeepSpeed config, or its path"),
}


def data_of(node: Node) -> object:
    """Return the node as plain data, like `read.data` but with no limit on its size.

    That is safe for a parser's tree, which has no cycles and is already bounded.
    """
    if isinstance(node, Map):
        return {key: data_of(entry.node) for key, entry in node.entries()}
    return [*map(data_of, node.items)] if isinstance(node, Seq) else read.data(node)


def read_section(section: Map, defaults: Any, name: str, setup: Setup) -> dict[str, Any]:
    """Return the section's valid values, and record invalid values and unknown keys in `setup`.

    `defaults` is an instance of the section's dataclass, and `name` is the section's dotted path.
    """
    fields = {field.name: field for field in dataclasses.fields(defaults)}
    values: dict[str, Any] = {}
    for key, entry in section.entries():
        key, dotted = str(key), f"{name}.{key}".lstrip(".")
        if dotted == "zdoctor":
            continue
        if key not in fields:
            setup.stray_keys.append(
                UnknownKey(key, entry.at, name, "zdoctor", "refused", (*fields,))
            )
            continue
        default, limits, raw = getattr(defaults, key), fields[key].metadata, data_of(entry.node)
        is_optional = dataclasses.is_dataclass(default) or limits.get("form", "steps") != "steps"
        if is_none(entry.node) and is_optional:
            continue
        if dataclasses.is_dataclass(default):
            if isinstance(entry.node, Map):
                values[key] = read_section(entry.node, default, dotted, setup)
            else:
                record_invalid(dotted, entry, "a section of keys", setup)
        elif expected := _unmet_requirement(raw, default, **limits):
            record_invalid(dotted, entry, expected, setup)
        elif limits.get("form") == "calls" and isinstance(raw, list):
            values[key] = dict.fromkeys(raw)
        else:
            values[key] = raw if "form" in limits else type(default)(raw)
    return values


def _unmet_requirement(
    raw: object,
    default: object,
    least: int = 0,
    below: float = math.inf,
    choices: Sequence[str] = (),
    form: str | None = None,
) -> str | None:
    """Return a description of the valid values if `raw` is invalid, or None if it is valid."""
    if form:
        fits, expected = _FORMS[form]
        return None if fits(raw) else expected
    if choices:
        return None if raw in choices else f"one of {', '.join(choices)}"
    if isinstance(default, bool):
        return None if isinstance(raw, bool) else "true or false"
    number = None if isinstance(raw, bool | str) else read.number(raw)
    is_within = number is not None and least <= number < below
    limits = f"of at least {least}" + (f" and below {below}" if below < math.inf else "")
    if isinstance(default, float):
        return None if is_within else f"a number {limits}"
    return None if is_within and read.integer(raw) is not None else f"a whole number {limits}"


def record_invalid(name: str, entry: Entry, expected: str, setup: Setup) -> None:
    found = json.dumps(read.data(entry.node), default=str, skipkeys=True)
    found = "given" if name == "deepspeed" and isinstance(entry.node, Map) else found
    setup.invalid_values.append(InvalidValue(name, entry.at, found, expected, "zdoctor"))
