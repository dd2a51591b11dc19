"""Parses a script by bash's grammar, and refuses what `bash -n` refuses."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from zdoctor.interpreter.shell.syntax import (
    AndOr,
    Arithmetic,
    Assignment,
    Background,
    Case,
    For,
    Function,
    Group,
    If,
    Literal,
    Pipeline,
    Redirected,
    Redirection,
    ShellSyntaxError,
    Simple,
    Statement,
    Test,
    While,
    Word,
)
from zdoctor.interpreter.shell.words import WordParser, never_closed

_BLANKS = re.compile(r"(?:[ \t]+|\\\n)*(?:#[^\n]*)?")
_TOKEN = re.compile(
    r"(?P<redirection>(?:(?P<descriptor>[0-9]*|\{\w+\})(?:<<[<-]?|<[&>]|>[>&|]|[<>](?!\())|&>>?))"
    r"|(?P<operator>\n|&&?|\|[|&]?|;;?&?|[()]|\Z)|[<>]\(|(?:\\\n|[^ \t\n|&;()<>])+"
)
_ASSIGNED = re.compile(r"[A-Za-z_][A-Za-z0-9_]*(?=\[|\+?=)")
_EQUALS = re.compile(r"\+?=")
_EXTENDED_GLOBS = re.compile(r"shopt\s+-s\s[\w ]*extglob|^#!.*-O extglob")
_CLOSERS = {"then", "elif", "else", "fi", "do", "done", "esac", "}", "in", "]]", "!"}
_DECLARATIONS = {"declare", "typeset", "local", "export", "readonly", "alias", "eval", "let"}
_UNARY_TESTS = {f"-{letter}" for letter in "abcdefghknoprstuvwxzGLNORS"}
_BINARY_TESTS = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef"}
_BINARY_TESTS |= {"-eq", "-ne", "-lt", "-le", "-gt", "-ge"}


class Parsed(NamedTuple):
    """A script's statements up to its first syntax error, which is as far as bash runs it."""

    statements: list[Statement]
    error: ShellSyntaxError | None
    # Every simple command, however deeply it is nested.
    commands: list[Simple]
    # A here-document that has no last line, and so takes in the rest of the script.
    unended_document: Word | None
    # The offsets at which each here-document's text starts and ends.
    documents: list[tuple[int, int]]


def parse(text: str) -> Parsed:
    parser = _Parser(text, 0, len(text), 0)
    # `bash -n` does not see this option, since it runs nothing. A real run does.
    parser.has_extended_globs = "extglob" in text and bool(_EXTENDED_GLOBS.search(text))
    statements: list[Statement] = []
    error = None
    try:
        parser.script(statements)
    except ShellSyntaxError as refusal:
        error = refusal
    return Parsed(statements, error, parser.commands, parser.unended_document, parser.spans)


