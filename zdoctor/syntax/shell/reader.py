"""Walks a script's statements, into its functions and into the scripts that it runs."""

from __future__ import annotations

import fnmatch
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise

import tree_sitter
import tree_sitter_bash

from zdoctor.model.values import Location
from zdoctor.syntax.files import Files, find
from zdoctor.syntax.shell.arithmetic import decide
from zdoctor.syntax.shell.commands import Command, Document, Script
from zdoctor.syntax.shell.expansion import Expander, State, Syntax, source_of
from zdoctor.syntax.shell.text import Holes, Piece, Text, certain, joined
from zdoctor.syntax.tree import MAX_DEPTH, Entry, Node, Refused, Scalar

MAX_STEPS = 50_000
_MAX_CALL_DEPTH = 6
_SHELLS = ("bash", "sh", "zsh")
_RUNS_OTHERS = {"srun", "mpirun", "nohup", "time", "exec", "env", "singularity", "apptainer"}
_TESTS = ("unary_expression", "binary_expression")
Place = Callable[[Syntax], Location]


def follow(path: str, files: Files, presets: Mapping[str, tuple[str, Location]]) -> Script:
    """`presets` are the variables that the script finds set, such as a scheduler's."""
    state = State({name: [[Piece(*preset)]] for name, preset in presets.items()})
    # The script is checked as it runs with no arguments of its own.
    state.variables["@"] = []
    reader = _Reader(files, state)
    reader.read_file(path)
    return reader.script


@cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


