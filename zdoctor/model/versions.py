"""Version numbers, and what a finding or a key has to do with them."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from zdoctor.model.values import Location


class Affected(NamedTuple):
    """The versions of a package in which a fault is known to occur."""

    package: str
    first: str | None = None
    # The first version without the fault.
    fixed: str | None = None

    def includes(self, version: str) -> bool:
        is_fixed = self.fixed is not None and at_least(version, self.fixed)
        return at_least(version, self.first or "0") and not is_fixed


class KeyHistory(NamedTuple):
    """What is known about a key that the job's version of a package does not accept."""

    package: str
    version: str
    is_assumed: bool = False
    # The later version that added the key.
    added_in: str | None = None
    # True if the version is newer than zdoctor's data, and so may have keys that the data lacks.
    is_newer: bool = False
    # True if the package has removed the key, but drops it silently.
    is_ignored: bool = False
    # The version that began to reject such a key, if earlier ones dropped it silently.
    rejected_since: str | None = None


class BrokenPin(NamedTuple):
    """A project's requirement that the installed version of the package does not meet."""

    package: str
    # As it is shown, such as "==4.40.0" or "commit 1c39974".
    requirement: str
    at: Location
    installed: str
    # The newest release that meets the requirement. None if that is not known.
    version: str | None


@cache
def numbers(version: str) -> tuple[int, ...]:
    """Parse "2.13.0+cpu" as (2, 13). A pre-release counts as its final version."""
    found = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return tuple(map(int, re.sub(r"(\.0+)+$", "", found[0]).split("."))) if found else ()


def at_least(version: str, floor: str) -> bool:
    return numbers(version) >= numbers(floor)
