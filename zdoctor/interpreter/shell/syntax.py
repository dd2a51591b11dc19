"""The syntax tree of a shell script. Each `start` is an offset into the script's text."""

from __future__ import annotations

from typing import NamedTuple


class ShellSyntaxError(Exception):
    """bash would refuse the script. `fix` is the advice for the user."""

    def __init__(self, start: int, cause: str, fix: str = "correct the syntax") -> None:
        super().__init__(cause)
        self.start, self.cause, self.fix = start, cause, fix


class Literal(NamedTuple):
    """Characters that stand for themselves."""

    start: int
    text: str
    is_quoted: bool


class Parameter(NamedTuple):
    """`$name`, or `${<prefix><name>[<index>]<operator><operand>/<replacement>}`."""

    start: int
    source: str
    is_quoted: bool
    # Empty for a form that is not understood.
    name: str
    prefix: str = ""
    subscript: Word | None = None
    operator: str = ""
    operand: Word | None = None
    replacement: Word | None = None


class Substitution(NamedTuple):
    """`$(...)` or backticks. `body` is None if its output cannot be told from its commands."""

    start: int
    source: str
    is_quoted: bool
    body: list[Statement] | None


class Arithmetic(NamedTuple):
    """`$((...))` in a word, or `((...))` as a command."""

    start: int
    source: str
    is_quoted: bool
    expression: Word


Part = Literal | Parameter | Substitution | Arithmetic


class Word(NamedTuple):
    start: int
    source: str
    parts: list[Part]


class Assignment(NamedTuple):
    start: int
    name: str
    subscript: Word | None
    appends: bool
    # A list for `name=(...)`.
    value: Word | list[Word]


class Redirection:
    """`> file` and its kin. A here-document's `body` is filled in when its line has ended."""

    def __init__(self, descriptor: str, operator: str, target: Word) -> None:
        self.descriptor, self.operator, self.target = descriptor, operator, target
        self.body: Word | None = None


class Simple(NamedTuple):
    """A command with its arguments. Those of `export` and its kin may be assignments."""

    start: int
    end: int
    assignments: list[Assignment]
    words: list[Word | Assignment]


class Redirected(NamedTuple):
    body: Statement
    redirections: list[Redirection]


class Pipeline(NamedTuple):
    commands: list[Statement]
    is_negated: bool


class AndOr(NamedTuple):
    """`left && right` or `left || right`."""

    left: Statement
    is_and: bool
    right: Statement


class Background(NamedTuple):
    body: Statement


class Group(NamedTuple):
    body: list[Statement]
    is_subshell: bool


class If(NamedTuple):
    condition: list[Statement]
    body: list[Statement]
    otherwise: list[Statement]


class While(NamedTuple):
    """A `while` loop. `until` and `for ((...))` are parsed into one too."""

    condition: list[Statement]
    body: list[Statement]
    # What runs after each pass, even after `continue`.
    step: list[Statement]


class For(NamedTuple):
    start: int
    name: str
    # None stands for the positional arguments.
    items: list[Word] | None
    body: list[Statement]


class Case(NamedTuple):
    subject: Word
    branches: list[tuple[list[Word], list[Statement]]]


class Function(NamedTuple):
    name: str
    body: Statement


class Test(NamedTuple):
    """One comparison inside `[[ ]]`. Its `&&`, `||` and `!` are parsed as those of commands."""

    operator: str
    operands: list[Word]


Statement = (
    Simple
    | Redirected
    | Pipeline
    | AndOr
    | Background
    | Group
    | If
    | While
    | For
    | Case
    | Function
    | Test
    | Arithmetic
)
