"""Interprets a script's control flow. If a condition is unknown, every branch is interpreted."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from zdoctor.interpreter.shell.arithmetic import evaluate_test
from zdoctor.interpreter.shell.commands import Document, Script
from zdoctor.interpreter.shell.expansion import State, Syntax, source_of
from zdoctor.interpreter.shell.runner import Runner
from zdoctor.interpreter.shell.text import Piece, joined, known_text
from zdoctor.model.values import Location
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import MAX_DEPTH, NotAnalyzed

_TESTS = ("unary_expression", "binary_expression")


def interpret(path: str, files: Files, presets: Mapping[str, tuple[str, Location]]) -> Script:
    """Interpret the shell script at `path`, and return its commands and the files it writes.

    `presets` are the variables that are set before the script starts, such as a scheduler's.
    """
    state = State({name: [[Piece(*preset)]] for name, preset in presets.items()})
    # The script is checked as if it were run without arguments.
    state.variables["@"] = []
    reader = _ShellInterpreter(files, state)
    reader.read_file(path)
    return reader.script


class _ShellInterpreter(Runner):
    """Adds compound statements and redirections to `Runner`."""

    def _walk(self, *statements: Syntax) -> None:
        self._nesting += 1
        self._tick(len(statements))
        if self._nesting > MAX_DEPTH:
            raise NotAnalyzed(f"it nests deeper than {MAX_DEPTH} levels")
        for syntax in statements:
            self._statement(syntax)
        self._nesting -= 1

    def _statement(self, syntax: Syntax) -> None:
        children, at = syntax.named_children, self.at(syntax)
        match syntax.type:
            case "variable_assignment":
                self._assign(syntax)
            case "command":
                self._command(syntax)
            case "redirected_statement":
                self._redirect(syntax)
            case "declaration_command":
                self._walk(*children)
                if re.match(r"export|declare +-x", source_of(syntax)):
                    self.state.exported.update(source_of(c).split("=")[0] for c in children)
            case "unset_command":
                for name in map(source_of, children):
                    self.state.variables.pop(name, None)
                    self.state.exported.discard(name)
            case "function_definition":
                self._functions[source_of(children[0])] = children[-1], self.at
            case "if_statement":
                self._if_statement(children)
            case "case_statement":
                self._case(known_text(self.text(children[0])), children[1:])
            case "list" if len(children) > 1:
                self._walk(children[0])
                runs_next = self._test(children[0])
                if syntax.children[1].type == "||":
                    runs_next = None if runs_next is None else not runs_next
                elif children[0].type != "test_command" and _is_setup_step(children[0]):
                    runs_next = True
                self._if(runs_next, children[1:], [])
            case "while_statement" if children and self._test(children[0]) is False:
                # This is a loop that parses the script's arguments. A variable that it sets, and
                # whose default is empty, must be passed by the user, so it is unknown.
                for name in re.findall(r"(\w+)=", source_of(syntax)):
                    if self.value(name) == "":
                        self.state.variables[name] = [self.hole(name, at)]
            case "for_statement" | "c_style_for_statement" | "while_statement":
                for name in map(source_of, syntax.children_by_field_name("variable")):
                    self.state.variables[name] = [self.hole(name, at)]
                self._merge_branches([children[-1:], []])
            case "subshell":
                outer, self.state = self.state, self.state.copy()
                self._walk(*children)
                self.state = outer
            case _:
                self._walk(*children)

    def _if_statement(self, parts: Sequence[Syntax]) -> None:
        """Interpret `parts`: a condition, its body, and then any `elif` and `else` clauses."""
        clauses = [part for part in parts if part.type.endswith("_clause")]
        first_branch = [part for part in parts if part not in clauses]
        if first_branch:
            self._walk(first_branch[0])
            self._if(self._test(first_branch[0]), first_branch[1:], clauses)

    def _if(self, answer: bool | None, body: Sequence[Syntax], clauses: Sequence[Syntax]) -> None:
        def otherwise() -> None:
            if clauses and clauses[0].type == "elif_clause":
                self._if_statement([*clauses[0].named_children, *clauses[1:]])
            else:
                self._walk(*clauses)

        if answer is None:
            self._merge_branches([body, otherwise])
        elif answer:
            self._walk(*body)
        else:
            otherwise()

    def _case(self, subject: str | None, parts: list[Syntax]) -> None:
        items = [part for part in parts if part.type == "case_item"]
        if subject is None:
            self._merge_branches([*([item] for item in items), []])
            return
        for item in items:
            patterns = [source_of(p).strip("\"'") for p in item.children_by_field_name("value")]
            if any(fnmatch.fnmatchcase(subject[:200], pattern[:40]) for pattern in patterns):
                self._walk(item)
                return

    def _merge_branches(self, branches: list[Sequence[Syntax] | Callable[[], None]]) -> None:
        """Interpret branches of which one runs. A variable on which they differ becomes a hole."""
        before, outcomes = self.state, []
        self._unknown_conditions += 1
        for branch in branches:
            self.state = before.copy()
            self._tick(len(before.variables) // 50)
            branch() if callable(branch) else self._walk(*branch)
            outcomes.append(self.state)
        self._unknown_conditions -= 1
        self.state = merged = before
        for name in {name for outcome in outcomes for name in outcome.variables}:
            values = [outcome.variables.get(name) for outcome in outcomes]
            if any(value is not before.variables.get(name) for value in values):
                at = next((o.set_at[name] for o in outcomes if name in o.set_at), Location(""))
                texts = {(value and tuple(map(joined, value))) or () for value in values}
                same = values[0] if len(texts) == 1 else None
                merged.variables[name], merged.set_at[name] = same or [self.hole(name, at)], at
        merged.exported.update(*(outcome.exported for outcome in outcomes))

    def _test(self, syntax: Syntax) -> bool | None:
        """Return whether a condition succeeds, or None if it is unknown."""

        def words(part: Syntax, depth: int = 0) -> Iterator[str | None]:
            if part.type in _TESTS and depth < 4:
                for child in part.children:
                    yield from words(child, depth + 1)
            else:
                yield known_text(self.text(part)) if part.is_named else part.type

        if syntax.type == "test_command" and not source_of(syntax).startswith("(("):
            return evaluate_test([word for part in syntax.named_children for word in words(part)])
        if syntax.type == "command" and len(syntax.named_children) == 1:
            return {"true": True, "false": False}.get(
                known_text(self.text(syntax.children[0])) or ""
            )
        return None

    def _redirect(self, syntax: Syntax) -> None:
        """Interpret a redirected statement, and record the file that it writes."""
        body, *redirects = syntax.named_children
        parts = [part for each in redirects for part in (each, *each.named_children)]
        # The grammar attaches the words after `> log` to the redirection, but they are arguments.
        trailing_words = [w for p in parts for w in p.children_by_field_name("destination")[1:]]
        if body.type == "command":
            self._command(body, trailing_words)
        else:
            self._walk(body)
        start = next((part for part in parts if part.type == "heredoc_start"), None)
        content = next((part for part in parts if part.type == "heredoc_body"), None)
        for part in parts:
            target = part.child_by_field_name("destination")
            if part.type == "file_redirect" and target and ">" in source_of(part):
                document = None
                if start and content and source_of(body) == "cat" and not self._unknown_conditions:
                    is_raw = source_of(start)[0] in "\"'\\"
                    text = source_of(content) if is_raw else joined(self.text(content))
                    document = None if ">>" in source_of(part) else Document(text, self.at(content))
                self.script.writes[os.path.basename(joined(self.text(target)))] = document


def _is_setup_step(syntax: Syntax) -> bool:
    """Return whether `syntax && next` only orders two steps, rather than testing a condition."""
    return bool(re.match(r"(cd|source|export|mkdir|module|conda|\.) ", source_of(syntax)))
