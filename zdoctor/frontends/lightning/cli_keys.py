"""Finds the keys in a LightningCLI config that its parser rejects."""

from __future__ import annotations

from collections.abc import Iterator

from zdoctor.frontends import read
from zdoctor.frontends.lightning.cli_config import CLASS_KEYS, GROUPS
from zdoctor.model.setup import UnknownKey
from zdoctor.model.spelling import nearest
from zdoctor.parsers.tree import Map, one_or_many

_TOP_KEYS = (*GROUPS, "seed_everything", "ckpt_path")
# The keys that always take a class. An argument of the user's module is not among them: it may
# be a plain dictionary, in which `class_path` can appear next to any other key.
_TAKE_CLASSES = (
    *(group for group in GROUPS if group != "trainer"),
    *(f"trainer.{name}" for name in ("strategy", "callbacks", "logger", "profiler", "plugins")),
)


def unknown_keys(config: Map) -> Iterator[UnknownKey]:
    """Yield misspelled top-level keys, and keys that are not allowed next to a `class_path`."""
    missing = set(_TOP_KEYS) - set(config.slots)
    for key, entry in config.entries():
        # Names like `optimizer1` and `gen_optimizer` are not typos: a subclass may add any group.
        # Nor is `train`, which is common in the configs of other programs that use jsonargparse.
        if (meant := nearest(str(key), missing)) and meant not in str(key) and key != "train":
            yield UnknownKey(str(key), entry.at, "", "LightningCLI", "doubtful", _TOP_KEYS)
    for path in _TAKE_CLASSES:
        if (found := read.lookup(config, path)) is None:
            continue
        for spec in one_or_many(found.node):
            if isinstance(spec, Map) and "class_path" in spec.slots:
                yield from _beside_class_path(spec, path)


def _beside_class_path(spec: Map, path: str) -> Iterator[UnknownKey]:
    for key, entry in spec.entries():
        if key not in CLASS_KEYS:
            belongs_in = None if nearest(str(key), CLASS_KEYS) else f"{path}.init_args"
            yield UnknownKey(
                str(key), entry.at, path, "LightningCLI", "refused", CLASS_KEYS, (), belongs_in
            )
