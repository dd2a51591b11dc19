"""What each release of a framework accepts: its arguments, config keys, defaults and imports.

scripts/write_history.py generates the files in `releases/`. A table is named after a class or
function, such as "trl.SFTConfig", or else in words, such as "deepspeed config". It groups its keys
by the range in which they hold. "4.41.0:5.0.0" runs from the first version up to, but not
including, the second, and "4.41.0:" has no end. A version outside the data counts as the nearest
release in it.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from zdoctor.model.versions import numbers

FOLDER = os.path.join(os.path.dirname(__file__), "releases")
PACKAGES = ("accelerate", "deepspeed", "lightning", "peft", "transformers", "trl")
# The defaults of an argument that has none, and of one whose default is not a constant.
REQUIRED, COMPUTED = "<required>", "<computed>"
# The key that says what a callable does with other keywords. Its value is `ANY` if they are passed
# on unseen, `IGNORED`, or the class of another package whose arguments are accepted too.
REST, ANY, IGNORED = "**", "any", "ignored"
# A version, or a function that gives the version of each package.
Versions = str | Callable[[str], str]

_OTHER_NAMES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


class Gap(NamedTuple):
    """The releases around a version that lacks a name. At least one of the two is set."""

    package: str
    # The release that removed the name, if an earlier one had it.
    removed_in: str | None
    # The next release that has it.
    added_in: str | None


class Signature(NamedTuple):
    """What a class or function accepts in the given versions."""

    defaults: dict[str, Any]
    # `ANY`, `IGNORED`, or None if other keywords are rejected.
    rest: str | None
    # The name of its table and those of its base classes in other packages, with their versions.
    tables: tuple[tuple[str, str], ...]


def releases(package: str) -> list[str]:
    """Return the package's final releases, oldest first. The list is empty for an unknown one."""
    listed = _line(package, "releases") if package in (*PACKAGES, "torch") else ""
    return str(listed).split()


def first_read(package: str) -> str:
    """Return the oldest release whose source was read."""
    return str(_line(package, "read from"))


def is_older(package: str, version: str) -> bool:
    """Return whether the version is older than any release that was read."""
    return package in PACKAGES and numbers(version) < numbers(first_read(package))


def is_newer(package: str, version: str) -> bool:
    """Return whether the version is newer than any release that was read."""
    return package in PACKAGES and numbers(version) > numbers(releases(package)[-1])


@cache
def package_of(name: str) -> str:
    """Return the package that a table or a dotted name belongs to."""
    return canonical(name).partition(".")[0].partition(" ")[0]


def canonical(dotted: str) -> str:
    """Return a dotted name as the data has it, which for Lightning starts with `lightning`."""
    top, dot, rest = dotted.partition(".")
    return f"{_OTHER_NAMES.get(top, top)}{dot}{rest}"


def scope_of(dotted: str) -> str:
    """Return the part of a package within which a class's name is unique."""
    parts = canonical(dotted).split(".")
    if parts[0] == "lightning":
        is_fabric = parts[1:2] in (["fabric"], ["Fabric"])
        return "lightning.fabric" if is_fabric else "lightning.pytorch"
    return ".".join(parts[:3]) if parts[:2] == ["trl", "experimental"] else parts[0]


@cache
def table_name(dotted: str) -> str:
    """Return the table for a class or function, whichever module it is imported from."""
    return f"{scope_of(dotted)}.{dotted.rpartition('.')[2]}"


@cache
def table(name: str, version: str) -> dict[str, Any] | None:
    """Return a table's keys and defaults in one release, or None if that has no such table.

    The result is cached, so do not modify it.
    """
    ranges = _ranges(name)
    at = _clamped(package_of(name), version) if ranges else ()
    parts = [keys for span, keys in ranges.items() if _covers(span, at)]
    return {key: value for keys in parts for key, value in keys.items()} if parts else None


@cache
def keys_of_any_release(name: str) -> frozenset[str]:
    return frozenset(key for keys in _ranges(name).values() for key in keys)


def gap(name: str, key: str, version: str) -> Gap | None:
    """Return where a table has `key`, if other releases have it and this one does not."""
    spans = [span for span, keys in _ranges(name).items() if key in keys]
    return _gap(package_of(name), spans, version)


