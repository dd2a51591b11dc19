"""Reads the bounds of the loops, and the periodic conditions, around a call in a training loop."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import UnionType
from typing import NamedTuple

from zdoctor.frontends import read
from zdoctor.frontends.torch import data
from zdoctor.frontends.torch.model_tags import FromLoader, taints
from zdoctor.interpreter.python.context import Loop
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import Instance, Scope
from zdoctor.model.actions import Guard
from zdoctor.model.syntax import callee_name
from zdoctor.model.values import ABSENT, Known, Location, Unknown, Value, convert, known_or
from zdoctor.parsers.tree import Entry, Node, Seq

# These yield one item for each item of their first argument.
_PASS_THROUGH = ("enumerate", "tqdm", "track", "iter")
_PURE = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.UnaryOp)


class Condition(NamedTuple):
    """An `if` around a call. If it tests `counter % period`, both are given."""

    syntax: ast.If
    is_decided: bool
    counter: str | None = None
    period: Value[int] = ABSENT


class Bounds(NamedTuple):
    """What one loop iterates over, and what ends it."""

    at: Location
    reads_loader: bool
    # The length of a `range`.
    length: Value[int]
    # The loop's own index variable.
    variable: str | None
    # Each variable that the body increments by 1, with the conditions under which it does.
    counters: dict[str, tuple[ast.If, ...]]
    # The value of a variable at which the loop ends, by its own test or by a `break`.
    limits: dict[str, Value[int]]
    has_continue: bool


class Surroundings(NamedTuple):
    """The loops around a call, outermost first, and the conditions inside the innermost."""

    at: Location
    loops: tuple[Bounds, ...]
    conditions: tuple[Condition, ...]
    guards: tuple[Guard, ...]
    # False if the innermost loop is unrolled, so that its conditions may hold just this once.
    is_repeated: bool


class LoopReader:
    """Describes the interpreter's current position. Each loop is read once."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._bounds: dict[tuple[ast.AST, Scope], Bounds] = {}

    def surroundings(self, at: Location) -> Surroundings:
        """Describe the call at `at`, which must be inside a loop."""
        context, frames = self._interpreter.context, self._interpreter.frames
        loop, guards = context.loops[-1], tuple(context.guards)
        # The call may be in a function that the loop's body calls, at any depth.
        own = (n for n, frame in enumerate(frames) if frame.scope is loop.scope)
        called = frames[next(own, -1) + 1 :]
        bodies = [(f.running_function.syntax, f.scope) for f in called if f.running_function]
        positions = [*(frame.called_at for frame in called), at]
        undecided = {guard.at[:2] for guard in guards if not guard.is_decided}
        conditions = [
            self._condition(test, scope, (scope.path, test.lineno) not in undecided)
            for (root, scope), position in zip(
                [(loop.syntax, loop.scope), *bodies], positions, strict=False
            )
            if position and position.path == scope.path
            for test in _conditions_around(root, position.line)
        ]
        loops = tuple(map(self._bounds_of, context.loops))
        return Surroundings(at, loops, tuple(conditions), guards, loop.is_repeated)

    def _condition(self, syntax: ast.If, scope: Scope, is_decided: bool) -> Condition:
        periods = [
            part
            for part in ast.walk(syntax.test)
            if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mod)
        ]
        if len(periods) != 1:
            return Condition(syntax, is_decided and not periods)
        period = self._count(periods[0].right, scope)
        return Condition(syntax, False, _variable(periods[0].left), period)

    def _bounds_of(self, loop: Loop) -> Bounds:
        if (key := (loop.syntax, loop.scope)) not in self._bounds:
            self._bounds[key] = self._read_bounds(loop)
        return self._bounds[key]

    def _read_bounds(self, loop: Loop) -> Bounds:
        syntax, counters, tests = loop.syntax, {}, []
        body = list(_statements(syntax.body, ()))
        skips = any(isinstance(statement, ast.Continue) for statement, _ in body)
        for statement, conditions in body:
            match statement:
                case ast.AugAssign(op=ast.Add(), value=ast.Constant(value=1)):
                    counters[ast.unparse(statement.target)] = conditions
                case ast.Break() if conditions and statement in conditions[-1].body:
                    tests += _comparisons(conditions[-1].test, ast.GtE | ast.Gt | ast.Eq)
        if isinstance(syntax, ast.While):
            tests += _comparisons(syntax.test, ast.Lt | ast.LtE)
        limits = {name: self._count(limit, loop.scope) for name, limit in tests}
        if isinstance(syntax, ast.While):
            return Bounds(loop.at, False, ABSENT, None, counters, limits, skips)
        length, index = self._length(syntax.iter, loop.scope), None
        is_counted = isinstance(syntax.iter, ast.Call) and callee_name(syntax.iter) == "enumerate"
        if is_counted and isinstance(syntax.target, ast.Tuple):
            index = ast.unparse(syntax.target.elts[0])
        elif length is not ABSENT:
            index = ast.unparse(syntax.target)
        return Bounds(loop.at, _reads_loader(loop.source), length, index, counters, limits, skips)

    def _length(self, iterable: ast.expr, scope: Scope) -> Value[int]:
        """Return the end of a `range`, counted from 0, wherever a resume may make it start."""
        while isinstance(iterable, ast.Call) and iterable.args:
            if callee_name(iterable) in ("range", "trange"):
                break
            if callee_name(iterable) not in _PASS_THROUGH:
                return ABSENT
            iterable = iterable.args[0]
        match getattr(iterable, "args", None):
            case [_, ast.BinOp(left=last, op=ast.Add(), right=ast.Constant(value=1))] | [last]:
                return self._count(last, scope)
            case [first, end]:
                from_one = known_or(self._count(first, scope), 0) == 1
                return convert(self._count(end, scope), lambda count: count - from_one)
        return ABSENT

    def _count(self, syntax: ast.expr, scope: Scope) -> Value[int]:
        """Evaluate a whole number again, if that cannot repeat a call."""
        at = Location(scope.path, syntax.lineno, syntax.col_offset + 1)
        parts = (part for part in ast.walk(syntax) if isinstance(part, ast.expr))
        if all(isinstance(part, _PURE) for part in parts):
            node = self._interpreter.evaluate(syntax, scope)
            count = read.value(Entry(node.at or at, node), read.integer)
            if isinstance(count, Known | Unknown):
                return count
        return Unknown(f"the value at {at.path}:{at.line}, which is known only at run time")


