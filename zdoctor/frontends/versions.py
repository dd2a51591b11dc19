"""Determine which version of each package a job will run on."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from zdoctor.facts import facts, history
from zdoctor.frontends.registry import FRONTENDS
from zdoctor.model.errors import UsageError
from zdoctor.model.setup import Release
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Location
from zdoctor.model.versions import BrokenPin, numbers
from zdoctor.parsers.files import Files, folders_above

if TYPE_CHECKING:
    from zdoctor.frontends.pins import Line
    from zdoctor.frontends.requirements import Pin

_DISTRIBUTIONS = {f.import_names[0]: f.distributions for f in FRONTENDS if f.distributions}
_DISTRIBUTIONS["hydra"] = ("hydra-core", "hydra")
# The packages that scripts/dump_facts.py inspects. The rules' evidence was run on those versions.
_INSPECTED = ("accelerate", "deepspeed", "espnet", "lightning", "torch", "transformers")
# Packages whose version or presence can matter, though no frontend is named after them.
_COMPANIONS = ("bitsandbytes", "datasets", "flash-attn", "jsonargparse", "liger-kernel")
_TARGET = re.compile(r"([A-Za-z][\w.-]*)(?:\[[^]]*\])?\s*==\s*(\d+(?:\.\d+)*)(?!\.?[\d*])")


def parse_targets(targets: Iterable[str], also_known: Iterable[str] = ()) -> dict[str, str]:
    """Parse `--target` values such as `deepspeed==0.20.3` into versions by distribution name.

    `also_known` has the packages that rules name, since a plugin's rule may name any.
    """
    imported = (name for frontend in FRONTENDS for name in frontend.import_names)
    packages = (*history.PACKAGES, *_INSPECTED, *_COMPANIONS, *imported, *also_known)
    known = {name for package in packages for name in _names(package)}
    versions = {}
    for target in targets:
        if not (pin := _TARGET.match(target.strip())):
            raise UsageError(
                f"--target {target} must be PACKAGE==VERSION, such as deepspeed==0.20.3."
            )
        if (name := _normalize(pin[1])) not in known:
            guess = nearest(name, sorted(known))
            hint = f"did you mean {guess}?" if guess else f"use one of {', '.join(sorted(known))}."
            raise UsageError(f"--target {target} names a package that no rule knows; {hint}")
        versions[name] = pin[2]
    return versions


class Versions:
    """Finds the version to check against, for any package and any place in the project.

    The first of these wins: `--target`, the installed version, the newest release that the nearest
    pin allows, and the version that zdoctor's rules were tested on.
    """

    def __init__(
        self, targets: dict[str, str], files: Files, unchecked: dict[str, str] | None = None
    ) -> None:
        """`unchecked` gets the reason for each file of pins that cannot be read."""
        self._targets, self._files = targets, files
        self._unchecked = {} if unchecked is None else unchecked
        # The first version that a frontend used of each package. The report lists these.
        self.used: dict[str, Release] = {}
        self._lines = cache(self._read_folder)
        self._pins = cache(self._find_pins)
        self._release = cache(self._find_release)
        self._broken_pin = cache(self._find_broken_pin)

    def use(self, package: str, near: Location | None) -> Release:
        """Return the version of a framework that a job uses, and list it in the report."""
        release = self.find(package, near) or Release("0", "assumed")
        self.used.setdefault(package, release)
        return release

    def find(self, package: str, near: Location | None) -> Release | None:
        """Return the version of any package, or None if nothing says what it is."""
        return self._release(package, _folder(near))

    def of_job(self, at: Location | None) -> dict[str, Release]:
        """Return `Setup.releases` for a job, which can be asked for packages that it lacks too."""
        return _JobReleases(self, at) if at else _JobReleases(self, at, self.used)

    def broken_pin(self, package: str, near: Location) -> BrokenPin | None:
        """Return the nearest pin, if the installed version is checked and does not meet it."""
        return self._broken_pin(package, _folder(near))

    def _find_broken_pin(self, package: str, folder: str) -> BrokenPin | None:
        from zdoctor.frontends.requirements import newest_allowed

        release = self._release(package, folder)
        if release is None or release.source != "installed":
            return None
        pins = self._pins(package, folder)
        broken = next((pin for pin in pins if not pin.allows(release.version)), None)
        if broken is None or (not broken.ranges and _is_from_commit(package, broken.shown)):
            return None
        version = newest_allowed([broken, *pins], history.releases(package))
        return BrokenPin(package, broken.shown, broken.at, release.version, version)

    def _find_release(self, package: str, folder: str) -> Release | None:
        for name in _names(package):
            if name in self._targets:
                return Release(self._targets[name], "target")
        if metadata := _metadata(package):
            return Release(os.path.basename(metadata)[:-10].partition("-")[2], "installed")
        from zdoctor.frontends.requirements import newest_allowed

        releases = history.releases(package)
        assumed = facts(package)["version"] if package in _INSPECTED else "".join(releases[-1:])
        pins = self._pins(package, folder)
        # A range without an upper limit does not say which version the job has.
        if assumed and all(pin.allows(assumed) and pin.allows("9999") for pin in pins):
            return Release(assumed, "assumed")
        if pinned := newest_allowed(pins, releases):
            is_open = all(pin.allows("9999") for pin in pins)
            return Release(pinned, "assumed" if is_open else "requirements")
        return Release(assumed, "assumed") if numbers(assumed) else None

    def _find_pins(self, package: str, folder: str) -> list[Pin]:
        """Return the pins of the nearest folder that has any for the package."""
        from zdoctor.frontends.requirements import pins_of

        names = (*_names(package), *["pytorch"] * (package == "torch"))
        above = folders_above(os.path.join(folder, "file"))
        return next(filter(None, (pins_of(names, self._lines(each)) for each in above)), [])

    def _read_folder(self, folder: str) -> list[Line]:
        from zdoctor.frontends.pins import read_folder

        return read_folder(folder, self._files, self._unchecked)


class _JobReleases(dict[str, Release]):
    """The versions that one job uses. Indexing it with another package looks that one up."""

    def __init__(
        self, versions: Versions, at: Location | None, used: dict[str, Release] | None = None
    ) -> None:
        super().__init__(used or {package: versions.use(package, at) for package in versions.used})
        self._versions, self._at = versions, at

    def __missing__(self, package: str) -> Release:
        if release := self._versions.find(package, self._at):
            return release
        raise KeyError(package)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return dict, (dict(self),)


def installed() -> dict[str, str]:
    """Return the metadata folder of each installed distribution.

    `importlib.metadata` is avoided because it would take a fifth of a check's time.
    """
    return _list_distributions(tuple(sys.path))


@cache
def _list_distributions(search_path: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for folder in search_path:
        with contextlib.suppress(OSError):
            for name in os.listdir(folder or os.curdir):
                if name.endswith(".dist-info"):
                    found.setdefault(_normalize(name.partition("-")[0]), os.path.join(folder, name))
    return found


def _metadata(package: str) -> str | None:
    return next(filter(None, map(installed().get, _names(package))), None)


def _is_from_commit(package: str, shown: str) -> bool:
    """Return whether pip recorded that it installed the package from "commit <hash>"."""
    try:
        with open(os.path.join(_metadata(package) or "", "direct_url.json"), "rb") as file:
            return shown.split()[1].encode() in file.read()
    except OSError:
        return False


def _names(package: str) -> tuple[str, ...]:
    return _DISTRIBUTIONS.get(package, (_normalize(package),))


def _folder(at: Location | None) -> str:
    return os.path.dirname(at.path) if at else ""


def _normalize(name: str) -> str:
    return name.lower().replace("_", "-")
