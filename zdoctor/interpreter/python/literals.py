"""Converts text that is a Python literal to a node, as `ast.literal_eval` does."""

from __future__ import annotations

import ast
import warnings

from zdoctor.model.values import Location
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Seq, Slots, text_of

_MAX_LENGTH = 200


def literal(word: Node) -> Node | None:
    """Return the value of a known string that is a short Python literal, and otherwise None."""
    text = text_of(word)
    if text is None or len(text) > _MAX_LENGTH:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _node(ast.literal_eval(text), word.at)
    except (ValueError, SyntaxError, TypeError):
        return None


def _node(value: object, at: Location | None) -> Node:
    if isinstance(value, dict):
        return Map(at, Slots((key, Entry(at, _node(item, at))) for key, item in value.items()))
    if isinstance(value, list | tuple | set):
        items = sorted(value, key=repr) if isinstance(value, set) else value
        return Seq(at, [_node(item, at) for item in items], type(value).__name__)
    return Scalar(value, at)