def _conditions_around(root: ast.AST, line: int) -> Iterator[ast.If]:
    for child in ast.iter_child_nodes(root):
        if isinstance(child, ast.stmt) and child.lineno <= line <= (child.end_lineno or 0):
            if isinstance(child, ast.If) and line >= child.body[0].lineno:
                yield child
            yield from _conditions_around(child, line)


def _statements(
    block: list[ast.stmt], conditions: tuple[ast.If, ...]
) -> Iterator[tuple[ast.stmt, tuple[ast.If, ...]]]:
    """Yield the statements of a loop's body that are in no inner loop, with their conditions."""
    for statement in block:
        yield statement, conditions
        if isinstance(statement, ast.If):
            yield from _statements(statement.body + statement.orelse, (*conditions, statement))
        elif isinstance(statement, ast.With | ast.Try):
            yield from _statements(statement.body, conditions)


def _comparisons(test: ast.expr, operators: type | UnionType) -> list[tuple[str, ast.expr]]:
    """Return the variable and the limit of each comparison in `test` with one of `operators`."""
    return [
        (name, part.comparators[0])
        for part in ast.walk(test)
        if isinstance(part, ast.Compare)
        and isinstance(part.ops[0], operators)
        and (name := _variable(part.left))
    ]


def _variable(syntax: ast.expr) -> str | None:
    """Return the text of a variable, which may have a constant added to it."""
    if isinstance(syntax, ast.BinOp) and isinstance(syntax.op, ast.Add):
        return _variable(syntax.left) if isinstance(syntax.right, ast.Constant) else None
    is_variable = isinstance(syntax, ast.Name | ast.Attribute | ast.Subscript)
    return ast.unparse(syntax) if is_variable else None


def _reads_loader(source: Node) -> bool:
    source = data.source_of(source)
    if isinstance(source, Instance) and source.name in _PASS_THROUGH:
        return any(map(_reads_loader, source.arguments.positional[:1]))
    is_generator = isinstance(source, Seq) and source.kind == "generator"
    return data.is_loader(source) or (is_generator and bool(taints(FromLoader, source)))
