"""Interprets statements. If a condition is unknown, both branches are interpreted and merged."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from zdoctor.interpreter.python import definitions, operators
from zdoctor.interpreter.python.context import Loop, pushed
from zdoctor.interpreter.python.expressions import Expressions
from zdoctor.interpreter.python.heap import Writes, either
from zdoctor.interpreter.python.objects import Arguments, External, Function, Instance, Scope
from zdoctor.interpreter.python.operators import any_number, any_true, boolean, truth, unknown
from zdoctor.model.actions import Guard
from zdoctor.model.syntax import callee_name
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Map, Node, Scalar, Seq, UnknownNode, clock, text_of

if TYPE_CHECKING:
    from zdoctor.interpreter.python.interpreter import Interpreter

# The set of ways in which a block may exit. The empty set means that it always raises.
Flow = frozenset[str]
NEXT, RETURN, BREAK, CONTINUE = (Flow({name}) for name in ("next", "return", "break", "continue"))
# An iteration that takes more steps than this gets no second pass.
_MAX_REPEATED_STEPS = 15_000
_ENABLING_KEYWORDS = ("enabled", "empty_init")


class Frame(Expressions):
    """Interprets the statements of one module, class body or function call."""

    def __init__(
        self,
        interpreter: Interpreter,
        scope: Scope,
        function: Function | None = None,
        receiver: Node | None = None,
    ) -> None:
        super().__init__(interpreter, scope)
        self.running_function, self.receiver = function, receiver
        self.called_at: Location | None = None
        self._depth = self.heap.depth
        self._results: list[Node] = []
        # Set by an `if` that has a branch which exits the enclosing block. The rest of that block
        # runs under the opposite branch's guard.
        self._rest_guard: Guard | None = None

    def run_body(self) -> Node:
        """Interpret the function's body, and return the merge of its possible return values."""
        assert self.running_function is not None
        syntax = self.running_function.syntax
        if isinstance(syntax, ast.Lambda):
            return self.value(syntax.body)
        if self.block(syntax.body) >= NEXT:
            self._results.append(Scalar(None, self.at(syntax)))
        return either(self._results, self.at(syntax))

    def block(self, body: list[ast.stmt]) -> Flow:
        """Interpret a list of statements, and return the ways in which it may exit."""
        for index, syntax in enumerate(body):
            flow = self._statement(syntax)
            guard, self._rest_guard = self._rest_guard, None
            if not flow & NEXT:
                return flow
            if flow != NEXT or guard:
                rest = partial(self._guarded, guard, body[index + 1 :])
                return self._merge_branches(self.at(syntax), rest, partial(flow.difference, NEXT))
        return NEXT

    def _guarded(self, guard: Guard | None, body: list[ast.stmt]) -> Flow:
        with pushed(self.context.guards, guard):
            return self.block(body)

    def _statement(self, syntax: ast.stmt) -> Flow:
        self.interpreter.tick()
        at = self.at(syntax)
        match syntax:
            case ast.FunctionDef() | ast.ImportFrom() | ast.Import() | ast.ClassDef():
                definitions.define(self, syntax)
            case ast.Expr(value=ast.Call() as call):
                callee, arguments = self.value(call.func), self.arguments(call)
                if isinstance(callee, External) and callee.name.endswith((".exit", ".quit")):
                    return self._raise(at)
                arguments.is_discarded = True
                self.call(callee, arguments)
                self.interpreter.escape(callee, arguments)
            case ast.Expr():
                self.value(syntax.value)
            case ast.Assign():
                node = self.value(syntax.value)
                for target in syntax.targets:
                    self.assign(target, node)
            case ast.AnnAssign(value=ast.expr() as given):
                self.assign(syntax.target, self.value(given))
            case ast.AugAssign():
                self._augmented_assign(syntax)
            case ast.Delete():
                for target in syntax.targets:
                    self.assign(target, None)
            case ast.Return():
                self._results.append(self.value(syntax.value) if syntax.value else Scalar(None, at))
                return RETURN
            case ast.If():
                return self._if(self.value(syntax.test), syntax.body, syntax.orelse, at)
            case ast.Match():
                return self._match(self.value(syntax.subject), syntax.cases, at)
            case ast.For() | ast.While():
                return self._loop(syntax)
            case ast.With():
                names = []
                for item in syntax.items:
                    node = self.value(item.context_expr)
                    names.append(_manager_name(item.context_expr, node))
                    if item.optional_vars:
                        is_file = isinstance(node, Instance) and node.name == "open"
                        self.assign(item.optional_vars, node if is_file else unknown(at, node))
                with pushed(self.context.within, *names):
                    return self.block(syntax.body)
            case ast.Try():
                # Handlers are skipped: a job is checked on the assumption that nothing else goes
                # wrong.
                self.usage.left_out.update(dict.fromkeys(syntax.handlers, self.scope))
                with pushed(self.context.within, "try" if syntax.handlers else None):
                    flow = self.block(syntax.body + syntax.orelse)
                after = self.block(syntax.finalbody)
                return flow if after == NEXT else after
            case ast.Raise():
                return self._raise(at)
            case ast.Break() | ast.Continue():
                self.interpreter.answer("jumped", type(syntax).__name__.lower(), at)
                return BREAK if isinstance(syntax, ast.Break) else CONTINUE
            case ast.Global() | ast.Nonlocal():
                definitions.define(self, syntax)
        return NEXT

    def _raise(self, at: Location) -> Flow:
        """End the current branch if it is conditional. Ignore an unconditional `raise` or exit."""
        if self.heap.depth > self._depth:
            return Flow()
        # An unconditional raise usually comes from validating an argument that the real job does
        # receive, so carry on.
        self._results.append(UnknownNode(at))
        return NEXT

    def _augmented_assign(self, syntax: ast.AugAssign) -> None:
        at, left, right = self.at(syntax), self.value(syntax.target), self.value(syntax.value)
        if isinstance(left, Map) or (isinstance(left, Seq) and left.kind == "list"):
            change = self.interpreter.attribute(
                left, "update" if type(left) is Map else "extend", at
            )
            self.interpreter.call(change, Arguments(at, [right]))
        elif isinstance(left, Scalar) and any(loop.is_repeated for loop in self.context.loops):
            # This is a counter, and an unknown number of earlier iterations have already changed
            # it.
            self.assign(syntax.target, operators.calculate(syntax.op, any_number(at), right, at))
        else:
            self.assign(syntax.target, self.calculate(syntax.op, left, right, syntax.value, at))

    def _if(self, test: Node, body: list[ast.stmt], other: list[ast.stmt], at: Location) -> Flow:
        if (answer := self.context.decide(test)) is not None:
            self.context.decided += bool(body)
            return self.block(body if answer else other)
        guards = {outcome: self.context.guard(test, outcome, at) for outcome in (True, False)}
        flows: dict[bool, Flow] = {}

        def branch(outcome: bool) -> Flow:
            flows[outcome] = self._guarded(guards[outcome], body if outcome else other)
            return flows[outcome]

        flow = self._merge_branches(
            at, partial(branch, True), partial(branch, False), taints=guards[True].marks
        )
        for outcome, guard in guards.items():
            leaves = not flows[not outcome] & (NEXT | BREAK)
            if leaves and (guard.ranks != "all" or flows[not outcome]):
                self._rest_guard = guard
        return flow

    def _match(self, subject: Node, cases: list[ast.match_case], at: Location) -> Flow:
        if not cases:
            return NEXT
        case, answer = cases[0], self._matches(subject, cases[0].pattern)
        if answer is not False and case.guard:
            answer = answer and truth(self.value(case.guard))
        if answer is None:
            rest = partial(self._match, subject, cases[1:], at)
            return self._merge_branches(at, lambda: self.block(case.body), rest)
        return self.block(case.body) if answer else self._match(subject, cases[1:], at)

    def _matches(self, subject: Node, pattern: ast.pattern) -> bool | None:
        match pattern:
            case ast.MatchValue():
                return operators.compare(ast.Eq(), subject, self.value(pattern.value))
            case ast.MatchOr():
                return any_true(self._matches(subject, option) for option in pattern.patterns)
            case ast.MatchAs(pattern=None, name=None):
                return True
        return None

    def _loop(self, syntax: ast.For | ast.While) -> Flow:
        """Unroll a loop over its known items, then interpret it once more for any unknown ones."""
        at = self.at(syntax)
        with pushed(self.context.within, "while" if isinstance(syntax, ast.While) else None):
            source = self.value(syntax.iter if isinstance(syntax, ast.For) else syntax.test)
        source = self.interpreter.iterable(source, at) if isinstance(syntax, ast.For) else source
        items: Iterable[tuple[Node, bool]] = self.items_of(source, at)
        if isinstance(syntax, ast.While):
            items = [] if truth(source) is False else [(source, False)]

        def iteration(item: Node, is_repeated: bool = False) -> Flow:
            if isinstance(syntax, ast.For):
                self.assign(syntax.target, item)
            loop = Loop(at, source, is_repeated, next(clock), syntax, self.scope)
            with pushed(self.context.loops, loop):
                return self.block(syntax.body)

        flow: Flow = NEXT
        more = False
        for item, is_known in items:
            if more := not is_known:
                break
            flow = iteration(item)
            if flow & (RETURN | BREAK) or not flow:
                more = bool(flow & (NEXT | CONTINUE))
                break
        # The first of these passes sees each counter and flag at its starting value. If it changes
        # one, a second pass sees it as unknown, and so reaches the code for later iterations.
        for _ in range(2 * more):
            decided, started = self.context.decided, self.interpreter.steps
            with self.heap.speculate() as writes:
                flow |= self._merge_branches(
                    at, lambda: iteration(self.unknown_item(source, at), True), lambda: NEXT
                )
            repeats = self.context.decided > decided and _changes_state(writes, syntax)
            self.heap.merge([writes], at)
            if (
                not repeats
                or self.interpreter.limits.skims
                or self.interpreter.steps - started > _MAX_REPEATED_STEPS
            ):
                break
        if flow == RETURN or not flow:
            return flow
        return (flow & RETURN) | self._if(
            boolean(None if flow & BREAK and flow != BREAK else flow != BREAK, at),
            syntax.orelse,
            [],
            at,
        )

    def _merge_branches(
        self, at: Location, *branches: Callable[[], Flow], taints: frozenset[object] = Node.taints
    ) -> Flow:
        """Interpret branches of which exactly one runs, and merge their writes and exits.

        `taints` are those of the condition that selects the branch.
        """
        outcomes = []
        for branch in branches:
            with self.heap.speculate() as writes:
                flow = branch()
            if flow:
                outcomes.append((flow, writes))
        variables = self.scope.slots
        # The local variables of a branch that returned no longer exist, so leave them out of the
        # merge.
        continuing = [writes for flow, writes in outcomes if flow != RETURN]
        self.heap.merge(
            [{p: w for p, w in writes.items() if w[0] is not variables} for _, writes in outcomes],
            at,
            taints,
        )
        self.heap.merge(
            [{p: w for p, w in writes.items() if w[0] is variables} for writes in continuing],
            at,
            taints,
        )
        return Flow().union(*(flow for flow, _ in outcomes))


