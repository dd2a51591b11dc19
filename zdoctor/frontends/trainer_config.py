"""zdoctor's own trainer config, for `train`, `probe` and `check` alike."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from typing import Any

from zdoctor.frontends import read
from zdoctor.frontends.kinds import kind_of
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.errors import UsageError
from zdoctor.model.job import FORMAT, Job
from zdoctor.model.setup import InvalidValue, Setup, StrayKey
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Known, Location
from zdoctor.syntax.dialects import parse_as
from zdoctor.syntax.files import Files, find
from zdoctor.syntax.tree import Entry, Map, Node, Refused, Scalar, Unparsable, is_none

_OVERRIDE = "--set"


def read_trainer_config(path: str, workspace: Workspace) -> Setup:
    root = workspace.parse(path, "zdoctor", "yaml")
    setup = Setup("zdoctor")
    if isinstance(root, Map):
        job = _read_job(root, setup)
        batch = read.lookup(root, "data.global_batch")
        setup.global_batch = Known(job.data.global_batch, batch.at if batch else root.at)
        setup.data_parallel_size = workspace.world_size()
    return setup


def load_job(path: str, overrides: Sequence[str] = ()) -> Job:
    """The config with each `KEY=VALUE` applied. Its first fault is a UsageError."""
    files = Files()
    try:
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist.")
        root = parse_as(files.text(path), path, "yaml")
        if kind_of(path, files) != "zdoctor" or not isinstance(root, Map):
            raise UsageError(
                f"{path} is not a zdoctor trainer config (it has no line 'zdoctor: {FORMAT}'), "
                "and train and probe run no other kind."
            )
        for override in overrides:
            _apply(root, override)
    except Unparsable as error:
        raise UsageError(f"{_place(error.at)}: {error.cause}.") from None
    except Refused as reason:
        raise UsageError(f"{path} was not read: {reason}.") from None

    setup = Setup("zdoctor")
    job = _read_job(root, setup)
    for stray in setup.stray_keys:
        name, guess = f"{stray.section}.{stray.name}".lstrip("."), nearest(stray.name, stray.valid)
        hint = f"did you mean {guess}?" if guess else f"the keys are {', '.join(stray.valid)}."
        raise UsageError(f"{_place(stray.at)}: {name} is not a setting; {hint}")
    for bad in setup.invalid_values:
        raise UsageError(f"{_place(bad.at)}: {bad.name} is {bad.found}, not {bad.expected}.")
    for twice in setup.duplicate_keys:
        raise UsageError(f"{_place(twice.last)}: {twice.name} is set twice; keep one.")
    if job.data.path and (found := find(job.data.path, path)):
        return dataclasses.replace(job, data=dataclasses.replace(job.data, path=found))
    return job


def _apply(root: Map, override: str) -> None:
    dotted, has_value, text = override.partition("=")
    if not (dotted and has_value):
        raise UsageError(f"{_OVERRIDE} {override} is not like optimizer.lr=1e-3.")
    *sections, key = dotted.split(".")
    at = Location(_OVERRIDE)
    for name in sections:
        section = root.node(name)
        if not isinstance(section, Map):
            section = Map(at)
            root.slots[name] = Entry(at, section)
        root = section
    root.slots[key] = Entry(at, parse_as(text, _OVERRIDE, "yaml"))


def _read_job(root: Map, setup: Setup) -> Job:
    version = root.slots.pop("zdoctor", Entry(root.at, Scalar(None)))
    if read.data(version.node) != FORMAT:
        _invalid("zdoctor", version, f"{FORMAT}, the format that this zdoctor reads", setup)
    setup.duplicate_keys += read.duplicates(root, "yaml")
    job = Job.from_dict(_read_section(root, Job(), "", setup))
    if job.model.width % job.model.heads:
        entry = read.lookup(root, "model.heads") or read.lookup(root, "model.width")
        heads = Entry(entry.at if entry else None, Scalar(job.model.heads))
        _invalid("model.heads", heads, f"a divisor of model.width, {job.model.width}", setup)
    if (conflict := job.conflict()) and (entry := read.lookup(root, conflict[0])):
        _invalid(conflict[0], entry, conflict[1], setup)
    return job


def _read_section(section: Map, defaults: Any, name: str, setup: Setup) -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(defaults)}
    values: dict[str, Any] = {}
    for key, entry in section.entries():
        key, dotted = str(key), f"{name}.{key}".lstrip(".")
        if key not in fields:
            setup.stray_keys.append(StrayKey(key, entry.at, name, "zdoctor", "refused", (*fields,)))
        elif not dataclasses.is_dataclass(default := getattr(defaults, key)):
            if expected := _unmet(entry.node, default, **fields[key].metadata):
                _invalid(dotted, entry, expected, setup)
            else:
                raw = read.data(entry.node)
                values[key] = raw if default is None else type(default)(raw)
        elif isinstance(entry.node, Map):
            values[key] = _read_section(entry.node, default, dotted, setup)
        elif not is_none(entry.node):
            _invalid(dotted, entry, "a section of keys", setup)
    return values


def _unmet(node: Node, default: object, least: int = 0, choices: Sequence[str] = ()) -> str | None:
    """What the value should have been, if it is not that."""
    raw = read.data(node)
    if choices:
        return None if raw in choices else f"one of {', '.join(choices)}"
    if default is None:
        return None if is_none(node) or isinstance(raw, str) else "a path"
    if isinstance(default, bool):
        return None if isinstance(raw, bool) else "true or false"
    number = None if isinstance(raw, bool | str) else read.number(raw)
    fits = number is not None and math.isfinite(number) and number >= least
    if isinstance(default, float):
        return None if fits else f"a number of at least {least}"
    return None if fits and read.integer(raw) is not None else f"a whole number of at least {least}"


def _invalid(name: str, entry: Entry, expected: str, setup: Setup) -> None:
    found = json.dumps(read.data(entry.node), default=str)
    setup.invalid_values.append(InvalidValue(name, entry.at, found, expected, "zdoctor"))


def _place(at: Location | None) -> str:
    return _OVERRIDE if at is None or at.path == _OVERRIDE else f"{at.path}:{at.line}"
