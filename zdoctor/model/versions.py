"""Compares version numbers."""

from __future__ import annotations

import re


def numbers(version: str) -> tuple[int, ...]:
    """Parse "2.13.0+cpu" as (2, 13). A pre-release counts as its final version."""
    found = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return tuple(map(int, re.sub(r"(\.0+)+$", "", found[0]).split("."))) if found else ()


def at_least(version: str, floor: str) -> bool:
    return numbers(version) >= numbers(floor)
