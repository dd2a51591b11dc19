"""Resolve OmegaConf's `${...}` references to other keys of the same config."""

from __future__ import annotations

import re

from zdoctor.model.setup import FileFault
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    NotAnalyzed,
    Scalar,
    Seq,
    Slots,
    UnknownNode,
    text_of,
)

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.-]+)\s*\}")
_MAX_STEPS, _MAX_DEPTH, _MAX_TEXT = 100_000, 150, 10_000
Path = tuple[object, ...]


class UnresolvedNode(UnknownNode):
    """A `???`, or a reference to a missing key, which raises when the program reads it.

    `fault` is reported only if the value is certain to be read while it is still unresolved.
    """

    def __init__(self, node: Node, key: object, fault: FileFault) -> None:
        super().__init__(
            node.at,
            f"a value for {text_of(node)} at {node.at}, which none of the checked configs or "
            "overrides provides",
        )
        # `key` is the key that the script would have to set.
        self.key, self.fault = key, fault


def resolved(root: Node) -> Node:
    """Return a copy of the config with its interpolations replaced by their values."""
    return _Resolver(root).node(root, ())


class _Resolver:
    def __init__(self, root: Node) -> None:
        self._root, self._steps, self._depth = root, 0, 0
        self._open: set[Path] = set()

    def node(self, node: Node, path: Path) -> Node:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise NotAnalyzed(f"resolving its interpolations takes more than {_MAX_STEPS:,} steps")
        if path in self._open or len(self._open) > _MAX_DEPTH:
            return UnknownNode(node.at)
        self._open.add(path)
        try:
            return self._resolve(node, path)
        finally:
            self._open.remove(path)

    def _resolve(self, node: Node, path: Path) -> Node:
        if isinstance(node, Seq):
            return Seq(node.at, [self.node(item, (*path, i)) for i, item in enumerate(node.items)])
        if isinstance(node, Map):
            entries = (
                (k, e._replace(node=self.node(e.node, (*path, k)))) for k, e in node.slots.items()
            )
            return Map(node.at, Slots(entries))
        text = text_of(node) or ""
        if text == "???" and node.at:
            return UnresolvedNode(
                node,
                path[-1] if path else "",
                FileFault(
                    node.at,
                    f"{'.'.join(map(str, path))} is ???, and nothing gives it a value",
                    "set it in a config or on the command line",
                ),
            )
        if "${" not in text:
            return node
        if found := _REFERENCE.fullmatch(text):
            return self._target(node, found, path)
        for found in list(_REFERENCE.finditer(text))[:20]:
            part = self._target(node, found, path)
            if not isinstance(part, Scalar) or len(text) > _MAX_TEXT:
                return part if isinstance(part, UnknownNode) else UnknownNode(node.at)
            text = text.replace(found[0], str(part.value))
        return (
            UnknownNode(node.at, f"the value of {text} at {node.at}, which zdoctor cannot resolve")
            if "${" in text
            else Scalar(text, node.at)
        )

    def _target(self, source: Node, found: re.Match[str], path: Path) -> Node:
        """Return the resolved value that the reference `found`, written at `path`, points to."""
        keys: Path = (*(path[: -len(found[1])] if found[1] else ()), *found[2].split("."))
        node = self._root
        for depth, key in enumerate(keys):
            if "${" in (text_of(node) or ""):
                node = self.node(node, keys[:depth])
            entry: Entry | None = None
            if isinstance(node, Map | Seq):
                entry = node.slots.get(key) or node.slots.get(
                    int(str(key)[:6]) if str(key).isdecimal() else MORE
                )
            if isinstance(node, UnknownNode) or keys[0] == "hydra" or source.at is None:
                return UnknownNode(
                    source.at,
                    f"the value of {found[0]} at {source.at}, which zdoctor cannot resolve",
                )
            if entry is None:
                return UnresolvedNode(
                    source,
                    key,
                    FileFault(
                        source.at,
                        f"{found[0]} refers to a key that the config does not have",
                        "correct the name, or add the key",
                    ),
                )
            node = entry.node
        return self.node(node, keys)
