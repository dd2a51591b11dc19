"""Truth tests, comparisons and arithmetic on values that may be unknown.

Functions that return `bool | None` use None for an unknown answer.
"""

from __future__ import annotations

import ast
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

from zdoctor.interpreter.python.objects import (
    Bound,
    Class,
    Environment,
    External,
    Function,
    Instance,
    PathValue,
)
from zdoctor.interpreter.python.taint import (
    MODULO,
    Several,
    UnknownNumber,
    is_number,
    tainted,
    taints_of,
)
from zdoctor.model.values import Location
from zdoctor.parsers.tree import (
    MORE,
    Map,
    Node,
    Scalar,
    Seq,
    Slots,
    UnknownNode,
    is_none,
    may_be_unset,
    plain,
    text_of,
)

MAX_TEXT = 10_000
MAX_ITEMS = 1_000
_MAX_NUMBER = 2**256
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}
_ORDERINGS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def unknown(at: Location | None, *causes: Node | None) -> UnknownNode:
    """Return an unknown value computed from `causes`.

    It carries all of their taints, and takes its `needs` text from the first unknown cause.
    """
    result = UnknownNode(
        at, next((cause.needs for cause in causes if isinstance(cause, UnknownNode)), "")
    )
    result.taints = taints_of(*causes)
    return result


def any_number(at: Location | None, *causes: Node | None) -> Node:
    """Like `unknown`, for a plain Python number."""
    result = unknown(at, *causes)
    return tainted(UnknownNumber(at, result.needs), *result.taints)


def boolean(answer: bool | None, at: Location | None, *causes: Node | None) -> Node:
    """Return a node for `answer`, or an unknown computed from `causes` if it is None."""
    return unknown(at, *causes) if answer is None else Scalar(answer, at)


def any_true(answers: Iterable[bool | None], complete: bool = True) -> bool | None:
    """Return `any(answers)`, or None if unknown. Unless `complete`, more answers may exist."""
    seen = set(answers)
    if True in seen:
        return True
    return False if complete and None not in seen else None


def as_text(node: Scalar) -> str:
    """Return `str(node.value)`, without converting an integer that is too long to print."""
    too_long = isinstance(node.value, int) and abs(node.value) >= _MAX_NUMBER
    return "a huge number" if too_long else str(node.value)


def truth(node: Node) -> bool | None:
    """Return `bool(node)`, or None if it is unknown."""
    if isinstance(node, Scalar):
        return bool(node.value)
    if isinstance(node, Map | Seq):
        if any(not may_be_unset(entry) for _, entry in node.entries()):
            return True
        return None if node.slots else False
    if isinstance(node, Instance):
        sized = node.method("__len__") or node.method("__bool__")
        return True if node.is_constructed and not sized else None
    return True if isinstance(node, Function | Class | Bound | Several) else None


def compare(op: ast.cmpop, left: Node, right: Node) -> bool | None:
    if isinstance(left, Several) and _is_below_two(right):
        left = Scalar(2)
    elif isinstance(right, Several) and _is_below_two(left):
        right = Scalar(2)
    if isinstance(op, ast.In | ast.NotIn):
        answer = _contains(right, left)
    elif type(op) in _ORDERINGS:
        try:
            return bool(_ORDERINGS[type(op)](plain(left), plain(right)))
        except (ValueError, TypeError):
            return None
    else:
        answer = _equal(left, right)
    negated = isinstance(op, ast.NotIn | ast.NotEq | ast.IsNot)
    return None if answer is None else answer != negated


def _is_below_two(node: Node) -> bool:
    """Return whether the node compares in the same way with every number from 2 on."""
    if isinstance(node, Seq):
        return node.exact and all(map(_is_below_two, node.items))
    return isinstance(node, Scalar) and not (
        isinstance(node.value, int | float) and node.value >= 2
    )


def _equal(left: Node, right: Node) -> bool | None:
    for one, other in ((left, right), (right, left)):
        is_object = isinstance(other, Map | Seq | Function | Class) or (
            isinstance(other, Instance) and other.is_constructed
        )
        if isinstance(one, Scalar) and one.value is None and is_object:
            return False
        if isinstance(other, External) and "DistributedType." in other.name and text_of(one):
            return text_of(one) == other.name.rpartition(".")[2]
    try:
        return plain(left) == plain(right)
    except ValueError:
        return None


