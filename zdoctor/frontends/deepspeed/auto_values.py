"""Fill in the `"auto"` values of a DeepSpeed config, as Transformers and Accelerate do."""

from __future__ import annotations

from collections.abc import Mapping

from zdoctor.frontends import read
from zdoctor.model.setup import AutoValue, Setup
from zdoctor.parsers.tree import Entry, Map, Node, Slots, text_of


def fill_auto_values(config: Node, values: Mapping[str, tuple[str, Entry]], setup: Setup) -> Node:
    """Return `config` with each `"auto"` that `values` covers replaced.

    `values` maps a dotted config key to the name and the entry of the argument that fills it. Every
    pair is also recorded in `setup.fills`, so that rules can compare the argument with the config.
    """
    for dotted, (argument, entry) in values.items():
        written = read.lookup(config, dotted)
        setup.fills.append(AutoValue(dotted, argument, read.setting(entry), read.setting(written)))
        if written and text_of(written.node) == "auto":
            config = _with_entry(
                config, dotted.split("."), entry._replace(at=entry.at or written.at)
            )
    return config


def _with_entry(section: Node, keys: list[str], entry: Entry) -> Node:
    """Return a copy of `section` with the entry at the path `keys` replaced."""
    if not isinstance(section, Map):
        return section
    result = Map(section.at, Slots(section.slots.items()))
    result.duplicates = section.duplicates
    inner = section.slots[keys[0]]
    result.slots[keys[0]] = (
        inner._replace(node=_with_entry(inner.node, keys[1:], entry)) if keys[1:] else entry
    )
    return result
