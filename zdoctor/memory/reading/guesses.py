"""Keeps track of the settings that a job's files do not give."""

from __future__ import annotations

from typing import Any, NamedTuple

from zdoctor.model.setup import Setup
from zdoctor.model.values import Direction, Known, Unknown, Value, known_or
from zdoctor.model.versions import at_least


class Guess(NamedTuple):
    """A setting that was not found, and what stands in for it."""

    text: str
    direction: Direction
    # What would tell the setting, as in `Unknown.needs`.
    needs: str = ""


class Guesses(dict[str, Guess]):
    """The guesses by the field of `Job` that each fills."""

    def take(
        self, field: str, value: Value[Any], default: Any, title: str, errs: Direction = "either"
    ) -> Any:
        """Return a known value, or else note that `default` is used."""
        if isinstance(value, Known):
            return value.value
        needs = value.needs if isinstance(value, Unknown) else f"{title[0].lower()}{title[1:]}"
        self[field] = Guess(f"{title} was not found, and is taken to be {default}", errs, needs)
        return default

    def count(self, field: str, value: Value[Any], title: str) -> int:
        """Return a number that is at least 1."""
        is_valid = isinstance(found := known_or(value, 1), int) and found > 0
        return int(self.take(field, value if is_valid else Unknown(title), 1, title, "too-low"))


def version_at_least(setup: Setup, package: str, version: str) -> bool:
    """Whether the job's release is that new. One that no frontend asked about is the newest."""
    release = setup.releases.get(package)
    return release is None or at_least(release.version, version)
