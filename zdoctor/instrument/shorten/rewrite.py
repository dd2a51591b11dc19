"""Rewrites the user's modules as they are loaded, so that their loops and conditions call us.

Each rewritten expression keeps its position, so tracebacks show the user's own lines.
"""

from __future__ import annotations

import ast
import builtins
import os
import re
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from typing import Any, TypeVar

from zdoctor.instrument.job import frames
from zdoctor.instrument.job.patching import around
from zdoctor.instrument.shorten import clocks, conditions, loops, sets
from zdoctor.model.syntax import last_name

_HOOKS = "__zdoctor__"
# These decorators compile a function from its bytecode or its source.
_COMPILERS = re.compile(r"jit|script|vectorize|numba|triton|cython")
# Calls that iterate over their positional arguments without changing how many items there are.
_KEEP_LENGTH = ("enumerate", "zip", "tqdm", "track", "reversed", "iter")
_KEEP_ORDER = ("list", "tuple", "enumerate", "zip")
_CLOCKS = ("now", "utcnow", "today", "time", "strftime", "localtime", "gmtime", "ctime", "asctime")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
Node = TypeVar("Node", bound=ast.AST)


class Rewriter(ast.NodeTransformer):
    def __init__(self, path: str, tree: ast.AST) -> None:
        self._path = path
        self._roles: dict[ast.AST, str] = {}
        self._loop_depth = 0
        changed = (node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign))
        self._counted = {last_name(target) for target in changed} - {""}
        self._sorted = sets.sorted_at_once(tree)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(_COMPILERS.search(ast.unparse(each)) for each in node.decorator_list):
            return node
        outer, self._loop_depth = self._loop_depth, 0
        self.generic_visit(node)
        self._loop_depth = outer
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self._visit_loop(node)
        # The consumer of a generator decides how long it runs.
        if not _yields(node):
            node.iter = self._loop(node, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self._mark(node.test, "while")
        self._visit_loop(node)
        if _yields(node) or node.orelse:
            return node
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        turn = ast.Name("__zdoctor_turn__", ast.Store())
        turns = self._hook("turns", node, [], node.test)
        body = [ast.copy_location(leave, node.test), *node.body]
        return ast.copy_location(ast.For(turn, turns, body, []), node)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        has_call = any(isinstance(each, ast.Call) for each in ast.walk(node.elt))
        self.generic_visit(node)
        first = node.generators[0]
        if has_call and not first.is_async:
            first.iter = self._loop(node, first.iter, "comprehension")
        return node

    visit_GeneratorExp = visit_ListComp

    def visit_If(self, node: ast.If) -> ast.AST:
        self._mark(node.test, self._role_of_branch([*node.body, *node.orelse]))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self._mark(node.test, "value")
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self._mark(node.test, "raises")
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        left, right, op = node.left, node.comparators[0], type(node.ops[0]).__name__
        if len(node.ops) > 1 or op not in conditions.OPERATORS or _is_text(left) or _is_text(right):
            return self.generic_visit(node)
        if _is_remainder(left):
            if isinstance(right, ast.Constant) and isinstance(right.value, int):
                self._roles[left] = "first" if right.value in (0, 1) else "last"
            elif isinstance(right, ast.BinOp) and isinstance(right.op, ast.Sub):
                self._roles[left] = "last"
            return self.generic_visit(node)
        role = self._roles.get(node, "flag")
        is_counted = bool({last_name(left), last_name(right)} & self._counted)
        has_zero = any(isinstance(e, ast.Constant) and e.value == 0 for e in (left, right))
        details = ast.Constant((op, role, is_counted, has_zero))  # type: ignore[arg-type]
        return self._hook("compare", node, [details, self.visit(left), self.visit(right)])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not) and _is_remainder(node.operand):
            self._roles[node.operand] = "first"
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not (_is_remainder(node) and node in self._roles):
            return node
        is_last = ast.Constant(self._roles[node] == "last")
        return self._hook("remainder", node, [is_last, node.left, node.right])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if (name := last_name(node.func)) in _CLOCKS and not any(map(_is_starred, node.args)):
            hook = self._hook("clock", node, [ast.Constant(name), node.func, *node.args])
            hook.keywords = node.keywords
            return hook
        if isinstance(node.func, ast.Name) and name in _KEEP_ORDER and node not in self._sorted:
            node.args = [
                self._hook("ordered", each, [each]) if _may_be_set(each) else each
                for each in node.args
            ]
        return self._truth(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._truth(node)

    def _truth(self, node: ast.expr) -> ast.AST:
        is_exit = self._roles.get(node) in ("ends-loop", "leaves", "while")
        role = ast.Constant(self._roles.get(node))
        return self._hook("truth", node, [role, node]) if is_exit else node

    def _visit_loop(self, node: ast.AST) -> None:
        self._loop_depth += 1
        self.generic_visit(node)
        self._loop_depth -= 1

    def _mark(self, test: ast.expr, role: str) -> None:
        """Give each operand of a condition's `and`, `or` and `not` the role of the whole."""
        if isinstance(test, ast.BoolOp):
            for value in test.values:
                self._mark(value, role)
        elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            self._mark(test.operand, role)
        else:
            self._roles[test] = role

    def _role_of_branch(self, body: Sequence[ast.stmt]) -> str:
        inside = [*_walk(body, (*_FUNCTIONS, *_LOOPS))]
        kinds = set(map(type, inside))
        if ast.Break in kinds or (ast.Return in kinds and self._loop_depth):
            return "ends-loop"
        calls = (last_name(each.func) for each in inside if isinstance(each, ast.Call))
        if ast.Raise in kinds or {"exit", "quit"} & set(calls):
            return "raises"
        if kinds & {ast.Continue, ast.Return}:
            return "leaves"
        values = (each.value for each in inside if isinstance(each, ast.Assign))
        sets_flag = any(isinstance(v, ast.Constant) and isinstance(v.value, bool) for v in values)
        return "sets-flag" if sets_flag else "branch"

    def _loop(self, node: ast.stmt | ast.expr, iterable: ast.expr, hook: str = "loop") -> ast.expr:
        self._note_lengths(iterable)
        return self._hook(hook, node, [iterable], iterable)

    def _note_lengths(self, call: ast.expr) -> None:
        """Pass what `enumerate(tqdm(loader))` wraps through us, since the result has no length."""
        if isinstance(call, ast.Call) and (name := last_name(call.func)) in _KEEP_LENGTH:
            for index, argument in enumerate(call.args if name == "zip" else call.args[:1]):
                if not _is_starred(argument):
                    self._note_lengths(argument)
                    call.args[index] = self._hook("measured", argument, [argument])

    def _hook(
        self, name: str, site: Any, arguments: list[ast.expr], position: ast.AST | None = None
    ) -> ast.Call:
        where = ast.Constant(f"{self._path}:{site.lineno}:{site.col_offset + 1}")
        function = ast.Attribute(ast.Name(_HOOKS, ast.Load()), name, ast.Load())
        return ast.copy_location(ast.Call(function, [where, *arguments], []), position or site)


def _walk(nodes: Sequence[ast.AST], barriers: tuple[type, ...]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, barriers):
            yield node
            yield from _walk([*ast.iter_child_nodes(node)], barriers)


def _yields(loop: ast.For | ast.While) -> bool:
    kinds = (ast.Yield, ast.YieldFrom, ast.Await)
    return any(isinstance(each, kinds) for each in _walk(loop.body, _FUNCTIONS))


def _may_be_set(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return last_name(node.func) == "set"
    return isinstance(node, ast.Name | ast.Attribute | ast.Set | ast.SetComp | ast.BinOp)


def _is_starred(node: ast.AST) -> bool:
    return isinstance(node, ast.Starred)


def _is_text(node: ast.AST) -> bool:
    is_other = isinstance(node, ast.Constant) and not isinstance(node.value, int | float)
    return is_other or isinstance(node, ast.JoinedStr)


def _is_remainder(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and not _is_text(node.left)


def compile_rewritten(source: bytes | str, path: str) -> types.CodeType:
    # A syntax error is the job's, so this comes first: it also finds those that parsing does not.
    original = compile(source, path, "exec", dont_inherit=True)
    tree = ast.parse(source, original.co_filename)
    tree = ast.fix_missing_locations(Rewriter(os.path.abspath(path), tree).visit(tree))
    code: types.CodeType = compile(tree, path, "exec", dont_inherit=True)
    return code


def install() -> None:
    hooks = types.SimpleNamespace(
        loop=loops.loop,
        comprehension=loops.comprehension,
        turns=loops.turns,
        measured=loops.measured,
        compare=conditions.compare,
        remainder=conditions.remainder,
        truth=conditions.truth,
        clock=clocks.read,
        ordered=sets.ordered,
    )
    setattr(builtins, _HOOKS, hooks)

    # This neither reads nor writes a cached .pyc file.
    @around(SourceFileLoader, "get_code")
    def get_code(original: Any, self: Any, name: str) -> Any:
        if not frames.is_user_file(os.path.abspath(self.path)):
            return original(self, name)
        return compile_rewritten(self.get_data(self.path), self.path)

    import runpy

    # multiprocessing loads the main script of a spawned process through this.
    @around(runpy, "_get_code_from_file")
    def get_code_from_file(original: Any, *args: Any) -> Any:
        found = original(*args)
        path = os.fspath(args[-1])
        if not frames.is_user_file(os.path.abspath(path)):
            return found
        code = SourceFileLoader("__main__", path).get_code("__main__")
        return (code, found[1]) if isinstance(found, tuple) else code
