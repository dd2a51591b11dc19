"""Models the methods with which Lightning 1 builds a Trainer from argparse's flags."""

from __future__ import annotations

from zdoctor.facts import history
from zdoctor.frontends import read
from zdoctor.frontends.lightning.names import is_a
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.objects import Arguments, Class, External, Instance, PackageStub
from zdoctor.parsers.tree import MORE, Map, Node, Slots, is_none, unseen_slots

_METHODS = ("add_argparse_args", "from_argparse_args")


class ArgparseMethodsStub(PackageStub):
    """Adds the Trainer's flags to a parser, and passes those that were given on to the Trainer."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def call(self, name: str, arguments: Arguments) -> Node | None:
        owner, _, last = name.rpartition(".")
        return self.method(External(owner), last, arguments) if last in _METHODS else None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if name not in _METHODS or not isinstance(owner, Class | External):
            return None
        first = next(iter(arguments.nodes()), None)
        if first is None or not is_a(Instance(owner, None), "Trainer"):
            return None
        names = sorted(history.keys_of_any_release("lightning.pytorch.Trainer"))
        if name == "add_argparse_args":
            kind = External("ast.literal_eval")
            self._program.argparse.add_options(first, names, kind, arguments.at)
            return first
        parsed = unseen_slots(first)
        if isinstance(first, Instance):
            wanted = (item for item in first.slots.items() if item[0] in (MORE, *names))
            parsed = Slots(item for item in wanted if not is_none(item[1].node))
        keywords = read.overlay(Map(first.at, parsed), arguments.keywords)
        keywords.slots.pop("args", None)
        return self._program.interpreter.call(owner, Arguments(arguments.at, keywords=keywords))
