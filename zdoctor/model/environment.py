"""The result of `zdoctor env`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Fact:
    """One line about the machine. With a severity, it describes a conflict."""

    topic: str
    # A complete sentence if there is a severity, and otherwise the topic's value.
    text: str
    severity: Severity | None = None


@dataclass(frozen=True)
class EnvironmentReport:
    versions: dict[str, str]
    facts: list[Fact]


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size >> 20} MiB"
