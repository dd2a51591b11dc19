"""Model `HfArgumentParser` and `TrlParser`, which fill dataclasses from flags or from a file."""

from __future__ import annotations

from zdoctor.facts import facts, removals
from zdoctor.frontends import read, signatures
from zdoctor.frontends.flags import read_flags, typed
from zdoctor.frontends.program import Program
from zdoctor.frontends.transformers.names import is_arguments_class, is_plain
from zdoctor.interpreter.python.objects import Arguments, Class, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth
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
    one_or_many,
    unseen_slots,
)

# A marker key, set on arguments whose names the parser has already validated.
PARSED = "<parsed>"
_FILES = {"parse_json_file": "json", "parse_yaml_file": "pyyaml"}


class ParserStub(PackageStub):
    """Interprets the parsers' `parse_*` methods, and validates the keys that they are given."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if not (
            isinstance(owner, Instance)
            and any(n.endswith(("HfArgumentParser", "TrlParser")) for n in owner.externals)
        ):
            return None
        at, first = arguments.at, next(iter(arguments.nodes()), None)
        lenient = arguments.node("allow_extra_keys", 1) or arguments.node(
            "return_remaining_strings"
        )
        is_lenient = lenient is not None and truth(lenient) is not False
        if name in _FILES and first and at:
            given = self._file(first, _FILES[name])
        elif name == "parse_dict" and first:
            given = first
        elif name in ("parse_args_into_dataclasses", "parse_args_and_config"):
            given = self._command_line(
                takes_config=name.endswith("config"),
                has_explicit_args=first is not None and not lenient,
            )
        else:
            return None
        if not isinstance(given, Map):
            given = Map(at, unseen_slots(given))
        classes = one_or_many(owner.arguments.node("dataclass_types", 0))
        if not is_lenient and not self._program.mentions(r"add_argument\("):
            self._check_keys(given, classes, is_file=not name.startswith("parse_args"))
        instances = [self._instantiate(cls, given) for cls in classes]
        has_rest = is_lenient and name.startswith("parse_args")
        return Seq(at, instances + [UnknownNode(at)] * has_rest, "tuple")

    def _file(self, reference: Node, dialect: str) -> Node:
        at = reference.at or Location(self._program.entry)
        return self._program.references.config(Entry(at, reference), "hf-trainer", dialect)

    def _command_line(self, takes_config: bool, has_explicit_args: bool) -> Node:
        words = self._program.start.words
        if words is None or has_explicit_args:
            return UnknownNode(
                None, "the script's flags: pass the shell script that starts the job too"
            )
        flags = read_flags(words)
        if not (takes_config and (reference := flags.slots.pop("config", None))):
            return flags
        file = self._file(reference.node, "pyyaml")
        if not isinstance(file, Map):
            return file
        converted = (
            (k, e._replace(node=typed(str(k), e.node))) for k, e in file.entries() if k != "env"
        )
        return read.overlay(Map(file.at, Slots(converted)), flags)

    def _instantiate(self, cls: Node, given: Map) -> Node:
        fields = _fields(cls)
        wanted = (
            (k, e) for k, e in given.slots.items() if fields is None or k in fields or k is MORE
        )
        keywords = Map(given.at, Slots(wanted))
        if is_arguments_class(cls):
            keywords.slots[PARSED] = Entry(None, Scalar(True))
        return self._program.interpreter.call(cls, Arguments(given.at or cls.at, keywords=keywords))

    def _check_keys(self, given: Map, classes: list[Node], is_file: bool) -> None:
        """Record the keys that are not a field of any of the parser's dataclasses."""
        fields = [_fields(cls) for cls in classes]
        if None in fields:
            return
        valid = sorted({name for names in fields for name in names or ()})
        # The parser accepts any unambiguous prefix of a flag, and `--no_x` for a true boolean.
        accepted = (
            ()
            if is_file
            else [
                k for k in given.slots if any(v.startswith(str(k)) or k == f"no_{v}" for v in valid)
            ]
        )
        rest = Map(given.at, Slots(item for item in given.entries() if item[0] not in accepted))
        workspace = self._program.workspace
        removed = removals.TRAINING_ARGUMENTS if any(map(is_arguments_class, classes)) else {}
        signatures.check(
            rest, "HfArgumentParser", "transformers", valid, removed, workspace.faults, workspace
        )


def _fields(cls: Node) -> set[str] | None:
    """Return the dataclass's field names, or None if some of them are not known."""
    names: set[str] = set()
    for base in cls.mro if isinstance(cls, Class) else [cls]:
        if isinstance(base, Class):
            names.update(base.fields)
        elif is_plain(base):
            names.update(facts("transformers")["arguments"])
            if "Seq2Seq" in getattr(base, "name", ""):
                names.update(facts("transformers")["seq2seq_arguments"])
        else:
            return None
    return names
