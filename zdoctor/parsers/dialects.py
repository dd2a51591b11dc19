"""Selects the parser that reads a config in the same way as the framework that consumes it."""

from __future__ import annotations

from zdoctor.parsers.tree import Node


def parse_as(text: str, path: str, dialect: str) -> Node:
    """Parse a config into a tree.

    `dialect` is "json" (strict), "hjson" (as DeepSpeed reads it), "yaml" (`1e-4` is a number) or
    "pyyaml" (`1e-4` is a string).
    """
    # Imported late: most checks need one of the two parsers, and each takes 10 ms to load.
    if dialect.endswith("json"):
        from zdoctor.parsers.json_tree import parse_json

        return parse_json(text, path, strict=dialect == "json")
    from zdoctor.parsers.yaml_tree import parse_yaml

    return parse_yaml(text, path, exponents=dialect == "yaml")
