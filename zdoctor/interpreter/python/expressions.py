"""Evaluates expressions to nodes."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from zdoctor.interpreter.python import operators
from zdoctor.interpreter.python.context import pushed
from zdoctor.interpreter.python.heap import either, when_set
from zdoctor.interpreter.python.objects import (
    ITEMS,
    UNKNOWN_ARGV,
    Arguments,
    Bound,
    Class,
    Environment,
    External,
    Function,
    Instance,
    Scope,
)
from zdoctor.interpreter.python.operators import MAX_ITEMS, boolean, truth, unknown
from zdoctor.interpreter.python.taint import (
    LOSS,
    REPEATED,
    ByRank,
    Divided,
    UnknownIterable,
    on_each_rank,
    tainted,
    taints_of,
)
from zdoctor.interpreter.python.usage import ANY_VARIABLE, dotted
from zdoctor.model.values import Location
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Scalar,
    Seq,
    Slots,
    UnknownNode,
    text_of,
    unseen_slots,
)

if TYPE_CHECKING:
    from zdoctor.interpreter.python.interpreter import Interpreter

# A loop over more items than this is interpreted once, for an unknown item.
MAX_ITERATIONS = 256
# A loop is unrolled no further once it has taken this many steps, and a few for each item.
_MAX_UNROLLED_STEPS, _STEPS_PER_ITEM = 2_000, 60


class Expressions:
    """Evaluates expressions and assignment targets in one scope."""

    def __init__(self, interpreter: Interpreter, scope: Scope) -> None:
        self.interpreter, self.scope, self.heap = interpreter, scope, interpreter.heap
        self.context, self._loops = interpreter.context, len(interpreter.context.loops)
        self.usage = interpreter.usage
        # In a generator, the taints of everything that it yields.
        self.yielded = Node.taints

    def at(self, syntax: ast.expr | ast.stmt | ast.keyword) -> Location:
        """Return the source location of a syntax node."""
        # This runs at every step, and `tuple.__new__` is the fastest way to create a `Location`.
        return tuple.__new__(Location, (self.scope.path, syntax.lineno, syntax.col_offset + 1))

    def value(self, syntax: ast.expr) -> Node:
        """Evaluate an expression. Unsupported syntax evaluates to an unknown value."""
        self.interpreter.tick()
        at = self.at(syntax)
        match syntax:
            case ast.Constant():
                return Scalar(syntax.value, at)
            case ast.Name():
                self.usage.read(node := self._name(syntax.id, at), at)
                return node
            case ast.Attribute():
                self.usage.read_attribute(owner := self.value(syntax.value), syntax.attr, at)
                self.usage.read(node := self.interpreter.attribute(owner, syntax.attr, at), at)
                return node
            case ast.Subscript():
                return self._subscript(
                    _contents(self.value(syntax.value)), self.value(syntax.slice), at
                )
            case ast.Call():
                return self.call(self.value(syntax.func), self.arguments(syntax))
            case ast.List() | ast.Tuple() | ast.Set():
                items, more = self._unpack_items(syntax.elts)
                return Seq(at, items, type(syntax).__name__.lower(), more)
            case ast.Dict():
                return self._dict(syntax)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(syntax)
            case ast.JoinedStr():
                return self._f_string(syntax)
            case ast.Yield(value=ast.expr() as given) | ast.YieldFrom(value=given):
                passes = len(self.context.loops) - self._loops + isinstance(syntax, ast.YieldFrom)
                self.yielded |= taints_of(self.value(given)) | ({REPEATED} if passes > 1 else set())
            case ast.Lambda():
                self.usage.read(node := self.function(syntax), at)
                return node
            case ast.NamedExpr():
                self.assign(syntax.target, node := self.value(syntax.value))
                return node
            case ast.IfExp():
                return self._conditional(syntax)
            case ast.Slice():
                bounds = (syntax.lower, syntax.upper, syntax.step)
                return Seq(at, [self.value(b) if b else Scalar(None) for b in bounds], "slice")
            case ast.BoolOp():
                return self._bool_op(syntax.values, isinstance(syntax.op, ast.Or), at)
            case ast.Compare():
                return self._compare(syntax)
            case ast.UnaryOp():
                operand = self.value(syntax.operand)
                return on_each_rank(partial(operators.unary, syntax.op, at), at, operand)
            case ast.BinOp():
                left, right = self.value(syntax.left), self.value(syntax.right)
                return self.calculate(syntax.op, left, right, syntax.right, at)
        return UnknownNode(at)

    def call(self, callee: Node, arguments: Arguments) -> Node:
        """Interpret a call that is written in the code, as opposed to one that a stub makes."""
        if isinstance(callee, Bound):
            name = dotted(callee.receiver, callee.function.name)
            self.usage.call(name, arguments, callee.receiver)
        elif isinstance(callee, Function | Class):
            self.usage.call(callee.name, arguments)
        return self.interpreter.call(callee, arguments)

    def arguments(self, call: ast.Call) -> Arguments:
        """Evaluate a call's arguments, and unpack `*args` and `**kwargs`."""
        positional, more = self._unpack_items(call.args)
        keywords = Map(self.at(call))
        for keyword in call.keywords:
            node = self.value(keyword.value)
            if keyword.arg:
                keywords.slots[keyword.arg] = Entry(self.at(keyword), node)
            else:
                # `**` cannot override an argument that is also passed by name.
                for key, entry in _unpacked(node, self.at(keyword)).items():
                    keywords.slots.setdefault(key, entry)
        return Arguments(self.at(call), positional, keywords, more)

    def function(self, syntax: ast.FunctionDef | ast.Lambda) -> Function:
        """Create a function object, and evaluate its default arguments."""
        signature = syntax.args
        ordered = signature.posonlyargs + signature.args
        pairs = [
            *zip(reversed(ordered), reversed(signature.defaults), strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        defaults = {parameter.arg: self.value(given) for parameter, given in pairs if given}
        return Function(syntax, self.scope.enclosing(), defaults, self.at(syntax))

    def bind_name(self, name: str, entry: Entry | None) -> None:
        """Set or delete a variable, respecting `global` and `nonlocal`."""
        self.heap.store(self.scope.outer_names.get(name, self.scope).slots, name, entry)

    def assign(self, target: ast.expr, node: Node | None) -> None:
        """Assign `node` to `target`, or delete the target if `node` is None."""
        at = self.at(target)
        entry = None if node is None else Entry(at, node)
        match target:
            case ast.Name():
                self.bind_name(target.id, entry)
            case ast.Attribute():
                owner = self.value(target.value)
                if node:
                    self.interpreter.answer("assigned", owner, target.attr, node, at)
                self.usage.set(owner, target.attr, node, at)
                self.heap.set_item(owner, Scalar(target.attr), entry, at)
            case ast.Subscript():
                owner, key = self.value(target.value), self.value(target.slice)
                if name := text_of(key):
                    self.usage.set(owner, name, node, at)
                elif isinstance(owner, Environment):
                    self.usage.set(owner, ANY_VARIABLE, node, at)
                self.heap.set_item(owner, key, entry, at)
            case ast.Starred():
                self.assign(target.value, node)
            case ast.Tuple() | ast.List():
                items = node.items if isinstance(node, Seq) and node.exact else []
                stars = [i for i, part in enumerate(target.elts) if isinstance(part, ast.Starred)]
                if stars and len(items) >= len(target.elts) - 1:
                    end = len(items) - (len(target.elts) - 1 - stars[0])
                    items[stars[0] : end] = [Seq(at, items[stars[0] : end])]
                for index, part in enumerate(target.elts):
                    fits = len(items) == len(target.elts)
                    self.assign(part, items[index] if fits else unknown(at, node))

    def items_of(self, source: Node, at: Location | None) -> Iterator[tuple[Node, bool]]:
        """Yield each known item with True, and then one with False that represents any others.

        Items count as unknown once the caller has spent too many steps on the earlier ones.
        """
        interpreter, (items, more) = self.interpreter, self._known_items(source)
        allowed = interpreter.steps + _MAX_UNROLLED_STEPS
        for item in items:
            if interpreter.steps > allowed or interpreter.limits.skims:
                more = True
                break
            allowed += _STEPS_PER_ITEM
            # An item that is there on some paths only must not pass for a certain one.
            yield item if when_set(item) is item else unknown(item.at, item), True
        if more:
            yield self.unknown_item(source, at), False

    def _known_items(self, node: Node) -> tuple[list[Node], bool]:
        node = _contents(node)
        if isinstance(node, Map) and node.exact:
            node = Seq(node.at, [Scalar(key, entry.at) for key, entry in node.entries()])
        if not isinstance(node, Seq):
            return [], True
        # So long a list is data, such as class names, and not settings.
        return ([], True) if len(node.slots) > MAX_ITERATIONS else (node.items, not node.exact)

    def calculate(
        self, op: ast.operator, left: Node, right: Node, right_syntax: ast.expr, at: Location
    ) -> Node:
        """Apply a binary operator, and taint a loss that is divided."""
        result = on_each_rank(partial(operators.calculate, op, at=at), at, left, right)
        if isinstance(op, ast.Div) and LOSS in left.taints and LOSS not in right.taints:
            is_named = "accum" in ast.unparse(right_syntax).lower()
            tainted(result, Divided(at, right, result, is_named))
        return result

    def unknown_item(self, source: Node, at: Location | None) -> Node:
        """Return a node that represents the items which are not known."""
        return source.item if isinstance(source, UnknownIterable) else unknown(at, source)

    def _conditional(self, syntax: ast.IfExp) -> Node:
        test, at = self.value(syntax.test), self.at(syntax)

        def branch(outcome: bool) -> Node:
            with pushed(self.context.guards, self.context.guard(test, outcome, at)):
                return self.value(syntax.body if outcome else syntax.orelse)

        if (answer := self.context.decide(test)) is None:
            result = either(self.heap.try_each([True, False], branch, at), at)
            if isinstance(result, UnknownNode):
                result.taints |= taints_of(test)
            return result
        return self.value(syntax.body if answer else syntax.orelse)

    def _name(self, name: str, at: Location) -> Node:
        for scope in self.scope.chain():
            if name in scope.slots:
                return when_set(scope.slots[name].node)
        if hasattr(builtins, name):
            return External(f"builtins.{name}", at)
        # `scope` is now the module. A name can be traced to `import *` only if the module has a
        # single such import.
        if len(scope.star_imports) == 1:
            return External(f"{scope.star_imports[0]}.{name}", at)
        return UnknownNode(at)

    def _subscript(self, owner: Node, key: Node, at: Location) -> Node:
        if isinstance(owner, Seq) and isinstance(key, Scalar) and isinstance(key.value, int):
            if owner.exact and -len(owner.slots) <= key.value < len(owner.slots):
                return owner.items[key.value]
        elif isinstance(key, Seq) and key.kind == "slice":
            return _slice(owner, key, at) or unknown(at, owner, key)
        elif isinstance(owner, Map) and isinstance(key, Scalar):
            if isinstance(owner, Environment):
                # Unlike `get`, this raises if the variable is not set.
                self.usage.call("os.environ[]", Arguments(at, [key]))
            self.usage.look_up(owner, key.value)
            return owner.node(key.value) or UnknownNode(at)
        elif isinstance(owner, External) and owner.name.startswith("typing."):
            return owner
        return unknown(at, owner, key)

    def _unpack_items(self, parts: list[ast.expr]) -> tuple[list[Node], Node | None]:
        """Evaluate items with `*` unpacking. Return them, and a node for any unknown rest."""
        items: list[Node] = []
        more = None
        for part in parts:
            if not isinstance(part, ast.Starred):
                items.append(self.value(part))
            elif isinstance(node := self.value(part.value), Seq) and len(items) < MAX_ITEMS:
                items += node.items
                more = more or node.node(MORE)
            else:
                more = unknown(self.at(part), node)
        return items[:MAX_ITEMS], more or (UnknownNode(None) if len(items) > MAX_ITEMS else None)

    def _dict(self, syntax: ast.Dict) -> Map:
        result, written = Map(self.at(syntax)), set()
        for key_syntax, value_syntax in zip(syntax.keys, syntax.values, strict=True):
            key = self.value(key_syntax) if key_syntax else None
            node = self.value(value_syntax)
            if key_syntax and isinstance(key, Scalar):
                if key.value not in written:
                    # Overriding a key that came from `**` does not count as a duplicate key.
                    result.slots.pop(key.value, None)
                result.add(key.value, Entry(self.at(key_syntax), node))
                written.add(key.value)
                continue
            unpacked = _unpacked(key or node, self.at(value_syntax))
            if MORE in unpacked:
                result.slots.clear()
            result.slots.update(unpacked)
            written -= set(unpacked)
        return result

    def _comprehension(
        self, syntax: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> Node:
        at = self.at(syntax)
        inner = Expressions(self.interpreter, Scope(self.scope.path, self.scope, in_function=True))
        parts = [syntax.key, syntax.value] if isinstance(syntax, ast.DictComp) else [syntax.elt]
        rows = [
            (certain, [inner.value(part) for part in parts])
            for certain in inner._iterations(syntax.generators, True)
        ]
        if isinstance(syntax, ast.DictComp):
            keys = [key for certain, (key, _) in rows if certain and isinstance(key, Scalar)]
            if len(keys) != len(rows):
                return unknown(at, *(row[1] for _, row in rows))
            pairs = zip(keys, rows, strict=True)
            return Map(at, Slots((key.value, Entry(key.at, row[1])) for key, (_, row) in pairs))
        items = [row[0] if certain else either([row[0], None], at) for certain, row in rows]
        kind = "generator" if isinstance(syntax, ast.GeneratorExp) else "list"
        return Seq(at, items, kind, None if all(row[0] for row in rows) else UnknownNode(at))

    def _iterations(self, loops: list[ast.comprehension], certain: bool) -> Iterator[bool]:
        """Bind the loop variables for each iteration, and yield whether it certainly runs."""
        if not loops:
            yield certain
            return
        source = self.value(loops[0].iter)
        for item, is_certain in self.items_of(source, source.at):
            self.assign(loops[0].target, item)
            answers = {truth(self.value(condition)) for condition in loops[0].ifs}
            if False not in answers:
                yield from self._iterations(
                    loops[1:], certain and is_certain and None not in answers
                )

    def _f_string(self, syntax: ast.JoinedStr) -> Node:
        at, nodes = self.at(syntax), []
        for part in syntax.values:
            if not isinstance(part, ast.FormattedValue):
                nodes.append(self.value(part))
            elif part.format_spec or part.conversion != -1:
                nodes.append(unknown(at, self.value(part.value)))
            else:
                nodes.append(self.value(part.value))
        result = on_each_rank(partial(operators.concatenate, at), at, *nodes)
        if isinstance(result, ByRank):
            result.scope = next(node.scope for node in nodes if isinstance(node, ByRank))
        return result

    def _bool_op(self, operands: list[ast.expr], stops_on: bool, at: Location) -> Node:
        """Evaluate `or` (`stops_on` is True) or `and` (False), with short-circuiting."""
        first = self.value(operands[0])
        answer = self.context.decide(first)
        if len(operands) == 1 or answer is stops_on:
            return first
        if answer is not None:
            return self._bool_op(operands[1:], stops_on, at)
        guard = self.context.guard(first, not stops_on, at)
        with self.heap.speculate() as writes, pushed(self.context.guards, guard):
            rest = self._bool_op(operands[1:], stops_on, at)
        self.heap.merge([writes, {}], at)
        return on_each_rank(partial(operators.bool_op, stops_on, at), at, first, rest)

    def _compare(self, syntax: ast.Compare) -> Node:
        def compare(*nodes: Node) -> Node:
            answers = set(map(operators.compare, syntax.ops, nodes, nodes[1:]))
            answer = False if False in answers else None if None in answers else True
            return boolean(answer, self.at(syntax), *nodes)

        parts = [self.value(part) for part in (syntax.left, *syntax.comparators)]
        if all(text_of(part) == "__main__" for part in parts):
            self.context.runs_on_import = False
        return on_each_rank(compare, self.at(syntax), *parts)


def _slice(owner: Node, key: Seq, at: Location) -> Node | None:
    bounds: list[Any] = [getattr(bound, "value", "") for bound in key.items]
    if not all(b is None or isinstance(b, int) for b in bounds) or bounds[2] == 0:
        return None
    if (text := text_of(owner)) is not None:
        return Scalar(text[slice(*bounds)], owner.at)
    # Without a launch command, the script's own arguments take their defaults, as under argparse.
    if isinstance(owner, Seq) and (owner.exact or owner.kind == UNKNOWN_ARGV):
        return Seq(at, owner.items[slice(*bounds)], owner.kind if owner.exact else "list")
    return None


def _contents(node: Node) -> Node:
    """Return the items of an external container such as a ModuleList, or else the node itself."""
    return node.slots[ITEMS].node if isinstance(node, Instance) and ITEMS in node.slots else node


def _unpacked(node: Node, at: Location) -> Slots:
    return node.slots if isinstance(node, Map) else unseen_slots(unknown(at, node))