class _Reader(Expander):
    def __init__(self, files: Files, state: State) -> None:
        self.script, self._files = Script([], {}, []), files
        super().__init__(state, Holes(), lambda _: Location(""))
        self._functions: dict[str, tuple[Syntax, Place]] = {}
        self._steps = self._nesting = self._calls = self._doubts = 0
        self._follows_unseen = False

    def read_file(self, path: str) -> None:
        def place(syntax: Syntax) -> Location:
            return Location(path, syntax.start_point[0] + 1, syntax.start_point[1] + 1)

        self._call(_parser().parse(self._files.loose_text(path).encode()).root_node, place)

    def _read_text(self, text: Text) -> None:
        starts = [0, *accumulate(len(piece.text.encode()) for piece in text)]

        def place(syntax: Syntax) -> Location:
            index = min(bisect_right(starts, syntax.start_byte), len(text)) - 1
            at = text[index].at
            return at._replace(column=at.column + syntax.start_byte - starts[index])

        self._call(_parser().parse(joined(text).encode()).root_node, place)

    def _call(self, body: Syntax, place: Place) -> None:
        if self._calls < _MAX_CALL_DEPTH:
            outer, self.at = self.at, place
            self._calls += 1
            self._walk(body)
            self._calls -= 1
            self.at = outer

    def _walk(self, *statements: Syntax) -> None:
        self._nesting += 1
        self._steps += len(statements)
        if self._nesting > MAX_DEPTH:
            raise Refused(f"it nests deeper than {MAX_DEPTH} levels")
        if self._steps > MAX_STEPS:
            raise Refused(f"following it takes more than {MAX_STEPS:,} steps")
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
                self._choose(children)
            case "case_statement":
                self._case(certain(self.text(children[0])), children[1:])
            case "list" if len(children) > 1:
                self._walk(children[0])
                goes_on = self._test(children[0])
                if syntax.children[1].type == "||":
                    goes_on = None if goes_on is None else not goes_on
                elif children[0].type != "test_command" and _is_plain_step(children[0]):
                    goes_on = True
                self._if(goes_on, children[1:], [])
            case "while_statement" if children and self._test(children[0]) is False:
                # A loop over the arguments: what it sets and has no default for, the user must give.
                for name in re.findall(r"(\w+)=", source_of(syntax)):
                    if self.value(name) == "":
                        self.state.variables[name] = [self.hole(name, at)]
            case "for_statement" | "c_style_for_statement" | "while_statement":
                for name in map(source_of, syntax.children_by_field_name("variable")):
                    self.state.variables[name] = [self.hole(name, at)]
                self._either([children[-1:], []])
            case "subshell":
                outer, self.state = self.state, self.state.copy()
                self._walk(*children)
                self.state = outer
            case _:
                self._walk(*children)

    def _choose(self, parts: Sequence[Syntax]) -> None:
        """`parts` are a condition, its statements, and the `elif` and `else` clauses after."""
        clauses = [part for part in parts if part.type.endswith("_clause")]
        own = [part for part in parts if part not in clauses]
        if own:
            self._walk(own[0])
            self._if(self._test(own[0]), own[1:], clauses)

    def _if(self, answer: bool | None, body: Sequence[Syntax], clauses: Sequence[Syntax]) -> None:
        def otherwise() -> None:
            if clauses and clauses[0].type == "elif_clause":
                self._choose([*clauses[0].named_children, *clauses[1:]])
            else:
                self._walk(*clauses)

        if answer is None:
            self._either([body, otherwise])
        elif answer:
            self._walk(*body)
        else:
            otherwise()

    def _case(self, subject: str | None, parts: list[Syntax]) -> None:
        items = [part for part in parts if part.type == "case_item"]
        if subject is None:
            self._either([*([item] for item in items), []])
            return
        for item in items:
            patterns = [source_of(p).strip("\"'") for p in item.children_by_field_name("value")]
            if any(fnmatch.fnmatchcase(subject[:200], pattern[:40]) for pattern in patterns):
                self._walk(item)
                return

    def _either(self, ways: list[Sequence[Syntax] | Callable[[], None]]) -> None:
        """One of the ways is taken. A variable that they leave different is not known."""
        before, outcomes = self.state, []
        self._doubts += 1
        for way in ways:
            self.state = before.copy()
            self._steps += len(before.variables) // 50
            way() if callable(way) else self._walk(*way)
            outcomes.append(self.state)
        self._doubts -= 1
        self.state = merged = before
        for name in {name for outcome in outcomes for name in outcome.variables}:
            values = [outcome.variables.get(name) for outcome in outcomes]
            if any(value is not before.variables.get(name) for value in values):
                at = next((o.set_at[name] for o in outcomes if name in o.set_at), Location(""))
                texts = {value and tuple(map(joined, value)) or () for value in values}
                same = values[0] if len(texts) == 1 else None
                merged.variables[name], merged.set_at[name] = same or [self.hole(name, at)], at
        merged.exported.update(*(outcome.exported for outcome in outcomes))

    def _test(self, syntax: Syntax) -> bool | None:
        def words(part: Syntax, depth: int = 0) -> Iterator[str | None]:
            if part.type in _TESTS and depth < 4:
                for child in part.children:
                    yield from words(child, depth + 1)
            else:
                yield certain(self.text(part)) if part.is_named else part.type

        if syntax.type == "test_command" and not source_of(syntax).startswith("(("):
            return decide([word for part in syntax.named_children for word in words(part)])
        if syntax.type == "command" and len(syntax.named_children) == 1:
            return {"true": True, "false": False}.get(certain(self.text(syntax.children[0])) or "")
        return None

    def _assign(self, syntax: Syntax) -> str:
        name, value = source_of(syntax.children[0]), syntax.child_by_field_name("value")
        at, before = self.at(syntax), self.state.variables.get(name, [])
        appends = source_of(syntax.children[1]) == "+="
        if value and value.type == "array":
            parts = (part for part in value.named_children if part.type != "comment")
            items = (before if appends else []) + [w for part in parts for w in self.words(part)]
        else:
            text = self.text(value) if value else [Piece("", at)]
            items = [before[0] + text if appends and before else text]
        if len(items) > MAX_STEPS // 10 or "[" in name:
            name, items = name.partition("[")[0], [self.hole(name, at)]
        self.state.variables[name], self.state.set_at[name] = items, at
        return name

    def _redirect(self, syntax: Syntax) -> None:
        body, *redirects = syntax.named_children
        parts = [part for each in redirects for part in (each, *each.named_children)]
        # The grammar gives the words after `> log` to the redirection.
        late = [w for p in parts for w in p.children_by_field_name("destination")[1:]]
        if body.type == "command":
            self._command(body, late)
        else:
            self._walk(body)
        start = next((part for part in parts if part.type == "heredoc_start"), None)
        content = next((part for part in parts if part.type == "heredoc_body"), None)
        for part in parts:
            target = part.child_by_field_name("destination")
            if part.type == "file_redirect" and target and ">" in source_of(part):
                document = None
                if start and content and source_of(body) == "cat" and not self._doubts:
                    is_raw = source_of(start)[0] in "\"'\\"
                    text = source_of(content) if is_raw else joined(self.text(content))
                    document = None if ">>" in source_of(part) else Document(text, self.at(content))
                self.script.writes[os.path.basename(joined(self.text(target)))] = document

    def _command(self, syntax: Syntax, late: Sequence[Syntax] = ()) -> None:
        children = [*syntax.named_children, *late]
        passed_over = ("variable_assignment", "redirect", "comment")
        parts = [c.children[0] if c.type == "command_name" else c for c in children]
        words = [
            w for part in parts if not part.type.endswith(passed_over) for w in self.words(part)
        ]
        assignments = [child for child in children if child.type == "variable_assignment"]
        self._steps += len(words) // 10
        outer = self.state
        if assignments:
            self.state = outer.copy()
            self.state.exported.update(map(self._assign, assignments))
        if words:
            self._run(words)
        self.state = outer

    def _run(self, words: list[Text]) -> None:
        state, at = self.state, words[0][0].at
        texts = [certain(word) or "" for word in words]
        if texts[0] == "cd" and len(words) > 1:
            state.working_dir = os.path.join(state.working_dir, texts[1])
        elif texts[0] == "shift":
            state.variables["@"] = state.variables.get("@", [])[2 if texts[1:] == ["2"] else 1 :]
        elif texts[0] in self._functions:
            outer, state.variables["@"] = state.variables.get("@", []), words[1:]
            self._call(*self._functions[texts[0]])
            self.state.variables["@"] = outer
        elif texts[0] == "eval" and len(words) > 1:
            self._read_text([piece for word in words[1:] for piece in (*word, Piece(" ", at))])
        elif texts[0] in ("source", ".") and len(words) > 1:
            self._source(texts[1], at)
        elif texts[0] == "sed" and any(text.startswith("-i") for text in texts):
            self.script.writes[os.path.basename(texts[-1])] = None
        elif not self._run_shell(words, texts):
            self._record(words)

    def _source(self, name: str, at: Location) -> None:
        if name.endswith("parse_options.sh"):
            # Kaldi's and ESPnet's recipes: each `--name value` sets that variable.
            for flag, value in pairwise(self.state.variables.get("@", [])):
                if joined(flag).startswith("--"):
                    key = joined(flag)[2:].replace("-", "_")
                    self.state.variables[key], self.state.set_at[key] = [value], flag[0].at
            self.state.variables["@"] = []
        elif path := self._find(name, at):
            self.read_file(path)
        elif not name.endswith("activate"):
            self._follows_unseen = True

    def _run_shell(self, words: list[Text], texts: list[str]) -> bool:
        """Follows `bash -c TEXT` or another script, perhaps under `srun` or the like."""
        names = [os.path.basename(text) for text in texts]
        for index, name in enumerate(names if names[0] in _RUNS_OTHERS else names[:1]):
            flags = 0
            while name in _SHELLS and "".join(texts[index + 1 + flags :][:1]).startswith("-"):
                flags += 1
            rest = index + (name in _SHELLS) + flags
            is_inline = flags > 0 and texts[rest - 1].endswith("c")
            if rest >= len(words) or not (name in _SHELLS or name.endswith(".sh")):
                continue
            path = None if is_inline else self._find(texts[rest], words[rest][0].at)
            if not (is_inline or path):
                return False
            outer, self.state = self.state, self.state.copy()
            self.state.under = outer.under + words[:index]
            for local in outer.set_at.keys() - outer.exported:
                self.state.variables.pop(local, None)
            self.state.variables["@"] = words[rest + 1 + is_inline :]
            self.read_file(path) if path else self._read_text(words[rest])
            self.state = outer
            return True
        return False

    def _find(self, name: str, at: Location) -> str | None:
        path = find(name, at.path, self.state.working_dir) if name else None
        try:
            if path:
                self._files.read_bytes(path)
                self.script.others.append(path)
        except Refused:
            return None
        return path

    def _record(self, words: list[Text]) -> None:
        state = self.state
        self._steps += len(state.set_at) // 20
        exported: dict[str, Entry] = {}
        local: dict[str, Entry] = {}
        for name, at in state.set_at.items():
            for text in state.variables.get(name, [])[:1]:
                entry = Entry(at, self.holes.node(joined(text), text[0].at if text else at))
                (exported if name in state.exported else local)[name] = entry
        nodes = [node for word in (*state.under, *words) for node in self._nodes(word)]
        self.script.commands.append(
            Command(
                nodes, exported, local, state.working_dir, not self._doubts, self._follows_unseen
            )
        )

    def _nodes(self, word: Text) -> Iterator[Node]:
        text, at = joined(word), word[0].at
        if certain(word) is None and (flag := re.match(r"(--[A-Za-z][A-Za-z_.+-]*)=", text)):
            yield Scalar(flag[1], at)
            text = text[flag.end() :]
        yield self.holes.node(text, at)


def _is_plain_step(syntax: Syntax) -> bool:
    """Whether `syntax && next` is a way to order two steps, and no question."""
    return bool(re.match(r"(cd|source|export|mkdir|module|conda|\.) ", source_of(syntax)))