def _changes_state(writes: Writes, loop: ast.For | ast.While) -> bool:
    """Return whether `writes`, not yet applied, change a counter, a flag or a list's length."""
    target = ast.walk(loop.target) if isinstance(loop, ast.For) else ()
    own = {getattr(part, "id", None) for part in target}
    for (_, key), (slots, after) in writes.items():
        before = slots[key].node if key in slots and key not in own else None
        is_state = isinstance(before, Scalar) and not isinstance(before.value, str)
        is_first_item = key == 0 and not slots
        if (is_state or is_first_item) and after and not isinstance(after.node, Scalar):
            return True
    return False


def _manager_name(syntax: ast.expr, manager: Node) -> str:
    """Return the name under which a context manager is recorded in `Context.within`."""
    if text_of(manager):
        # A stub gives a `torch.device` as its name.
        return "meta" if text_of(manager) == "meta" else "device"
    if isinstance(manager, Instance):
        name, given = manager.name, manager.arguments
        states = [truth(node) for node in map(given.keywords.node, _ENABLING_KEYWORDS) if node]
    else:
        name = callee_name(syntax)
        switches = [k.value for k in getattr(syntax, "keywords", ()) if k.arg in _ENABLING_KEYWORDS]
        states = [getattr(switch, "value", None) is True for switch in switches]
    # `zero.Init(enabled=False)` and the like may do nothing at all.
    return name if not states else f"{name}(on)" if all(states) else f"{name}(maybe)"
