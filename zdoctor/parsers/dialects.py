"""Picks the parser that reads a config as its consumer does."""

from __future__ import annotations

from zdoctor.parsers.tree import Node


def parse_as(text: str, path: str, dialect: str) -> Node:
    """`dialect` is "hjson", "json", "yaml", or "pyyaml" for YAML in which `1e-4` is a string."""
    # Imported late: most checks need one of the two parsers, and each takes 10 ms to load.
    if dialect.endswith("json"):
        from zdoctor.parsers.json_tree import parse_json

        return parse_json(text, path, strict=dialect == "json")
    from zdoctor.parsers.yaml_tree import parse_yaml

    return parse_yaml(text, path, exponents=dialect == "yaml")
