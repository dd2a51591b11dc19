"""What each framework accepts. scripts/dump_facts.py writes the JSON files from the real ones."""

import json
import os
from functools import cache
from typing import Any


@cache
def facts(package: str) -> dict[str, Any]:
    with open(os.path.join(os.path.dirname(__file__), f"{package}.json"), "rb") as file:
        loaded: dict[str, Any] = json.load(file)
    return loaded
