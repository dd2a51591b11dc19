"""Evaluates `$((...))` when all of its operands are known."""

from __future__ import annotations

import ast
import operator
import re
import warnings
from collections.abc import Callable

from zdoctor.interpreter.shell.text import HOLE

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda one, other: int(one / other),
    ast.Mod: lambda one, other: one - other * int(one / other),
    ast.Pow: lambda one, other: int(one ** range(64)[other]),
    ast.LShift: lambda one, other: one << range(64)[other],
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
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
            case ast.UnaryOp(op=ast.USub()):
                return -value(syntax.operand)
            case ast.BoolOp():
                return (all if isinstance(syntax.op, ast.And) else any)(map(value, syntax.values))
            case ast.IfExp():
                return value(syntax.body if value(syntax.test) else syntax.orelse)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                result = _OPERATORS[type(op)](value(left), value(right))
                if abs(result) < 2**63:
                    return result
        raise ValueError

    if len(expression) > _MAX_LENGTH or HOLE.search(expression):
        return None
    python = " ".join(expression.replace("&&", " and ").replace("||", " or ").split())
    if choice := re.fullmatch(r"([^?]+)\?([^?:]+):([^?:]+)", python.removeprefix("(")):
        python = f"({choice[2]}) if ({choice[1]}) else ({choice[3]}" + ")" * (python[0] != "(")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return int(value(ast.parse(python, mode="eval").body)) if "#" not in python else None
    except (SyntaxError, ValueError, LookupError, ArithmeticError, RecursionError, MemoryError):
        return None


def assignment(expression: str) -> tuple[str, str, bool] | None:
    """Split `n += 2` or `n++` into the name, its new value, and whether the old is the result."""
    text = expression.strip()
    if step := re.fullmatch(r"(\+\+|--)?([A-Za-z_]\w*)(\+\+|--)?", text):
        sign = step[1] or step[3]
        return (step[2], f"{step[2]}{sign[0]}1", bool(step[3])) if sign else None
    if found := re.fullmatch(r"([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)(.*)", text, re.S):
        name, op, operand = found.groups()
        return name, f"{name}{op}({operand})" if op else operand, False
    return None
