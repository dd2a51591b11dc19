"""Compose a config from its `defaults` list and the command line, as Hydra does."""

from __future__ import annotations

import os
import posixpath
import re

from zdoctor.frontends import read
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.context import pushed
from zdoctor.model.setup import UnknownKey
from zdoctor.model.values import Location
from zdoctor.parsers.files import display_path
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
    one_or_many,
    text_of,
)

_MAX_FILES = 500
_PACKAGE = re.compile(r"\A(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")


class Composer:
    """Composes configs from the folder `root`.

    If `is_complete` is false, `root` may hold only part of the real config folder, so a file that
    is not found is treated as unknown and is not reported as missing.
    """

    def __init__(self, root: str, workspace: Workspace, is_complete: bool) -> None:
        self._root, self._workspace, self._is_complete = root, workspace, is_complete
        # The options that override what a `defaults` list names, by group.
        self._choices: dict[str, Node] = {}
        self._loaded = 0
        # The files whose defaults lists are being loaded.
        self._open: list[str] = []

    def compose(self, name: str, words: list[Node], at: Location) -> Node:
        """Return the config `name` with the command-line overrides in `words` applied."""
        values, added = [], []
        is_sweep = any(text_of(word) in ("-m", "--multirun") for word in words)
        for word in words:
            key, is_pair, text = (text_of(word) or getattr(word, "parts", [""])[0]).partition("=")
            if text_of(word) is None and not is_pair:
                return UnknownNode(word.at)
            value = read.typed(Scalar(text, word.at)) if text_of(word) else word
            if is_sweep and re.search(r"^[^[{]*,|\w\(", text):
                value = UnknownNode(
                    word.at, f"a single value for the Hydra sweep at {word.at}: check one run of it"
                )
            group = key.lstrip("+~")
            if (
                is_pair
                and os.path.isdir(os.path.join(self._root, group.partition("@")[0]))
                and group
            ):
                self._choices[group] = value
                added += [group] * key.startswith("+")
            elif not key.startswith("-") and (is_pair or key.startswith("~")):
                values.append((key, Entry(word.at, value)))
        # An `override` in one file can change a choice that was made before that file was loaded,
        # so compose again until the choices stop changing.
        for _ in range(4):
            before, self._loaded = dict(self._choices), 0
            missing_before = len(self._workspace.faults.missing_files)
            config = self._load(name, "", at, is_optional=False)
            for group in added:
                config = merged(config, self._group(group, Scalar(None), "", "", at, False))
            if before == self._choices:
                break
            del self._workspace.faults.missing_files[missing_before:]
        for key, entry in values:
            config = self._override(config, key, entry)
        return config

    def _load(
        self, name: str, package: str, at: Location, is_optional: bool, is_forced: bool = False
    ) -> Node:
        """Load the config `name`, which is relative to the root, and nest it under `package`.

        The file's own `# @package` header takes precedence, unless `is_forced` is true.
        """
        self._loaded += 1
        if self._loaded > _MAX_FILES:
            raise NotAnalyzed(f"its defaults lists load more than {_MAX_FILES} files")
        stem = os.path.join(self._root, name)
        path = next(
            (display_path(p) for p in (stem, stem + ".yaml", stem + ".yml") if os.path.isfile(p)),
            None,
        )
        if path is None:
            if is_optional or name.startswith("hydra/"):
                return Map(at)
            missing = (
                self._workspace.missing(f"{name}.yaml", at)
                if self._is_complete
                else UnknownNode(
                    at,
                    f"the Hydra config {name}, which was not found: pass the script that uses "
                    "it too",
                )
            )
            return _nest_under(missing, package)
        if path in self._open:
            cycle = " -> ".join([*self._open[self._open.index(path) :], path])
            raise NotAnalyzed(
                f"its defaults lists include each other, which Hydra rejects: {cycle}"
            )
        tree = self._workspace.parse(path, "hydra", "yaml")
        if (
            header := None
            if is_forced
            else _PACKAGE.match(self._workspace.files.display_text(path))
        ):
            group = posixpath.dirname(name).replace("/", ".")
            package = header[1].replace("_global_", "").replace("_group_", group).strip(".")
        if not isinstance(tree, Map):
            return _nest_under(tree, package) if isinstance(tree, UnknownNode | Seq) else Map(at)
        self._workspace.faults.duplicate_keys += read.duplicates(tree, "omegaconf")
        content = _nest_under(
            Map(tree.at, Slots(i for i in tree.entries() if i[0] != "defaults")), package
        )
        items = one_or_many(tree.node("defaults"))
        config: Node = Map(tree.at)
        with pushed(self._open, path):
            for item in items:
                is_self = text_of(item) == "_self_"
                layer = content if is_self else self._item(item, posixpath.dirname(name), package)
                config = merged(config, layer)
        return config if "_self_" in map(text_of, items) else merged(config, content)

    def _item(self, item: Node, folder: str, package: str) -> Node:
        """Load one item of a `defaults` list."""
        at = item.at or Location(self._root)
        if (text := text_of(item)) is not None:
            name, _, target = text.partition("@")
            within = posixpath.dirname(name).strip("/").replace("/", ".")
            return self._load(
                _joined(folder, name), _package(package, target or within), at, False, bool(target)
            )
        for key, entry in item.entries() if isinstance(item, Map) else ():
            *keywords, group = str(key).split() or [""]
            if "override" in keywords:
                self._choices.setdefault(_joined(folder, group), entry.node)
            else:
                return self._group(group, entry.node, folder, package, at, "optional" in keywords)
        return Map(at)

    def _group(
        self, key: str, option: Node, folder: str, package: str, at: Location, is_optional: bool
    ) -> Node:
        """Load the selected option of a config group. An override replaces `option`."""
        group, _, target = key.partition("@")
        chosen = self._choices.get(_joined(folder, key), option)
        group_package = _package(package, target or group.strip("/").replace("/", "."))
        config: Node = Map(at)
        for each in one_or_many(chosen):
            name = str(getattr(each, "value", "???"))
            if name == "???" or "${" in name:
                needs = (
                    f"the option for the Hydra group {group} at {at}: select one with "
                    f"{group}=NAME in the launch command"
                )
                part = _nest_under(UnknownNode(at, needs), group_package)
            else:
                part = self._load(
                    posixpath.join(_joined(folder, group), name),
                    group_package,
                    each.at or at,
                    is_optional,
                    bool(target),
                )
            config = merged(config, part)
        return config

    def _override(self, config: Node, key: str, entry: Entry) -> Node:
        """Apply one `key=value`, `+key=value` or `~key` from the command line."""
        dotted = key.lstrip("+~")
        section, _, last = dotted.rpartition(".")
        parent = read.lookup(config, section)
        if dotted.startswith("hydra"):
            return config
        if key == dotted and parent and isinstance(parent.node, Map) and not parent.node.get(last):
            valid = tuple(str(name) for name, _ in parent.node.entries())
            self._workspace.faults.stray_overrides.append(
                UnknownKey(last, entry.at, section, "Hydra", "refused", valid)
            )
            return config
        return merged(
            config,
            _nest_under(Scalar(None, entry.at) if key[0] == "~" else entry.node, dotted, entry.at),
        )


def merged(base: Node, layer: Node) -> Node:
    """Merge `layer` over `base` recursively, as OmegaConf does. `???` overrides nothing."""
    if isinstance(layer, UnknownNode) or not (
        isinstance(layer, Map) and isinstance(base, Map | UnknownNode)
    ):
        return base if text_of(layer) == "???" else layer
    slots = base.slots.items() if isinstance(base, Map) else [(MORE, Entry(base.at, base))]
    result = Map(base.at, Slots(slots))
    for key, entry in layer.slots.items():
        before = result.slots.get(key)
        result.slots[key] = (
            Entry(entry.at, merged(before.node, entry.node), before) if before else entry
        )
    return result


def _nest_under(node: Node, package: str, at: Location | None = None) -> Node:
    for key in reversed(package.split(".")[:50] if package else ()):
        node = Map(at or node.at, Slots([(key, Entry(at or node.at, node))]))
    return node


def _joined(folder: str, name: str) -> str:
    return name[1:] if name.startswith("/") else posixpath.join(folder, name)


def _package(parent: str, relative: str) -> str:
    if relative.startswith("_global_"):
        return relative.removeprefix("_global_").strip(".")
    return f"{parent}.{relative.replace('_here_', '')}".strip(".")
