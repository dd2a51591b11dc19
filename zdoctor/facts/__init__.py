"""The keys and arguments that each framework accepts.

scripts/dump_facts.py generates the JSON files here from the installed frameworks. `history` has
what differs between releases.
"""

import json
import os
from functools import cache
from typing import Any


@cache
def facts(package: str) -> dict[str, Any]:
    """Return the contents of `<package>.json`. The result is cached, so do not modify it."""
    with open(os.path.join(os.path.dirname(__file__), f"{package}.json"), "rb") as file:
        loaded: dict[str, Any] = json.load(file)
    return loaded
