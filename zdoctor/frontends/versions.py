"""Determine which version of each framework a job will run on."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from functools import cache

from zdoctor.facts import facts
from zdoctor.frontends.registry import FRONTENDS
from zdoctor.model.errors import UsageError
from zdoctor.model.setup import Release
from zdoctor.parsers.files import Files, existing, folders_above
from zdoctor.parsers.tree import NotAnalyzed

_DISTRIBUTIONS = {f.import_names[0]: f.distributions for f in FRONTENDS if f.distributions}
_PIN = re.compile(r"([A-Za-z][\w.-]*)(?:\[[^]]*\])?\s*==\s*(\d+(?:\.\d+)*)(?!\.?[\d*])")


def parse_targets(targets: Iterable[str]) -> dict[str, str]:
    """Parse `--target` values such as `deepspeed==0.20.3` into versions by distribution name."""
    versions = {}
    for target in targets:
        if not (pin := _PIN.match(target.strip())):
            raise UsageError(
                f"--target {target} must be PACKAGE==VERSION, such as deepspeed==0.20.3."
            )
        versions[_normalize(pin[1])] = pin[2]
    return versions


def find_version(package: str, targets: dict[str, str], near: str, files: Files) -> Release:
    """Return the version of `package` to check against, and where that version came from.

    The first of these wins: `--target`, the installed version, a pin in a requirements.txt or
    pyproject.toml above the path `near`, and the version that zdoctor's facts were generated from.
    """
    names = _DISTRIBUTIONS.get(package, (package,))
    for name in names:
        if name in targets:
            return Release(targets[name], "target")
    for name in names:
        if folder := installed().get(name):
            return Release(os.path.basename(folder)[:-10].partition("-")[2], "installed")
    for listing in ("requirements.txt", "pyproject.toml"):
        for path in existing(listing, folders_above(near)):
            try:
                pins = _PIN.findall(re.sub("#.*", "", files.display_text(path)))
            except NotAnalyzed:
                continue
            for name, version in pins:
                if _normalize(name) in names:
                    return Release(version, "requirements")
    return Release(facts(package)["version"], "assumed")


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


def matches_facts(package: str, release: Release) -> bool:
    """Return whether zdoctor's lists of valid keys were generated from exactly this version."""
    return bool(release.version.partition("+")[0] == facts(package)["version"])


def _normalize(name: str) -> str:
    return name.lower().replace("_", "-")