def _contains(whole: Node, part: Node) -> bool | None:
    if not isinstance(part, Scalar):
        return None
    if isinstance(whole, Map):
        entry = whole.slots.get(part.value)
        if isinstance(whole, Environment) and part.value in whole.provisional:
            initial, is_set = whole.provisional[part.value]
            if entry is initial:
                return is_set
        if entry is None:
            return None if MORE in whole.slots else False
        if isinstance(whole, Environment) and is_none(entry.node):
            return False
        # Code that made the contents unknown may also have removed the key.
        is_forgotten = MORE in whole.slots and type(entry.node) is UnknownNode
        return None if may_be_unset(entry) or is_forgotten else True
    if isinstance(whole, Seq):
        return any_true((_equal(item, part) for item in whole.items), whole.exact)
    if isinstance(whole, Scalar) and isinstance(whole.value, str) and isinstance(part.value, str):
        return part.value in whole.value
    return None


def calculate(op: ast.operator, left: Node, right: Node, at: Location) -> Node:
    """Apply a binary operator. The result is unknown if it would exceed the size limits."""
    if isinstance(left, Seq) and isinstance(right, Seq) and isinstance(op, ast.Add):
        items = left.items + right.items
        more = left.node(MORE) or right.node(MORE)
        return Seq(at, items, left.kind, more) if len(items) <= MAX_ITEMS else UnknownNode(at)
    if isinstance(left, Map) and isinstance(right, Map) and isinstance(op, ast.BitOr):
        kept = () if MORE in right.slots else left.slots.items()
        return Map(at, Slots([*kept, *right.slots.items()]))
    for count, factor in ((left, right), (right, left)) if isinstance(op, ast.Mult) else ():
        if (
            isinstance(count, Several)
            and is_number(factor)
            and compare(ast.GtE(), factor, Scalar(1))
        ):
            return tainted(Several(at, count.needs), *count.taints)
    if not (isinstance(left, Scalar) and isinstance(right, Scalar)):
        result = (any_number if is_number(left) and is_number(right) else unknown)(at, left, right)
        return tainted(result, MODULO) if isinstance(op, ast.Mod) else result
    one, other = left.value, right.value
    if isinstance(one, str) and isinstance(other, str) and len(one) + len(other) <= MAX_TEXT:
        if isinstance(op, ast.Add):
            return Scalar(one + other, at)
        if isinstance(op, ast.Div):
            return PathValue(os.path.join(one, other), at)
    if isinstance(one, int | float) and isinstance(other, int | float):
        grows_fast = isinstance(op, ast.Pow | ast.LShift)
        if max(abs(one), abs(other)) < _MAX_NUMBER and not (grows_fast and abs(other) > 256):
            try:
                number = _ARITHMETIC[type(op)](one, other)
            except (KeyError, ArithmeticError, TypeError, ValueError):
                return UnknownNode(at)
            return Scalar(number, at) if abs(number) < _MAX_NUMBER else UnknownNode(at)
    return UnknownNode(at)


def concatenate(at: Location, *nodes: Node) -> Node:
    """Join the parts of an f-string."""
    texts = [as_text(node) for node in nodes if isinstance(node, Scalar)]
    if len(texts) < len(nodes) or sum(map(len, texts)) > MAX_TEXT:
        return unknown(at, *nodes)
    return Scalar("".join(texts), at)


def bool_op(stops_on: bool, at: Location, first: Node, rest: Node) -> Node:
    """Return `first or rest` if `stops_on` is True, and otherwise `first and rest`."""
    if (answer := truth(first)) is not None:
        return first if answer is stops_on else rest
    # `unknown and False` is false whatever the unknown is.
    if isinstance(rest, Scalar) and rest.value is stops_on:
        return rest
    return unknown(at, first, rest)


def unary(op: ast.unaryop, at: Location, operand: Node) -> Node:
    if isinstance(op, ast.Not):
        answer = truth(operand)
        return boolean(None if answer is None else not answer, at, operand)
    if isinstance(op, ast.USub):
        return calculate(ast.Sub(), Scalar(0), operand, at)
    return unknown(at, operand)
