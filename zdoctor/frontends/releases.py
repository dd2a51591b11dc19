"""Which release of each framework a job will run on."""

from __future__ import annotations

import re
from collections.abc import Iterable

from zdoctor.facts import facts
from zdoctor.model.errors import UsageError
from zdoctor.model.setup import Release
from zdoctor.syntax.files import Files, existing, folders_above
from zdoctor.syntax.tree import Refused

_DISTRIBUTIONS = {"deepspeed": ["deepspeed"], "lightning": ["lightning", "pytorch-lightning"]}
_PIN = re.compile(r"([A-Za-z][\w.-]*)(?:\[[^]]*\])?\s*==\s*(\d+(?:\.\d+)*)(?!\.?[\d*])")


def parse_targets(targets: Iterable[str]) -> dict[str, str]:
    versions = {}
    for target in targets:
        if not (pin := _PIN.match(target.strip())):
            raise UsageError(f"--target {target} is not like deepspeed==0.20.3.")
        versions[_normal(pin[1])] = pin[2]
    return versions


def find_release(package: str, targets: dict[str, str], near: str, files: Files) -> Release:
    names = _DISTRIBUTIONS[package]
    for name in names:
        if name in targets:
            return Release(targets[name], "target")
    from importlib import metadata  # It takes 20 ms, which --target saves.

    for name in names:
        try:
            return Release(metadata.version(name), "installed")
        except metadata.PackageNotFoundError:
            continue
    for listing in ("requirements.txt", "pyproject.toml"):
        for path in existing(listing, folders_above(near)):
            try:
                pins = _PIN.findall(re.sub("#.*", "", files.loose_text(path)))
            except Refused:
                continue
            for name, version in pins:
                if _normal(name) in names:
                    return Release(version, "requirements")
    return Release(facts(package)["version"], "assumed")


def is_dumped(package: str, release: Release) -> bool:
    """Whether our lists of keys come from this very release."""
    return bool(release.version.partition("+")[0] == facts(package)["version"])


def _normal(name: str) -> str:
    return name.lower().replace("_", "-")