class _Parser(WordParser):
    """A recursive-descent parser. `_peek` returns the next token's text, or "" at the end."""

    def __init__(self, text: str, position: int, end: int, depth: int) -> None:
        super().__init__(text, position, end, depth)
        self.commands: list[Simple] = []
        self.unended_document: Word | None = None
        self.spans: list[tuple[int, int]] = []
        self._documents: list[Redirection] = []
        self._substitutions = 0
        # The innermost construct that is open: its offset, its first word and its last.
        self._open: list[tuple[int, str, str]] = []
        self._token: re.Match[str] | None = None

    def script(self, statements: list[Statement]) -> None:
        self._list(statements, "")
        if self._peek():
            raise self._unexpected()

    def _next(self) -> re.Match[str]:
        if self._token is None or self._token.start() != self.position:
            self._take(_BLANKS)
            self._token = _TOKEN.match(self.text, self.position, self.end)
        assert self._token is not None
        return self._token

    def _peek(self) -> str:
        return self._next()[0].replace("\\\n", "")

    def _is_word(self) -> bool:
        return self._next().lastgroup is None

    def _accept(self, *tokens: str) -> bool:
        if (token := self._peek()) not in tokens:
            return False
        self.position = self._next().end()
        if token == "\n":
            documents, self._documents = self._documents, []
            for redirection in documents:
                self._read_document(redirection)
        return True

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._unexpected(token)

    def _skip_lines(self) -> None:
        while self._accept("\n"):
            pass

    def _unexpected(self, wanted: str = "") -> ShellSyntaxError:
        token = self._peek()
        if not token and self._open:
            return never_closed(*self._open[-1])
        name = {"": "the end of the file", "\n": "the end of the line"}.get(
            token, f"`{token[:40]}`"
        )
        start = min(self.position, len(self.text.rstrip("\n")))
        fix = f"check for a missing `{wanted}` before it" if wanted else "correct the syntax"
        return ShellSyntaxError(start, f"{name} is not expected here", fix)

    def _required_word(self, is_pattern: bool = False) -> Word:
        if not self._is_word():
            raise self._unexpected()
        return self._word(is_pattern)

    def _list(self, body: list[Statement], *ends: str) -> list[Statement]:
        """Add statements to `body`, up to one of the tokens in `ends`."""
        self._skip_lines()
        while self._peek() not in ends:
            statement = self._joined("&&", self._pipeline, "||")
            if self._accept("&"):
                statement = Background(statement)
            elif not self._accept(";", "\n") and self._peek() not in ends:
                raise self._unexpected()
            body.append(statement)
            self._skip_lines()
        return body

    def _body(self, *ends: str) -> list[Statement]:
        """Parse at least one statement."""
        if not (body := self._list([], *ends, *_CLOSERS - {"!"})):
            raise self._unexpected()
        return body

    def _joined(self, operator: str, operand: Callable[[], Statement], *others: str) -> Statement:
        statement, depth = operand(), self.depth
        while (token := self._peek()) in (operator, *others):
            self._accept(token)
            self._skip_lines()
            self._descend()
            statement = AndOr(statement, token == "&&", operand())
        self.depth = depth
        return statement

    def _pipeline(self) -> Statement:
        prefixes: list[str] = []
        while (token := self._peek()) in ("!", "time") or (prefixes[-1:], token) == (
            ["time"],
            "-p",
        ):
            self._accept(token)
            prefixes.append(token)
        if prefixes and token in (";", "\n", ""):
            return Group([], False)
        commands = [self._command()]
        while self._accept("|", "|&"):
            self._skip_lines()
            commands.append(self._command())
        is_negated = prefixes.count("!") % 2 == 1
        return Pipeline(commands, is_negated) if is_negated or commands[1:] else commands[0]

    def _command(self) -> Statement:
        if self._accept("function"):
            name = self._required_word()
            if re.compile(r"[ \t]*\([ \t]*\)").match(self.text, self.position):
                self._expect("(")
                self._expect(")")
            return self._function(name)
        if self._accept("coproc"):
            start = self.position
            if not (body := self._compound()):
                self._required_word()
                if not (body := self._compound()):
                    self.position = start
            return Background(body or self._simple())
        if compound := self._compound():
            return compound
        if self._peek() in _CLOSERS or self._next().lastgroup == "operator":
            raise self._unexpected()
        return self._simple()

    def _function(self, name: Word) -> Function:
        self._skip_lines()
        if (body := self._compound()) is None:
            raise self._unexpected("{")
        return Function(name.source, body)

    def _compound(self) -> Statement | None:
        token, start = self._peek(), self.position
        if token not in _COMPOUNDS:
            return None
        self._descend()
        read, closing = _COMPOUNDS[token]
        self._accept(token)
        self._open.append((start, f"`{token}`", f"`{closing}`"))
        statement = read(self)
        self._open.pop()
        self.depth -= 1
        redirections = []
        while self._next().lastgroup == "redirection":
            redirections.append(self._redirection())
        if redirections and self._is_word():
            raise self._unexpected()
        return Redirected(statement, redirections) if redirections else statement

    def _braces(self) -> Statement:
        body = self._body()
        self._expect("}")
        return Group(body, False)

    def _parentheses(self) -> Statement:
        start = self.position
        if self._sees("("):
            self.position += 1
            expression = self._enclosed("(", start - 1)
            if self._sees(")"):
                self.position += 1
                return Arithmetic(start - 1, expression.source, False, expression)
            self.position = start
        body = self._body(")")
        self._expect(")")
        return Group(body, True)

    def _if(self) -> Statement:
        condition = self._body()
        self._expect("then")
        body = self._body()
        if self._accept("elif"):
            self._descend()
            otherwise = [self._if()]
            self.depth -= 1
        else:
            otherwise = self._body() if self._accept("else") else []
            self._expect("fi")
        return If(condition, body, otherwise)

    def _while(self) -> While:
        condition = self._body()
        return While(condition, self._loop_body(), [])

    def _until(self) -> Statement:
        loop = self._while()
        return loop._replace(condition=[Pipeline([Group(loop.condition, False)], True)])

    def _loop_body(self, may_have_braces: bool = False) -> list[Statement]:
        self._skip_lines()
        if may_have_braces and self._accept("{"):
            return [self._braces()]
        self._expect("do")
        body = self._body()
        self._expect("done")
        return body

    def _for(self) -> Statement:
        self._next()
        start = self.position
        if self._sees("(("):
            return self._counting_for(start)
        name, items = self._required_word().source, None
        if not self._accept(";"):
            self._skip_lines()
            if self._accept("in"):
                items = []
                while not self._accept(";", "\n"):
                    items.append(self._required_word())
        return For(start, name, items, self._loop_body(may_have_braces=True))

    def _counting_for(self, start: int) -> Statement:
        self.position += 2
        whole = self._enclosed("(", start)
        self._close(")", start, "((")
        inner = _Parser(self.text, whole.start, whole.start + len(whole.source), self.depth)
        clauses: list[Statement] = []
        while inner.position <= inner.end:
            word = inner._operand(";")
            clauses.append(Arithmetic(word.start, word.source, False, word))
            inner.position += 1
        if len(clauses) != 3:
            raise ShellSyntaxError(start, "this loop needs three expressions, separated by `;`")
        self._accept(";")
        loop = While(clauses[1:2], self._loop_body(may_have_braces=True), clauses[2:])
        return Group([clauses[0], loop], False)

    def _case(self) -> Statement:
        case = Case(self._required_word(), [])
        self._skip_lines()
        self._expect("in")
        self._skip_lines()
        while not self._accept("esac"):
            self._accept("(")
            patterns = [self._required_word()]
            while self._accept("|"):
                patterns.append(self._required_word())
            self._expect(")")
            case.branches.append((patterns, self._list([], ";;", ";&", ";;&", "esac")))
            self._accept(";;", ";&", ";;&")
            self._skip_lines()
        return case

    def _brackets(self) -> Statement:
        test = self._alternatives()
        self._expect("]]")
        return test

    def _alternatives(self) -> Statement:
        return self._joined("||", lambda: self._joined("&&", self._test))

    def _test(self) -> Statement:
        self._descend()
        self._skip_lines()
        if self._accept("!"):
            test: Statement = Pipeline([self._test()], True)
        elif self._accept("("):
            test = self._alternatives()
            self._expect(")")
        elif (operator := self._peek()) in _UNARY_TESTS:
            self._accept(operator)
            test = Test(operator, [self._test_operand()])
        else:
            left = self._test_operand()
            if (operator := self._peek()) in _BINARY_TESTS:
                self._accept(operator)
                test = Test(operator, [left, self._test_operand(operator)])
            elif operator in ("]]", "&&", "||", ")"):
                test = Test("-n", [left])
            else:
                raise self._unexpected()
        self._skip_lines()
        self.depth -= 1
        return test

    def _test_operand(self, after: str = "") -> Word:
        if self._peek() == "]]":
            raise self._unexpected()
        if after == "=~" and (self._is_word() or self._sees(("(", "|"))):
            return self._word(is_regex=True)
        return self._required_word(is_pattern=after in ("=", "==", "!="))

    def _simple(self) -> Statement:
        self._next()
        start = end = self.position
        assignments: list[Assignment] = []
        words: list[Word | Assignment] = []
        redirections, declares = [], False
        while (kind := self._next().lastgroup) != "operator":
            if kind == "redirection":
                redirections.append(self._redirection())
            elif (not words or declares) and (assignment := self._assignment(not words)):
                (words if words else assignments).append(assignment)
            else:
                word = self._word()
                declares |= not words and word.source in _DECLARATIONS
                words.append(word)
            end = self.position
        if len(words) == 1 and not (assignments or redirections) and self._accept("("):
            self._expect(")")
            assert isinstance(words[0], Word)
            return self._function(words[0])
        self.commands.append(command := Simple(start, end, assignments, words))
        return Redirected(command, redirections) if redirections else command

    def _assignment(self, is_first: bool) -> Assignment | None:
        start, subscript = self.position, None
        if not (name := self._take(_ASSIGNED)):
            return None
        if self._sees("[") and (is_first or "]" in self._peek_from(start)):
            self.position += 1
            subscript = self._enclosed("[", self.position - 1)
        if not (equals := self._take(_EQUALS)):
            self.position = start
            return None
        value: Word | list[Word] = self._array() if self._sees("(") else self._word()
        return Assignment(start, name[0], subscript, equals[0] == "+=", value)

    def _peek_from(self, start: int) -> str:
        found = _TOKEN.match(self.text, start, self.end)
        return found[0] if found else ""

    def _array(self) -> list[Word]:
        self._open.append((self.position, "`(`", "`)`"))
        self.position += 1
        items = []
        self._skip_lines()
        while not self._accept(")"):
            items.append(self._required_word())
            self._skip_lines()
        self._open.pop()
        self._word()  # bash accepts more characters after the parenthesis.
        return items

    def _redirection(self) -> Redirection:
        token = self._next()
        self.position, descriptor = token.end(), token["descriptor"] or ""
        operator = token[0][len(descriptor) :]
        # In `2>&1>log`, the 1 is not the start of the second redirection.
        is_number = operator in ("<&", ">&") and self._next()["descriptor"]
        redirection = Redirection(
            descriptor, operator, self._word() if is_number else self._required_word()
        )
        if operator in ("<<", "<<-"):
            self._documents.append(redirection)
        return redirection

    def _read_document(self, redirection: Redirection) -> None:
        written, start = redirection.target.source.replace("\\\n", ""), self.position
        is_raw = bool(re.search(r"['\"\\]", written))
        name = re.escape(re.sub(r"['\"\\]", "", written))
        indent = r"\t*" if redirection.operator == "<<-" else ""
        follows = r"(?:\n|\Z|(?=.*\)))" if self._substitutions else r"(?:\n|\Z)"
        not_continued = "" if is_raw else r"(?<![^\\]\\\n)"
        last_line = re.compile(f"^{not_continued}{indent}{name}{follows}", re.M)
        found = last_line.search(self.text, start, self.end)
        end, self.position = found.span() if found else (self.end, self.end)
        if not found:
            self.unended_document = redirection.target
        source = self.text[start:end]
        self.spans.append((start, end))
        try:
            inner = _Parser(self.text, start, end, self.depth)
            parts = [] if is_raw else inner._parts("", is_quoted=True, has_quotes=False)
        except ShellSyntaxError:
            return  # bash finds this only when it expands the document.
        redirection.body = Word(start, source, parts or [Literal(start, source, True)])

    def _substituted_commands(self, opened_at: int) -> list[Statement]:
        outer, self._documents = self._documents, []
        self._substitutions += 1
        self._open.append((opened_at, f"`{self.text[opened_at : opened_at + 2]}`", "`)`"))
        body = self._list([], ")")
        self._expect(")")
        self._open.pop()
        self._substitutions -= 1
        self._documents = outer + self._documents
        return body

    def _backticked_commands(self, start: int, end: int) -> list[Statement] | None:
        body: list[Statement] = []
        try:
            _Parser(self.text, start, end, self.depth).script(body)
        except ShellSyntaxError:
            return None  # bash parses these only when it runs them.
        return None if re.search(r"\\[`$\\]", self.text[start:end]) else body


# How each compound command is parsed after its first token, and its last token.
_COMPOUNDS: dict[str, tuple[Callable[[_Parser], Statement], str]] = {
    "{": (_Parser._braces, "}"),
    "(": (_Parser._parentheses, ")"),
    "[[": (_Parser._brackets, "]]"),
    "if": (_Parser._if, "fi"),
    "while": (_Parser._while, "done"),
    "until": (_Parser._until, "done"),
    "for": (_Parser._for, "done"),
    "select": (_Parser._for, "done"),
    "case": (_Parser._case, "esac"),
}
