"""Applies the edits of one autofix to one file."""

from __future__ import annotations

import json
from collections.abc import Sequence

from zdoctor.fixes.document import SHARED_NODE, Document, KeyPath, shape, shape_of_data
from zdoctor.fixes.repair import repair_syntax
from zdoctor.fixes.source import CannotFix
from zdoctor.model.autofix import Edit, Number

_NULL = shape_of_data(None)


def apply_edits(path: str, data: bytes, edits: Sequence[Edit]) -> bytes:
    """Return the file's bytes after all of `edits`, or raise `CannotFix`.

    Every edit's location refers to `data`, before any of the edits is applied.
    """
    if edits[0].action == "repair":
        return repair_syntax(path, data, drops_comments=edits[0].value == "true")
    document = Document(path, data)
    for edit, key_path in [(edit, _locate(document, edit)) for edit in edits]:
        value = json.loads(edit.value, parse_float=Number) if edit.value else None
        if edit.action == "assign":
            _assign(document, key_path, value)
        elif edit.action == "put":
            _put(document, key_path, edit.to.split("."), value)
        elif edit.action == "beside":
            _put(
                document,
                key_path[:-1],
                [_prefix(key_path, edit.key) + edit.to],
                value,
                after=key_path,
            )
        elif edit.action == "remove":
            _require_removable(document, key_path)
            document.delete(key_path)
        elif edit.action == "move":
            _move(document, key_path, edit.key.split("."), edit.to.split("."))
        else:
            _merge_duplicates(document, key_path)
    return document.source.encode()


def _locate(document: Document, edit: Edit) -> KeyPath:
    """Return the path of the key or section that an edit applies to.

    A setting's location can be that of the argument which supplies its value, so this checks that
    the key at that location has the expected name.
    """
    assert edit.at is not None
    name = edit.key.rpartition(".")[2]
    if edit.action == "put":
        if (section := document.section_at(edit.at)) is not None:
            return section
    elif (path := document.key_at(edit.at)) and str(path[-1][0]).endswith(name):
        prefix = _prefix(path, name)
        if prefix in ("", "fsdp_") or prefix.endswith(".") or edit.action == "assign":
            return path
    raise CannotFix(f"line {edit.at.line} does not set {name or 'the section'} directly")


def _prefix(path: KeyPath, dotted: str) -> str:
    """Return the key's prefix, such as `trainer.` in LightningCLI or `fsdp_` in Accelerate."""
    return str(path[-1][0]).removesuffix(dotted.rpartition(".")[2])


def _require_removable(document: Document, path: KeyPath) -> None:
    """Raise `CannotFix` if a duplicate or merged key would remain after this one is removed."""
    key = str(path[-1][0])
    if document.inherits(path[:-1], key):
        raise CannotFix(SHARED_NODE)
    if path[-1][1] or document.child(path[:-1], key) != path:
        raise CannotFix(f"{key} is set twice in the same section")


def _assign(document: Document, path: KeyPath, value: object) -> None:
    old = document.item(path)
    if isinstance(old.data, str) and "${" in old.data:
        raise CannotFix(f"{path[-1][0]} gets its value from the interpolation {old.data}")
    if shape(old) != shape_of_data(value):
        document.assign(path, value)


def _descend(document: Document, section: KeyPath, keys: list[str]) -> tuple[KeyPath, list[str]]:
    """Descend through the sections in `keys` that exist. Return the last and the keys left.

    An empty (null) section on the way is deleted, so that the caller can create it again.
    """
    while len(keys) > 1:
        inner = document.child(section, keys[0])
        if inner is None and document.inherits(section, keys[0]):
            raise CannotFix(SHARED_NODE)
        if inner is None:
            break
        if shape(document.item(inner)) == _NULL:
            document.delete(inner)
            break
        section, keys = inner, keys[1:]
    return section, keys


def _put(
    document: Document, section: KeyPath, keys: list[str], value: object, after: KeyPath = ()
) -> None:
    section, keys = _descend(document, section, keys)
    if existing := document.child(section, keys[0]):
        _assign(document, existing, value)
    else:
        document.insert(section, keys, value, after)


def _move(document: Document, path: KeyPath, old: list[str], new: list[str]) -> None:
    """Rename or move a key. `old` and `new` are the parts of its dotted names."""
    _require_removable(document, path)
    shared = max(n for n in range(min(len(old), len(new))) if old[:n] == new[:n])
    old_parents, keys = old[shared:-1], new[shared:]
    above = len(path) - 1 - len(old_parents)
    if above < 0 or [key for key, _ in path[above:-1]] != old_parents:
        raise CannotFix(f"{old[-1]} is not nested under {'.'.join(old_parents)} in the file")
    if prefix := _prefix(path, old[-1]):
        if old_parents:
            raise CannotFix(f"{old[-1]} is written as {path[-1][0]}, which cannot be moved")
        keys = [prefix + ".".join(keys)]

    section, keys = _descend(document, path[:above], keys)
    existing = document.child(section, keys[0])
    if existing and shape(document.item(existing)) == shape(document.item(path)):
        document.delete(path)
        return
    if existing and shape(document.item(existing)) == _NULL:
        document.delete(existing)
    elif existing or document.inherits(section, keys[0]):
        raise CannotFix(f"{'.'.join(new)} is already set to a different value")
    if section == path[:-1] and len(keys) == 1:
        document.rename(path, keys[0])
    else:
        document.move(path, section, keys)


def _merge_duplicates(document: Document, last: KeyPath) -> None:
    """Replace two equal keys with one: the last value, or the merge of two sections."""
    key, earlier = last[-1]
    if not earlier:
        raise CannotFix(f"{key} is set twice, under two different spellings")
    first = (*last[:-1], (key, earlier - 1))
    if shape(document.item(first)) == shape(document.item(last)):
        document.delete(last)
    else:
        _merge(document, first, last)
        document.delete(first)


def _merge(document: Document, earlier: KeyPath, last: KeyPath) -> None:
    """Recursively move into the section `last` every key that only `earlier` has."""
    if not document.item(earlier).kind == document.item(last).kind == "map":
        return
    if document.item(earlier).target:
        raise CannotFix(SHARED_NODE)
    for key in dict.fromkeys(str(member.key) for member in document.item(earlier).members):
        source_key, target_key = document.child(earlier, key), document.child(last, key)
        assert source_key is not None
        if target_key:
            _merge(document, source_key, target_key)
        elif not document.inherits(last, key):
            document.move(source_key, last, [key])
