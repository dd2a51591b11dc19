"""Model `HfArgumentParser` and `TrlParser`, which fill dataclasses from flags or from a file."""

from __future__ import annotations

from collections.abc import Iterator

from zdoctor.facts import history
from zdoctor.facts.history import Signature
from zdoctor.frontends import read, signatures
from zdoctor.frontends.flags import read_flags, typed
from zdoctor.frontends.program import Program
from zdoctor.frontends.release_stub import PARSED
from zdoctor.frontends.transformers.keys import check_config_file, check_hyphens, resolve_flags
from zdoctor.frontends.transformers.names import is_arguments_class
from zdoctor.interpreter.python.objects import Arguments, Class, External, Instance, PackageStub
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
    is_none,
    one_or_many,
    text_of,
    unseen_slots,
)

_FILES = {"parse_json_file": "json", "parse_yaml_file": "pyyaml"}
_GROUPS = ("add_argument_group", "add_mutually_exclusive_group")


class ParserStub(PackageStub):
    """Interprets the parsers' `parse_*` methods, and validates the keys that they are given."""

    def __init__(self, program: Program) -> None:
        self._program, self._workspace = program, program.workspace
        # The flags that `add_argument` gave each parser. None stands for flags that are not known.
        self._added: dict[Node, list[str | None]] = {}
        self._defaults: dict[Node, Map] = {}

    def constructed(self, instance: Instance) -> None:
        if any(name.endswith(("HfArgumentParser", "TrlParser")) for name in instance.externals):
            self._added[instance] = [None] if instance.arguments.node("parents") else []

    def call(self, name: str, arguments: Arguments) -> Node | None:
        for node in arguments.nodes() if self._added else ():
            if node in self._added:
                self._added[node].append(None)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if not (isinstance(owner, Instance) and owner in self._added):
            return self.call("", arguments)
        if name == "add_argument":
            flags = [*map(text_of, arguments.positional), *[None] * bool(arguments.more)]
            self._added[owner] += (f and f.lstrip("-") for f in flags)
        elif name == "set_defaults":
            earlier = self._defaults.get(owner, Map(arguments.at))
            self._defaults[owner] = read.overlay(earlier, arguments.keywords)
        elif name in _GROUPS:
            return owner
        elif name.startswith("parse_") and name not in ("parse_args", "parse_known_args"):
            return self._parse(owner, name, arguments)
        return None

    def _parse(self, parser: Instance, name: str, arguments: Arguments) -> Node | None:
        at, classes = arguments.at, one_or_many(parser.arguments.node("dataclass_types", 0))
        fields = [self._fields(cls) for cls in classes]
        added = self._added[parser]
        known = [each for each in fields if each]
        aliases = dict(pair for cls in classes for pair in _aliases(cls))
        own = [*aliases, *(flag.replace("-", "_") for flag in added if flag)]
        consumer = signatures.consumer_of(parser.name, known, own)
        is_complete = bool(classes) and None not in fields and None not in added
        lenient = arguments.node("allow_extra_keys", 1) or arguments.node(
            "return_remaining_strings"
        )
        is_lenient = lenient is not None and truth(lenient) is not False
        if not is_complete:
            consumer = consumer._replace(fate="doubtful", shares_keys=True)
        elif is_lenient:
            consumer = consumer._replace(fate="ignored", shares_keys=True)

        given: Node
        if name in ("parse_args_into_dataclasses", "parse_args_and_config"):
            given = self._command_line(consumer, arguments, takes_config=name.endswith("config"))
        elif (name in _FILES or name == "parse_dict") and (nodes := arguments.nodes()):
            given = self._file(nodes[0], _FILES[name]) if name in _FILES else nodes[0]
            if isinstance(given, Map):
                consumer.check(given, self._workspace.faults, self._workspace)
        else:
            return None
        if not isinstance(given, Map):
            given = Map(at, unseen_slots(given))
        elif name.startswith("parse_args"):
            named = Slots((aliases.get(str(key), key), e) for key, e in given.slots.items())
            given = Map(given.at, named)
            if parser in self._defaults:
                given = read.overlay(self._defaults[parser], given)
        results = [self._instantiate(*pair, given) for pair in zip(classes, fields, strict=True)]
        if name.startswith("parse_args"):
            # The added flags come back in a Namespace, and the remaining words in a list.
            results += [UnknownNode(at) for has_more in (any(added), is_lenient) if has_more]
        return Seq(at, results, "tuple")

    def _file(self, reference: Node, dialect: str) -> Node:
        at = reference.at or Location(self._program.entry)
        return self._program.references.config(Entry(at, reference), "hf-trainer", dialect)

    def _command_line(
        self, consumer: signatures.Consumer, arguments: Arguments, takes_config: bool
    ) -> Node:
        words, explicit = self._program.start.words, arguments.node("args", 0)
        if isinstance(explicit, Seq) and explicit.exact:
            words = explicit.items
        elif explicit is not None and not is_none(explicit):
            return UnknownNode(None, read.unknown(explicit).needs)
        if words is None:
            return UnknownNode(
                None, "the script's flags: pass the shell script that starts the job too"
            )
        flags = resolve_flags(read_flags(words), consumer, ["config"] * takes_config)
        reference = flags.slots.pop("config", None) if takes_config else None
        if arguments.node("args_file_flag"):
            consumer = consumer._replace(shares_keys=True)
        consumer.check(flags, self._workspace.faults, self._workspace)
        # A flag from `add_argument` may well have hyphens.
        if not any(self._added.values()):
            check_hyphens(words, consumer, self._workspace)
        if reference is None:
            return flags
        file = self._file(reference.node, "pyyaml")
        if not isinstance(file, Map):
            return file
        keys = (
            (k, e._replace(node=typed(str(k), e.node))) for k, e in file.entries() if k != "env"
        )
        config = Map(file.at, Slots(keys))
        fails = arguments.node("fail_with_unknown_args", 2)
        if fails is not None and truth(fails) is not True and consumer.fate == "refused":
            consumer = consumer._replace(fate="ignored", shares_keys=True)
        check_config_file(config, consumer, self._workspace)
        return read.overlay(config, flags)

    def _instantiate(self, cls: Node, fields: Signature | None, given: Map) -> Node:
        # What another release would take is kept, so that the setup shows what the user asked for.
        tables = fields.tables if fields and is_arguments_class(cls) else ()
        dated = {key for table, _ in tables for key in history.keys_of_any_release(table)}
        wanted = (
            (key, entry)
            for key, entry in given.slots.items()
            if fields is None or key in fields.defaults or key in dated or key is MORE
        )
        keywords = Map(given.at, Slots(wanted))
        if is_arguments_class(cls):
            keywords.slots[PARSED] = Entry(None, Scalar(True))
        return self._program.interpreter.call(cls, Arguments(given.at or cls.at, keywords=keywords))

    def _fields(self, cls: Node) -> Signature | None:
        """Return a dataclass's fields in the job's releases, or None if some are not known."""
        found = Signature({}, None, ())
        for base in cls.mro if isinstance(cls, Class) else [cls]:
            if isinstance(base, Class):
                more: Signature | None = Signature(dict.fromkeys(base.fields), None, ())
            elif isinstance(base, External):
                more = signatures.find(base.name, self._workspace, base.at)
            if not isinstance(base, Class | External) or more is None or more.rest:
                return None
            found = Signature(more.defaults | found.defaults, None, found.tables + more.tables)
        return found


def _aliases(cls: Node) -> Iterator[tuple[str, str]]:
    """Yield each further flag that `HfArg` or a field's metadata gives a field, with the field."""
    for base in cls.mro if isinstance(cls, Class) else ():
        for name in base.fields if isinstance(base, Class) else ():
            if isinstance(base, Class) and isinstance(field := base.node(name), Instance):
                options = field.arguments.keywords
                listed = read.lookup(options, "metadata.aliases") or options.get("aliases")
                for alias in filter(None, map(text_of, one_or_many(listed and listed.node))):
                    yield alias.lstrip("-").replace("-", "_"), name
