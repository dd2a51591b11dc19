"""Carries out a fix's edits of one file."""

from __future__ import annotations

import json
from collections.abc import Sequence

from zdoctor.fixes.document import SHARED_NODE, Document, Path, shape, shape_of_data
from zdoctor.fixes.repair import repaired
from zdoctor.fixes.source import Declined
from zdoctor.model.autofix import Edit, Number

_NULL = shape_of_data(None)


def edited(path: str, data: bytes, edits: Sequence[Edit]) -> bytes:
    """The file after all of `edits`, whose places are those in `data`. Raises Declined."""
    if edits[0].action == "repair":
        return repaired(path, data, drops_comments=edits[0].value == "true")
    document = Document(path, data)
    for edit, place in [(edit, _locate(document, edit)) for edit in edits]:
        value = json.loads(edit.value, parse_float=Number) if edit.value else None
        if edit.action == "assign":
            _assign(document, place, value)
        elif edit.action == "put":
            _put(document, place, edit.to.split("."), value)
        elif edit.action == "beside":
            _put(document, place[:-1], [_prefix(place, edit.key) + edit.to], value, after=place)
        elif edit.action == "remove":
            _require_own(document, place)
            document.delete(place)
        elif edit.action == "move":
            _move(document, place, edit.key.split("."), edit.to.split("."))
        else:
            _unite(document, place)
    return document.source.encode()


def _locate(document: Document, edit: Edit) -> Path:
    """A setting can be placed at the argument that fills it, so the key there must be its own."""
    assert edit.at is not None
    name = edit.key.rpartition(".")[2]
    if edit.action == "put":
        if (section := document.section_at(edit.at)) is not None:
            return section
    elif (path := document.key_at(edit.at)) and str(path[-1][0]).endswith(name):
        prefix = _prefix(path, name)
        if prefix in ("", "fsdp_") or prefix.endswith(".") or edit.action == "assign":
            return path
    raise Declined(f"{name or 'the section'} is not written as such on line {edit.at.line}")


def _prefix(path: Path, dotted: str) -> str:
    """What the key has before its name: `trainer.` to LightningCLI, `fsdp_` to Accelerate."""
    return str(path[-1][0]).removesuffix(dotted.rpartition(".")[2])


def _require_own(document: Document, path: Path) -> None:
    """Once it is gone, nothing else may come into force in its place."""
    key = str(path[-1][0])
    if document.inherits(path[:-1], key):
        raise Declined(SHARED_NODE)
    if path[-1][1] or document.child(path[:-1], key) != path:
        raise Declined(f"{key} is set twice")


def _assign(document: Document, path: Path, value: object) -> None:
    old = document.item(path)
    if isinstance(old.data, str) and "${" in old.data:
        raise Declined(f"{path[-1][0]} takes its value from elsewhere, through {old.data}")
    if shape(old) != shape_of_data(value):
        document.assign(path, value)


def _descend(document: Document, section: Path, keys: list[str]) -> tuple[Path, list[str]]:
    """The deepest of the sections above the last of `keys` that is there, and the keys left."""
    while len(keys) > 1:
        inner = document.child(section, keys[0])
        if inner is None and document.inherits(section, keys[0]):
            raise Declined(SHARED_NODE)
        if inner is None:
            break
        if shape(document.item(inner)) == _NULL:
            document.delete(inner)
            break
        section, keys = inner, keys[1:]
    return section, keys


def _put(
    document: Document, section: Path, keys: list[str], value: object, after: Path = ()
) -> None:
    section, keys = _descend(document, section, keys)
    if there := document.child(section, keys[0]):
        _assign(document, there, value)
    else:
        document.insert(section, keys, value, after)


def _move(document: Document, path: Path, old: list[str], new: list[str]) -> None:
    _require_own(document, path)
    shared = max(n for n in range(min(len(old), len(new))) if old[:n] == new[:n])
    left, keys = old[shared:-1], new[shared:]
    above = len(path) - 1 - len(left)
    if above < 0 or [key for key, _ in path[above:-1]] != left:
        raise Declined(f"{old[-1]} is not written inside {'.'.join(left)}")
    if prefix := _prefix(path, old[-1]):
        if left:
            raise Declined(f"{old[-1]} is written as {path[-1][0]}")
        keys = [prefix + ".".join(keys)]

    section, keys = _descend(document, path[:above], keys)
    there = document.child(section, keys[0])
    if there and shape(document.item(there)) == shape(document.item(path)):
        document.delete(path)
        return
    if there and shape(document.item(there)) == _NULL:
        document.delete(there)
    elif there or document.inherits(section, keys[0]):
        raise Declined(f"{'.'.join(new)} is set too, to another value")
    if section == path[:-1] and len(keys) == 1:
        document.rename(path, keys[0])
    else:
        document.carry(path, section, keys)


def _unite(document: Document, last: Path) -> None:
    key, earlier = last[-1]
    if not earlier:
        raise Declined(f"{key} is spelt in two ways")
    first = (*last[:-1], (key, earlier - 1))
    if shape(document.item(first)) == shape(document.item(last)):
        document.delete(last)
    else:
        _merge(document, first, last)
        document.delete(first)


def _merge(document: Document, lost: Path, kept: Path) -> None:
    """Takes to `kept` whatever only `lost` has."""
    if not document.item(lost).kind == document.item(kept).kind == "map":
        return
    if document.item(lost).target:
        raise Declined(SHARED_NODE)
    for key in dict.fromkeys(str(member.key) for member in document.item(lost).members):
        own, other = document.child(lost, key), document.child(kept, key)
        assert own is not None
        if other:
            _merge(document, own, other)
        elif not document.inherits(kept, key):
            document.carry(own, kept, [key])
