"""Evaluates `$((...))` and `[ ... ]` when all of their operands are known."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda one, other: int(one / other),
    ast.Mod: operator.mod,
}
_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_MAX_LENGTH = 200


def calculate(expression: str, variable: Callable[[str], str | None]) -> int | None:
    """Return the value of an integer expression, or None if it is unknown or unsupported."""

    def value(syntax: ast.expr) -> int:
        match syntax:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name():
                return int((variable(syntax.id) or "")[:30])
            case ast.BinOp():
                return _OPERATORS[type(syntax.op)](value(syntax.left), value(syntax.right))
        raise ValueError

    if len(expression) > _MAX_LENGTH:
        return None
    try:
        bare = re.sub(r"\$\{(\w+)\}|\$(\w+)", r"\1\2", expression.replace("\\*", "*"))
        return value(ast.parse(bare.strip(), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        return None


def evaluate_test(words: list[str | None]) -> bool | None:
    """Return the result of `[ words ]`, or None if it is unknown. An unknown word is None."""
    match words:
        case ["!", *rest]:
            answer = evaluate_test(rest)
            return None if answer is None else not answer
        case [str(text)] | ["-n", str(text)]:
            return bool(text)
        case ["-z", str(text)]:
            return not text
        case [str(one), "=" | "==" | "!=" as op, str(other)] if not set(other) & set("*?["):
            return (one == other) != (op == "!=")
        case [str(one), str(op), str(other)] if op in _COMPARISONS:
            if all(re.fullmatch(r"-?\d{1,18}", number) for number in (one, other)):
                return bool(_COMPARISONS[op](int(one), int(other)))
    return None
