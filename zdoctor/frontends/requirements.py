"""Interpret a project's requirements: which releases they allow, and which one they select."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from zdoctor.frontends.pins import Line
from zdoctor.model.values import Location
from zdoctor.model.versions import numbers

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

_NAME = re.compile(r"\s*(?:-e\s+)?(?:[\w./-]+::)?([A-Za-z][\w.-]*)\s*(?:\[[^]]*\])?\s*(.*)")
_GIT = re.compile(r"git\+.*?(?:/([\w-]+)(?:\.git)?)?@([\w.-]+)(?:#.*)?\s*$")
# Conda's `name=1.2=build` and `name 1.2`, which allow any 1.2.x.
_CONDA = re.compile(r"=?\s*(\d[\w.]*?)\.?\*?(?:[= ].*)?")
# Jobs run on Linux, whatever runs the check.
_PLATFORM = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}


class Pin(NamedTuple):
    """A requirement that limits a package's version."""

    shown: str
    at: Location
    # A version must be in one of these. There are none if the requirement is a git commit.
    ranges: tuple[SpecifierSet, ...]

    def allows(self, version: str) -> bool:
        final = ".".join(map(str, numbers(version))) or "0"
        return any(each.contains(final) for each in self.ranges)


def normalize(name: str) -> str:
    return name.lower().replace("_", "-")


def pins_of(names: Sequence[str], lines: Iterable[Line]) -> list[Pin]:
    """Return the pins of the package with these names. Optional ones count if there is no other."""
    found = [(pin, line.is_optional) for line in lines if (pin := _parse(line, names))]
    return [pin for pin, is_optional in found if not is_optional] or [pin for pin, _ in found]


def newest_allowed(pins: list[Pin], releases: list[str]) -> str | None:
    """Return the newest release that meets all pins, or if they conflict, the first pin.

    A version that a pin names counts as a release, since it may be newer than the list.
    """
    named = [
        specifier.version.removesuffix(".*")
        for pin in pins
        for each in pin.ranges
        for specifier in sorted(each, key=str)
    ]
    for wanted in (pins, pins[:1]):
        for candidates in (releases, named):
            for version in sorted(candidates, key=numbers, reverse=True):
                if all(pin.allows(version) for pin in wanted):
                    return version
    return None


def _parse(line: Line, names: Sequence[str]) -> Pin | None:
    text, _, marker = line.text.partition(" --")[0].rstrip("\\ \t").partition(";")
    found, git = _NAME.match(text), _GIT.search(text)
    if not found or normalize(git[1] or "" if git and found[1] == "git" else found[1]) not in names:
        return None
    if not _applies(marker):
        return None
    shown = found[2].strip("() \t")
    if git and re.fullmatch(r"[0-9a-f]{7,40}", git[2]):
        return Pin(f"commit {git[2][:7]}", line.at, ())
    if git:
        shown = f"=={git[2].removeprefix('v')}"
    elif conda := _CONDA.fullmatch(shown):
        shown = f"=={conda[1]}{'.*' * (conda[1].count('.') < 2)}"
    shown = "|".join("".join(each.split()).strip(",") for each in shown.split("|"))
    if not shown:
        return None
    # Imported only now, because most checks find no pin to interpret.
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    # A build such as "+cu118", or a pre-release, has the arguments of its final release.
    final = re.sub(r"(?<=\d)(\+[\w.]+|\.?(dev|rc|a|b|post)\d*|=\w[\w.]*)", "", shown)
    try:
        return Pin(shown, line.at, tuple(map(SpecifierSet, final.split("|"))))
    except InvalidSpecifier:
        return None


def _applies(marker: str) -> bool:
    if not marker.strip():
        return True
    from packaging.markers import Marker

    try:
        return Marker(marker.strip()).evaluate(_PLATFORM)
    except (ValueError, KeyError):
        return False
