"""Finds the rules: those in `rules/builtin`, and those that plugins add through entry points."""

from __future__ import annotations

import contextlib
import os
import pkgutil
from importlib import import_module

from zdoctor.frontends.versions import installed
from zdoctor.model.errors import UsageError
from zdoctor.rules import builtin
from zdoctor.rules.base import Rule

GROUP = "zdoctor.rules"


def _builtin_rules() -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    for module in pkgutil.walk_packages(builtin.__path__, f"{builtin.__name__}."):
        for each in vars(import_module(module.name)).values():
            if isinstance(each, Rule) and rules.setdefault(each.name, each) is not each:
                raise RuntimeError(f"{module.name} defines a second rule named {each.name}")
    return rules


RULES = _builtin_rules()


def all_rules() -> dict[str, Rule]:
    """Return the built-in rules and those of the installed plugins, by name."""
    rules = dict(RULES)
    if not any(map(_declares_rules, installed().values())):
        return rules
    from importlib.metadata import entry_points  # It takes a fifth of a check to load.

    for entry_point in sorted(entry_points(group=GROUP), key=lambda each: each.name):
        try:
            loaded = entry_point.load()
        except Exception as error:
            raise UsageError(
                f"the rule plugin {entry_point.name} cannot be loaded: {error!r}."
            ) from error
        members = [loaded] if isinstance(loaded, Rule) else getattr(loaded, "__dict__", {}).values()
        added = [
            each for each in members if isinstance(each, Rule) and RULES.get(each.name) is not each
        ]
        if not added:
            raise UsageError(
                f"the rule plugin {entry_point.name} is neither a rule nor a module of rules."
            )
        for rule in added:
            if rule.name in rules:
                raise UsageError(
                    f"the rule plugin {entry_point.name} adds {rule.name}, a name in use."
                )
            rules[rule.name] = rule._replace(evidence=f"the plugin {entry_point.name}")
    return rules


def _declares_rules(metadata_folder: str) -> bool:
    with (
        contextlib.suppress(OSError),
        open(os.path.join(metadata_folder, "entry_points.txt"), "rb") as file,
    ):
        return f"[{GROUP}]".encode() in file.read()
    return False
