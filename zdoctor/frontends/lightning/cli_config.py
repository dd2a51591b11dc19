"""Merges LightningCLI's config files and command-line flags into one tree, like jsonargparse."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.file_types import SUBCOMMANDS
from zdoctor.frontends.workspace import References
from zdoctor.interpreter.python.command_line import CommandLine
from zdoctor.model.setup import DuplicateKey
from zdoctor.model.values import Location
from zdoctor.parsers.tree import (
    Entry,
    Map,
    Node,
    Seq,
    Slots,
    UnknownNode,
    one_or_many,
    text_of,
    unseen_slots,
)

CLASS_KEYS = ("class_path", "init_args", "dict_kwargs")
GROUPS = ("trainer", "model", "data", "optimizer", "lr_scheduler")


class LayeredConfig:
    """A config built from files and flags, in which each layer overrides the earlier ones."""

    def __init__(self, references: References, at: Location, kind: str = "lightning-cli") -> None:
        """`kind` is what the report calls the files that are read."""
        self._references, self._at, self._kind = references, at, kind
        self.root = Map(at)
        self.duplicates: list[DuplicateKey] = []
        # Set when a layer could not be read. That layer might override any key.
        self.unseen: UnknownNode | None = None

    def add_file(self, reference: Node) -> None:
        tree = self._load(reference)
        if isinstance(tree, Map):
            self.add_tree(tree)
        elif isinstance(tree, UnknownNode):
            self.unseen = tree

    def add_tree(self, tree: Map) -> None:
        """Merge a parsed config. Of its subcommand sections, only `fit` applies."""
        for key, entry in tree.entries():
            if key == "fit" and isinstance(entry.node, Map):
                self.add_tree(entry.node)
            elif key not in SUBCOMMANDS:
                self._set(self.root, str(key).split("."), entry)

    def add_flags(self, line: CommandLine) -> None:
        self.unseen = line.unseen or self.unseen
        for flag in line.flags:
            if flag.value and flag.name in ("-c", "--config"):
                self.add_file(flag.value)
            elif flag.value:
                keys = flag.name.lstrip("-").split(".")
                self.set(keys, Entry(flag.at, read.typed(flag.value)))

    def set(self, keys: list[str], entry: Entry) -> None:
        """Set the value of one flag, whose name is `keys` joined by dots."""
        self._set(self.root, keys, entry, by_flag=True)

    def _load(self, reference: Node) -> Node:
        tree = self._references.load(reference, self._at, self._kind, "yaml")
        self.duplicates += read.duplicates(tree, "yaml")
        return tree

    def _set(self, section: Map, keys: list[str], entry: Entry, by_flag: bool = False) -> None:
        """Set the dotted key `keys` in `section`. Mappings merge, and `key+` appends to a list."""
        key, node = keys[0], entry.node
        if "class_path" in section.slots and key not in CLASS_KEYS and by_flag:
            key, keys = "init_args", ["init_args", *keys]
        before = section.node(key.rstrip("+"))
        name = text_of(node) or ""
        if (
            len(keys) == 1
            and section is self.root
            and key in GROUPS
            and name.endswith((".yaml", ".yml", ".json"))
        ):
            node = self._load(node)

        if len(keys) > 1 or (isinstance(node, Map) and key != "config"):
            inner = _section(before, node if len(keys) == 1 else None, entry.at)
            section.slots[key] = Entry(entry.at, inner)
            if len(keys) > 1:
                self._set(inner, keys[1:], entry, by_flag)
            for child_key, child in (
                node.entries() if len(keys) == 1 and isinstance(node, Map) else ()
            ):
                self._set(inner, str(child_key).split("."), child)
        elif key.endswith("+"):
            items = one_or_many(before) + one_or_many(node)
            section.slots[key[:-1]] = Entry(entry.at, Seq(entry.at, items))
        else:
            section.slots[key] = Entry(entry.at, node, section.slots.get(key))


def _section(before: Node | None, incoming: Node | None, at: Location | None) -> Map:
    """Return a copy of the existing section to merge into, or an empty one if its class changes."""
    if text_of(before) and before and incoming is None:
        return Map(at, Slots([("class_path", Entry(before.at, before))]))
    if isinstance(before, UnknownNode):
        return Map(at, unseen_slots(before))
    if not isinstance(before, Map):
        return Map(at)
    new_class = text_of(incoming.node("class_path")) if isinstance(incoming, Map) else None
    old_class = text_of(before.node("class_path"))
    if new_class and old_class and new_class.split(".")[-1] != old_class.split(".")[-1]:
        return Map(at)
    return Map(before.at, Slots(before.slots.items()))