def signature(dotted: str, versions: Versions, method: str = "") -> Signature | None:
    """Return the signature of a class, of its `method`, or of a function, if that is known.

    If `versions` is one version, a base class from another package is taken at its newest.
    """
    name = f"{table_name(dotted)}.{method}".rstrip(".")
    if not _ranges(name):
        return None
    version = versions if isinstance(versions, str) else versions(package_of(name))
    if (own := table(name, version)) is None:
        return None
    defaults, rest = {key: value for key, value in own.items() if key != REST}, own.get(REST)
    if rest in (None, ANY, IGNORED):
        return Signature(defaults, rest, ((name, version),))
    base = signature(rest, releases(package_of(rest))[-1] if versions == version else versions)
    base = base or Signature({}, ANY, ())
    return Signature(base.defaults | defaults, base.rest, ((name, version), *base.tables))


def arguments(dotted: str, versions: Versions) -> dict[str, Any] | None:
    """Return the default of each argument of a class or function, such as "trl.SFTConfig"."""
    found = signature(dotted, versions)
    return found.defaults if found else None


def missing(dotted: str, version: str) -> Gap | None:
    """Return where a module has the last name of `dotted`, if this release lacks it.

    A name that no release has gives None, because the data has only names that came or went.
    """
    return _gap(package_of(dotted), _import_spans(dotted), version)


def comes_or_goes(dotted: str) -> bool:
    """Return whether only some releases have this import."""
    return bool(_import_spans(dotted))


@cache
def module_with(package: str, name: str, version: str) -> str | None:
    """Return the least nested module that has gained `name` by this release, if there is one."""

    def keys_of(file: str, word: str) -> list[str]:
        lines = _read(file).decode().split("\n")
        return sorted((line.split('"')[1] for line in lines if word in line), key=len)

    for module in keys_of(f"{package}-imports", name):
        dotted = f"{module}.{name}"
        if comes_or_goes(dotted) and not (missing(dotted, version) or missing(module, version)):
            return module
    # The data has no imports for a module whose names have never changed, but it has its classes.
    classes = (key for key in keys_of(package, f'.{name}":') if table(key, version) is not None)
    return next((scope_of(key) for key in classes if scope_of(key).startswith("trl.")), None)


@cache
def _import_spans(dotted: str) -> list[str]:
    module, _, name = canonical(dotted).rpartition(".")
    package = package_of(dotted)
    ranges = _line(f"{package}-imports", module) if package in PACKAGES else None
    return [span for span, names in (ranges or {}).items() if f" {name} " in f" {names} "]


def _gap(package: str, spans: Iterable[str], version: str) -> Gap | None:
    spans = list(spans)
    at = _clamped(package, version) if spans else ()
    if not spans or any(_covers(span, at) for span in spans):
        return None
    starts, ends = zip(*(span.split(":") for span in spans), strict=True)
    removed = max((end for end in ends if end and numbers(end) <= at), key=numbers, default=None)
    added = min((start for start in starts if numbers(start) > at), key=numbers, default=None)
    return Gap(package, removed and _shown(removed), added and _shown(added))


def _shown(version: str) -> str:
    return version.removesuffix(".0")


def _covers(span: str, at: tuple[int, ...]) -> bool:
    start, end = span.split(":")
    return numbers(start) <= at and not (end and numbers(end) <= at)


def _clamped(package: str, version: str) -> tuple[int, ...]:
    return max(numbers(version), numbers(first_read(package)))


def _ranges(name: str) -> dict[str, dict[str, Any]]:
    package = package_of(name)
    return (_line(package, name) if package in PACKAGES else None) or {}


@cache
def _line(file: str, key: str) -> Any:
    """Parse one entry of a file. Each has a line of its own, so the rest need not be parsed."""
    data, label = _read(file), f'\n"{key}":'.encode()
    if (start := data.find(label)) < 0:
        return None
    start += len(label)
    return json.loads(data[start : data.index(b"\n", start)].rstrip(b",\r"))


@cache
def _read(file: str) -> bytes:
    with open(os.path.join(FOLDER, f"{file}.json"), "rb") as opened:
        return opened.read()
