"""Load zdoctor's own trainer config, for `train`, `probe` and `check`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

from zdoctor.frontends import read
from zdoctor.frontends.file_types import kind_of
from zdoctor.frontends.trainer_config import deepspeed, defaults
from zdoctor.frontends.trainer_config.keys import read_section, record_invalid
from zdoctor.frontends.workspace import References, Workspace
from zdoctor.model.errors import UsageError
from zdoctor.model.settings import Settings
from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.model.train_config import FORMAT, FORMATS, TrainConfig, zero_stage
from zdoctor.model.values import Known, Location
from zdoctor.parsers.dialects import parse_as
from zdoctor.parsers.files import find, folders_above
from zdoctor.parsers.tree import Entry, Map, NotAnalyzed, Scalar, UnknownNode, Unparsable, text_of

_OVERRIDE = "--set"
_INLINE = "the config"


def read_file(path: str, workspace: Workspace) -> Setup:
    """Read a trainer config for `check`. Errors are recorded for the rules, and not raised."""
    root = workspace.parse(path, "zdoctor", "yaml")
    return _read_config(root, workspace)[1] if isinstance(root, Map) else Setup("zdoctor")


def load_config(config: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> TrainConfig:
    """Load a config with each `KEY=VALUE` override applied. Raises UsageError if it is invalid."""
    return load_setup(config, overrides, Workspace(None, None, {}))[0]


def load_setup(
    config: str | Mapping[str, Any], overrides: Sequence[str], workspace: Workspace
) -> tuple[TrainConfig, Setup]:
    """Load a config with each `KEY=VALUE` override applied, and return it with its Setup.

    `config` is a path or a mapping of keys. Raises UsageError for the first error that prevents a
    TrainConfig from being built.
    """
    path = config if isinstance(config, str) else _INLINE
    try:
        root = _parse_file(config, workspace) if isinstance(config, str) else _parse_keys(config)
        workspace.kinds[path] = "zdoctor"
        for override in overrides:
            _apply(root, override, workspace)
    except Unparsable as error:
        raise UsageError(f"{_format_location(error.at)}: {error.cause}.") from None
    except NotAnalyzed as reason:
        raise UsageError(f"{path} was not read: {reason}.") from None
    train_config, setup = _read_config(root, workspace)
    _raise_first_error(setup, workspace)
    setup.releases = workspace.releases
    return _resolve_paths(train_config, path), setup


def _parse_file(path: str, workspace: Workspace) -> Map:
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist.")
    root = parse_as(workspace.files.text(path), path, "yaml")
    if kind_of(path, workspace.files) != "zdoctor" or not isinstance(root, Map):
        raise UsageError(
            f"{path} is not a zdoctor trainer config (it has no line 'zdoctor: {FORMAT}'), "
            "and zdoctor train accepts no other kind of config."
        )
    return root


def _parse_keys(keys: Mapping[str, Any]) -> Map:
    try:
        text = json.dumps({"zdoctor": FORMATS[0], **keys}, default=os.fspath)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the config may hold only plain values and paths: {error}.") from None
    root = parse_as(text, _INLINE, "json")
    assert isinstance(root, Map)
    return root


def _apply(root: Map, override: str, workspace: Workspace) -> None:
    dotted, has_value, text = override.partition("=")
    if not (dotted and has_value):
        raise UsageError(f"{_OVERRIDE} {override} must be KEY=VALUE, such as optimizer.lr=1e-3.")
    if dotted.startswith("deepspeed."):
        _inline_deepspeed(root, workspace)
    deepspeed.put(root, dotted, Entry(Location(_OVERRIDE), parse_as(text, _OVERRIDE, "yaml")))


def _inline_deepspeed(root: Map, workspace: Workspace) -> Map | None:
    """Replace a `deepspeed` path with the parsed file, and return the DeepSpeed config, if any."""
    entry = root.get("deepspeed")
    if entry and text_of(entry.node):
        node = References(workspace, os.curdir, set(), {}).config(entry, "deepspeed", "hjson")
        # If the file could not be read, the workspace already holds the reason.
        root.slots["deepspeed"] = entry._replace(
            node=Scalar(None) if isinstance(node, UnknownNode) else node
        )
    node_now = root.node("deepspeed")
    return node_now if isinstance(node_now, Map) else None


def _read_config(root: Map, workspace: Workspace) -> tuple[TrainConfig, Setup]:
    setup = Setup("zdoctor", root.at)
    version = root.get("zdoctor") or Entry(root.at, Scalar(None))
    number = next((each for each in FORMATS if each == read.data(version.node)), None)
    if number is None:
        expected = f"{' or '.join(map(str, FORMATS))}, the config formats that this version reads"
        record_invalid("zdoctor", version, expected, setup)
    duplicates = read.duplicates(root, "yaml")
    setup.duplicate_keys += [d for d in duplicates if not d.name.startswith("deepspeed.")]
    if config := _inline_deepspeed(root, workspace):
        deepspeed.merge_settings(root, config, workspace.gpus, setup)

    train_config = defaults.complete(read_section(root, TrainConfig(), "", setup), number or 1)
    for key in ("name", "momentum", "beta1", "beta2", "eps", "fused"):
        if train_config.optimizer.factory and (entry := read.lookup(root, f"optimizer.{key}")):
            expected = "left out, since optimizer.factory takes only optimizer.arguments"
            record_invalid(f"optimizer.{key}", entry, expected, setup)
    if train_config.model.is_built_in and train_config.model.width % train_config.model.heads:
        entry = read.lookup(root, "model.heads") or read.lookup(root, "model.width")
        heads = Entry(entry.at if entry else None, Scalar(train_config.model.heads))
        record_invalid(
            "model.heads", heads, f"a divisor of model.width, {train_config.model.width}", setup
        )
    if (conflict := train_config.conflict()) and (entry := read.lookup(root, conflict[0])):
        record_invalid(conflict[0], entry, conflict[1], setup)

    batch = read.lookup(root, "data.global_batch")
    setup.global_batch = Known(train_config.data.global_batch, batch.at if batch else root.at)
    setup.data_parallel_size = workspace.world_size()
    if (
        config
        and train_config.deepspeed is not None
        and zero_stage(train_config.strategy) is not None
    ):
        deepspeed.read_into_setup(config, train_config, workspace, setup)
        train_config = replace(
            train_config, deepspeed=deepspeed.forwarded_settings(config, train_config)
        )
    setup.arguments = _with_defaults(root, train_config)
    return train_config, setup


def _with_defaults(root: Map, train_config: TrainConfig) -> Settings:
    """Return every setting of the trainer by its dotted key, located if the config has it."""
    settings = Settings(root.at)

    def add(section: Any, prefix: str) -> None:
        for name, value in vars(section).items():
            entry = read.lookup(root, key := prefix + name)
            if is_dataclass(value):
                add(value, f"{key}.")
            elif isinstance(value, str | int | float | list):
                plain = tuple(value) if isinstance(value, list) else value
                settings.values[key] = Known(plain, entry.at if entry else None)

    add(train_config, "")
    return settings


def _raise_first_error(setup: Setup, workspace: Workspace) -> None:
    """Raise UsageError for the first error that makes the config unusable. Rules find the rest."""
    for fault in workspace.faults.missing_files:
        raise UsageError(f"{_format_location(fault.at)}: {fault.message} does not exist.")
    for fault in workspace.faults.unparsable_files:
        raise UsageError(f"{_format_location(fault.at)}: {fault.message}.")
    for path, reason in workspace.unchecked.items():
        raise UsageError(f"{path} was not read: {reason}.")
    for unknown_key in (each for each in setup.stray_keys if each.consumer == "zdoctor"):
        name, guess = (
            f"{unknown_key.section}.{unknown_key.name}".lstrip("."),
            nearest(unknown_key.name, unknown_key.valid),
        )
        hint = (
            f"did you mean {guess}?" if guess else f"the keys are {', '.join(unknown_key.valid)}."
        )
        raise UsageError(f"{_format_location(unknown_key.at)}: {name} is not a setting; {hint}")
    for bad in (each for each in setup.invalid_values if each.consumer == "zdoctor"):
        raise UsageError(
            f"{_format_location(bad.at)}: {bad.name} is {bad.found}, not {bad.expected}."
        )
    for twice in (each for each in setup.duplicate_keys if each.reader == "yaml"):
        raise UsageError(f"{_format_location(twice.last)}: {twice.name} is set twice; keep one.")


def _resolve_paths(train_config: TrainConfig, path: str) -> TrainConfig:
    """Resolve relative paths from the working directory, then from the config's folder upwards."""

    def file(name: str | None) -> str | None:
        return name and (find(name, path) or folder(name))

    def folder(name: str | None) -> str | None:
        if not name or os.path.isdir(name):
            return name
        candidates = (os.path.join(above, name) for above in folders_above(path))
        return next((c for c in candidates if os.path.isdir(c)), name)

    return replace(
        train_config,
        model=replace(train_config.model, pretrained=folder(train_config.model.pretrained)),
        data=replace(
            train_config.data,
            path=file(train_config.data.path),
            tokenizer=folder(train_config.data.tokenizer),
        ),
        validation=replace(train_config.validation, path=file(train_config.validation.path)),
    )


def _format_location(at: Location | None) -> str:
    if at is None or at.path in (_OVERRIDE, _INLINE):
        return at.path if at else _OVERRIDE
    return f"{at.path}:{at.line}"
