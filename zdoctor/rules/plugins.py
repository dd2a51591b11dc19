"""Rules that other packages add through the entry point group `zdoctor.rules`."""

from __future__ import annotations

import contextlib
import os

from zdoctor.frontends.versions import installed
from zdoctor.model.errors import UsageError
from zdoctor.rules import RULES
from zdoctor.rules.base import Rule

GROUP = "zdoctor.rules"


def all_rules() -> dict[str, Rule]:
    rules = dict(RULES)
    if not any(map(_may_have_rules, installed().values())):
        return rules
    from importlib.metadata import entry_points  # It takes a fifth of a check to load.

    for point in sorted(entry_points(group=GROUP), key=lambda each: each.name):
        try:
            loaded = point.load()
        except Exception as error:
            raise UsageError(
                f"the rule plugin {point.name} cannot be loaded: {error!r}."
            ) from error
        found = [loaded] if isinstance(loaded, Rule) else getattr(loaded, "__dict__", {}).values()
        own = [
            each for each in found if isinstance(each, Rule) and RULES.get(each.name) is not each
        ]
        if not own:
            raise UsageError(
                f"the rule plugin {point.name} is neither a rule nor a module of rules."
            )
        for rule in own:
            if rule.name in rules:
                raise UsageError(f"the rule plugin {point.name} adds {rule.name}, a name in use.")
            rules[rule.name] = rule._replace(evidence=f"the plugin {point.name}")
    return rules


def _may_have_rules(metadata_folder: str) -> bool:
    with (
        contextlib.suppress(OSError),
        open(os.path.join(metadata_folder, "entry_points.txt"), "rb") as file,
    ):
        return f"[{GROUP}]".encode() in file.read()
    return False
