"""The API for writing rules in another package. docs/library.md shows how."""

from typing import NamedTuple

from zdoctor.model.autofix import Autofix, assign, autofix, move, put, remove
from zdoctor.model.findings import Severity
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Auto, Known, Unknown
from zdoctor.rules.base import (
    Label,
    Violation,
    absent,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    present,
    rule,
)

__all__ = [
    "Absent",
    "Auto",
    "Fault",
    "Known",
    "Setup",
    "Unknown",
    "Violation",
    "absent",
    "assign",
    "autofix",
    "equals",
    "holds",
    "known",
    "label",
    "matches",
    "mend",
    "move",
    "on",
    "present",
    "put",
    "remove",
    "rule",
    "spot",
    "test",
]

# Earlier names, which existing plugins use.
mend, spot, test = autofix, label, matches


class Fault(NamedTuple):
    """`Violation` under its earlier name, with the earlier names of two fields."""

    message: str
    fix: str
    spots: list[Label]
    severity: Severity | None = None
    since: str | None = None
    mend: Autofix | None = None
