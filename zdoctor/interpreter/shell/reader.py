"""Interprets a script's control flow. If a condition is unknown, every branch is interpreted."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from zdoctor.interpreter.shell import patterns, syntax
from zdoctor.interpreter.shell.builtins import UNKNOWN_OUTPUT
from zdoctor.interpreter.shell.children import Scheduler
from zdoctor.interpreter.shell.commands import Script
from zdoctor.interpreter.shell.conditions import (
    CERTAIN,
    DEFAULT,
    GUESS,
    SUCCESS,
    UNKNOWN,
    Status,
)
from zdoctor.interpreter.shell.expansion import MAX_STEPS
from zdoctor.interpreter.shell.runner import Runner
from zdoctor.interpreter.shell.sources import Source
from zdoctor.interpreter.shell.state import Jump, State, Submission, merge
from zdoctor.interpreter.shell.syntax import Statement
from zdoctor.interpreter.shell.text import Piece, Text, joined
from zdoctor.model.values import Location
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import MAX_DEPTH, NotAnalyzed

# A longer loop is interpreted as one whose passes are unknown.
_MAX_PASSES = 100
_OPTION_VALUE = re.compile(r'"?\$\{?([12]|OPTARG|\w+#\*=)')
Branch = Callable[[], Status]


def interpret(
    path: str,
    files: Files,
    arguments: Sequence[tuple[str, Location]] | None = None,
    scheduler: Scheduler | None = None,
) -> Script:
    """Interpret the shell script at `path`, with these arguments or else without any."""
    source, state = Source.of_file(path, files.display_text(path)), State(path)
    state.arguments = [[Piece(*each)] for each in arguments or ()]
    state.has_open_arguments = not arguments
    reader = _ShellInterpreter(files, state, source, scheduler or (lambda _: {}))
    reader.submit(Submission((*source.directives(),)))
    try:
        reader.read(source, "exit")
    except RecursionError:
        raise NotAnalyzed("it nests too deeply to interpret") from None
    except NotAnalyzed as reason:
        if not reader.script.commands:
            raise
        reader.script.gaps.append((Location(path), f"{reason}, so only its start was followed"))
    return reader.script


class _ShellInterpreter(Runner):
    """Adds compound statements and redirections to `Runner`."""

    def __init__(self, files: Files, state: State, source: Source, scheduler: Scheduler) -> None:
        super().__init__(files, state, source, scheduler)
        self._nesting = 0
        # The states of the unknown branches that were left by a jump, until its target is reached.
        self._jumped: list[State] = []

    def _walk(self, statements: Sequence[Statement]) -> Status:
        self._nesting += 1
        if self._nesting > MAX_DEPTH:
            raise NotAnalyzed(f"it nests deeper than {MAX_DEPTH} levels")
        status = SUCCESS
        for statement in statements:
            if self.state.jump:
                break
            self._tick(1)
            status = self._statement(statement)
        self._nesting -= 1
        return status

    def _statement(self, statement: Statement) -> Status:
        match statement:
            case syntax.Simple():
                return self._simple(statement)
            case syntax.Redirected():
                return self._redirected(statement)
            case syntax.Pipeline(commands, is_negated):
                status = self._pipeline(commands) if commands[1:] else self._walk(commands)
                return status.negated() if is_negated else status
            case syntax.AndOr(left, is_and, right):
                status = self._walk([left])
                rest, done = partial(self._walk, [right]), partial(Status, not is_and)
                return self._choose(status, *((rest, done) if is_and else (done, rest)))
            case syntax.If(condition, body, otherwise):
                status = self._walk(condition)
                return self._choose(
                    status, partial(self._walk, body), partial(self._walk, otherwise)
                )
            case syntax.Case():
                return self._case(statement)
            case syntax.While():
                self._loop(partial(self._while, statement))
            case syntax.For():
                self._loop(partial(self._for, statement))
            case syntax.Group(body, is_subshell):
                return self._subshell(body) if is_subshell else self._walk(body)
            case syntax.Background(body):
                self._in_background += 1
                self._subshell([body])
                self._in_background -= 1
            case syntax.Function(name, body):
                self._functions[name] = body, self.source
            case syntax.Test():
                return self._brackets(statement)
            case syntax.Arithmetic():
                self.empty_reads = []
                at = self.source.locate(statement.start)
                result = self.calculate(joined(self.text(statement.expression)), at)
                doubt = DEFAULT if self.empty_reads else CERTAIN
                return (
                    UNKNOWN if result is None else Status(result != 0, doubt, (*self.empty_reads,))
                )
        return SUCCESS

    def _brackets(self, test: syntax.Test) -> Status:
        self.empty_reads = []
        (first, *second), op = test.operands, test.operator
        left, at = joined(self.text(first)), self.source.locate(first.start)
        if not second:
            return self.test([op, left], at)
        if op in ("=", "==", "!=", "=~"):
            return self.test([left, op, self.pattern(second[0], op == "=~")], at, has_patterns=True)
        return self.test([left, op, joined(self.text(second[0]))], at)

    def _choose(self, condition: Status, body: Branch, otherwise: Branch) -> Status:
        """Interpret the branch that the condition selects, or both if that is not sure."""
        if self.state.jump:
            return condition
        likely, other = (otherwise, body) if condition.succeeds is False else (body, otherwise)
        if condition.succeeds is None or condition.doubt == GUESS:
            return self._either([likely, other], condition)
        if condition.doubt == CERTAIN:
            return likely()
        before, exits = self.state.copy(), self._jumped_at
        status = likely()
        if self.state.jump != "exit":
            return Status(
                status.succeeds, max(status.doubt, DEFAULT), condition.empty + status.empty
            )
        # The script stops for want of an input, so whoever runs it supplies that input.
        self.state, self._jumped_at = before, exits
        self._supply(condition.empty)
        return other()

    def _supply(self, names: Sequence[str]) -> None:
        for name in names:
            variable = self.state.variables.get(name)
            # A hole that is already there says more about what is missing.
            if variable and variable.at and variable.items and not any(map(joined, variable.items)):
                self.state.assign(name, [self.hole(name, variable.at)], variable.at)

    def _either(self, branches: Sequence[Branch], condition: Status = UNKNOWN) -> Status:
        """Interpret branches of which one runs. If `condition` is a guess, it is the first."""
        before, printed, outcomes = self.state, len(self.output or ()), []
        has_likely = condition.succeeds is not None
        for index, branch in enumerate(branches):
            is_unlikely = not (has_likely and index == 0)
            self._unknown_conditions += is_unlikely
            self.state = before.copy()
            self._tick(len(before.variables) // 50)
            status = branch()
            outcomes.append((self.state, status))
            self._unknown_conditions -= is_unlikely
        if len(self.output or ()) > printed:
            self.print(None)
        going_on = [outcome for outcome in outcomes if not outcome[0].jump]
        if not going_on:
            going_on = [max(outcomes, key=lambda outcome: outcome[0].jump != "exit")]
            self._jumped_at = None
        kept = [state for state, _ in going_on]
        self._jumped += [s for s, _ in outcomes if s not in kept and s.jump != "exit"]
        has_likely &= kept[0] is outcomes[0][0]
        self.state = merge(kept, has_likely, self.holes, self.hole)
        if not has_likely:
            self._supply(condition.empty)
        answers = [status.succeeds for _, status in going_on]
        if len(set(answers)) > 1 and not has_likely:
            return UNKNOWN
        doubts = [status.doubt for _, status in going_on] + [GUESS] * (len(set(answers)) > 1)
        return Status(answers[0], max(doubts), condition.empty + going_on[0][1].empty)

    def _until(self, jump: Jump, body: Sequence[Statement]) -> Status:
        first = len(self._jumped)
        status = self._walk(body)
        if jump == "exit":
            del self._jumped[first:]
            if self.state.jump and len(self._running) == 1 and not self._unknown_conditions:
                self.script.exits_at = self._jumped_at
            return status
        return UNKNOWN if self._arrive(jump, first) else status

    def _arrive(self, jump: Jump, first: int) -> bool:
        """Merge in the branches since `first` that were left by `jump`. Say if there were any."""
        if self.state.jump == jump:
            self.state.jump = None
        arrived = [state for state in self._jumped[first:] if state.jump == jump]
        self._jumped[first:] = [state for state in self._jumped[first:] if state.jump != jump]
        if arrived:
            if self.state.jump:
                self._jumped += [self.state] * (self.state.jump != "exit")
            states = arrived if self.state.jump else [self.state, *arrived]
            self.state = merge(states, False, self.holes, self.hole)
            self.state.jump = None
        return bool(arrived)

    def _case(self, case: syntax.Case) -> Status:
        subject = joined(self.text(case.subject))
        bare = self.holes.without_missing(subject)
        branches: list[Branch] = []
        likely = None
        for words, body in (*case.branches, (None, [])):
            listed = ["*"] if words is None else [*map(self.pattern, words)]
            answers = {patterns.match(subject, pattern) for pattern in listed}
            if answers != {False}:
                branches.append(partial(self._walk, body))
                if likely is None:
                    without = {patterns.match(bare, pattern) for pattern in listed}
                    likely = (
                        len(branches) - 1 if True in without else -1 if None in without else None
                    )
            if True in answers:
                break
        if len(branches) == 1:
            # An empty subject may be an option that has to be given.
            is_default = not subject and len(case.branches) > 1
            others = [partial(self._walk, body) for _, body in case.branches]
            status = Status(True, DEFAULT if is_default else CERTAIN)
            return self._choose(status, branches[0], partial(self._either, others))
        if likely is None or likely < 0:
            return self._either(branches)
        return self._either([branches.pop(likely), *branches], Status(True, GUESS))

    def _loop(self, passes: Callable[[], None]) -> None:
        first = len(self._jumped)
        passes()
        self._arrive("break", first)

    def _pass_once(self, body: list[Statement], step: Sequence[Statement] = ()) -> Status:
        self._until("continue", body)
        return self._walk(step)

    def _for(self, loop: syntax.For) -> None:
        self.empty_reads, at = [], self.source.locate(loop.start)
        items = self.state.arguments if loop.items is None else self.list_items(loop.items)
        is_open = loop.items is not None and self.has_unknown_length(items)
        if (
            not items
            and self.state.has_open_arguments
            and (loop.items is None or "@" in self.empty_reads)
        ):
            self._for_missing_arguments(loop, at)
        for item in items:
            if is_open or len(items) > _MAX_PASSES or self.steps > MAX_STEPS // 2:
                self.state.assign(loop.name, [self.hole(loop.name, at)], at)
                self._repeat(loop.body, [])
                return
            self.state.assign(loop.name, [item], at)
            self._pass_once(loop.body)
            if self.state.jump:
                return

    def _for_missing_arguments(self, loop: syntax.For, at: Location) -> None:
        """Find the commands that a loop would run for an argument, and keep the state as it is."""
        before, self.state, first = self.state, self.state.copy(), len(self._jumped)
        self.state.assign(loop.name, [self.hole(loop.name, at, "argument")], at)
        self._either([partial(self._pass_once, loop.body)])
        self.state = before
        del self._jumped[first:]
        self._expect_options(loop.body)

    def _while(self, loop: syntax.While) -> None:
        jumped, commands = len(self._jumped), len(self.script.commands)
        for count in range(_MAX_PASSES):
            before = self.state.arguments, dict(self.state.variables)
            status = self._walk(loop.condition)
            if self.state.jump:
                return
            if status.succeeds is False:
                if not count and "@" in status.empty:
                    self._expect_options(loop.body)
                return
            is_long = self.steps > MAX_STEPS // 2 or len(self.script.commands) > commands + 50
            if status.succeeds is None or len(self._jumped) > jumped or is_long:
                break
            self._pass_once(loop.body, loop.step)
            if self.state.jump or before == (self.state.arguments, self.state.variables):
                return
        self._repeat(loop.body, loop.step)

    def _repeat(self, body: list[Statement], step: Sequence[Statement]) -> None:
        """Interpret a loop that makes an unknown number of passes."""
        branches: list[Branch] = [partial(self._pass_once, body, step), lambda: SUCCESS]
        commands, before = len(self.script.commands), dict(self.state.variables)
        self._either(branches)
        # A variable that a pass changes is unknown in the next.
        if any(self.state.variables.get(name) is not value for name, value in before.items()):
            del self.script.commands[commands:]
            self._either(branches)

    def _expect_options(self, body: list[Statement]) -> None:
        """Mark as missing the variables that an option loop would set and that have no default."""
        for name, start in _option_variables(body):
            variable = self.state.variables.get(name)
            if variable is None or not any(map(joined, variable.items)):
                at = self.source.locate(start)
                self.state.assign(name, [self.hole(name, at, "argument")], at)

    def _subshell(self, body: Sequence[Statement]) -> Status:
        outer, self.state, first = self.state, self.state.copy(), len(self._jumped)
        self._tick(len(outer.variables) // 50)
        status = self._walk(body)
        self.state = outer
        del self._jumped[first:]
        return status

    def _captured(self, run: Branch) -> tuple[Status, Text | None]:
        outer, self.output = self.output, []
        status = run()
        printed, self.output = self.output, outer
        return status, None if any(piece is UNKNOWN_OUTPUT for piece in printed) else printed

    def _output_of(self, body: list[Statement]) -> Text | None:
        reads = self.empty_reads
        _, printed = self._captured(partial(self._subshell, body))
        self.empty_reads = reads
        return printed

    def _pipeline(self, commands: list[Statement]) -> Status:
        outer = self.input
        for command in commands[:-1]:
            _, self.input = self._captured(partial(self._subshell, [command]))
        status = self._subshell(commands[-1:])
        self.input = outer
        return status

    def _redirected(self, statement: syntax.Redirected) -> Status:
        """Interpret a statement with its input, and record the file that it writes."""
        outer, written = self.input, None
        for each in statement.redirections:
            op, target = each.operator, self.text(each.target)
            if op in ("<<", "<<-"):
                self.input = self.text(each.body) if each.body else None
                if self.input and op == "<<-":
                    self.input = [_without_indent(piece) for piece in self.input]
            elif op == "<<<":
                self.input = [*target, target[-1]._replace(text="\n")]
            elif op == "<":
                self.input = self.contents(joined(target), target[0].at)
            elif each.descriptor in ("", "1") and op[0] != "<":
                written = joined(target), op.endswith(">>")
        run = partial(self._walk, [statement.body])
        if written is None:
            status = run()
        else:
            status, printed = self._captured(run)
            self.write(*written, printed)
        self.input = outer
        return status


def _without_indent(piece: Piece) -> Piece:
    return piece._replace(text=piece.text.lstrip("\t")) if piece.at.column == 1 else piece


def _option_variables(tree: object) -> Iterator[tuple[str, int]]:
    """Yield the name and offset of each assignment of an option's value, such as `LR=$2`."""
    if isinstance(tree, syntax.Assignment):
        if isinstance(tree.value, syntax.Word) and _OPTION_VALUE.match(tree.value.source):
            yield from [(tree.name, tree.start)] * (not tree.appends)
    elif isinstance(tree, list | tuple) and not isinstance(tree, syntax.Word):
        for child in tree:
            yield from _option_variables(child)
