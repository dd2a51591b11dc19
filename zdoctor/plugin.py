"""What a package needs to add a rule. docs/library.md shows how."""

from zdoctor.model.autofix import assign, mend, move, put, remove
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Auto, Known, Unknown
from zdoctor.rules.base import Fault, absent, equals, holds, known, on, present, rule, spot, test

__all__ = [
    "Absent",
    "Auto",
    "Fault",
    "Known",
    "Setup",
    "Unknown",
    "absent",
    "assign",
    "equals",
    "holds",
    "known",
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
