"""Models tokenizers: their padding token, their added tokens and where they truncate."""

from __future__ import annotations

import json
import os
from collections.abc import Callable

from zdoctor.frontends import read
from zdoctor.frontends.pretrained.hub_files import find_file
from zdoctor.frontends.pretrained.state import alternatives
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.objects import Arguments, Instance, Member, PackageStub
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.spec import ModelSpec
from zdoctor.model.values import (
    ABSENT,
    Absent,
    Known,
    Location,
    Unknown,
    Value,
    first_set,
    known_or,
)
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Seq, one_or_many, text_of

# Internal slots of a tokenizer.
_PADS_WITH_EOS = "<pads with eos>"
_ADDED = "<added tokens>"
_ADDED_PADDING = "<added padding token>"
_MAX_TOKENIZER_BYTES = 50_000_000
_PADDING = ("pad_token", "pad_token_id")
_LENGTH_NEEDED = Unknown("the length of the samples, which depends on the data")


class TokenizerStub(PackageStub):
    """Records what the program does to each tokenizer that it loads."""

    def __init__(self, program: Program) -> None:
        self._heap, self._references = program.interpreter.heap, program.references
        self._loaded: list[Instance] = []
        # The `max_length` of each call of a tokenizer.
        self._lengths: list[Entry] = []
        self._paddings: set[str | None] = set()

    def constructed(self, instance: Instance) -> None:
        *_, cls, last = ["", *instance.cls.name.split(".")]
        if last == "from_pretrained" and "Tokenizer" in cls:
            self._loaded.append(instance)
            if length := instance.arguments.keywords.slots.get("model_max_length"):
                instance.slots["model_max_length"] = length

    def assigned(self, owner: Node, name: str, value: Node, at: Location) -> None:
        if name in _PADDING:
            self._set_padding(owner, value, at)

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if not self._among(owner):
            return None
        if name == "__call__" and (length := arguments.keywords.slots.get("max_length")):
            self._lengths.append(length)
            self._paddings.add(text_of(arguments.node("padding")))
        elif name == "add_tokens":
            self._add(owner, one_or_many(arguments.node("new_tokens", 0)), arguments.at)
        elif name == "add_special_tokens":
            given = arguments.node("special_tokens_dict", 0)
            if isinstance(given, Map):
                if padding := given.slots.get("pad_token"):
                    self._set_padding(owner, padding.node, arguments.at)
                    for tokenizer in self._among(owner):
                        entry = Entry(arguments.at, padding.node)
                        self._heap.store(tokenizer.slots, _ADDED_PADDING, entry)
                lists = (e.node for key, e in given.entries() if str(key).endswith("_tokens"))
                self._add(owner, [t for each in lists for t in one_or_many(each)], arguments.at)
        return None

    def with_sequence_length(self, model: ModelSpec) -> ModelSpec:
        """Return `model` with the length that the program's tokenizers truncate to."""
        if isinstance(model.name, Absent):
            return model
        limits = [each.slots.get("model_max_length") for each in self._loaded]
        lengths = [read.value(entry, read.integer) for entry in self._lengths or limits]
        unknown = [each for each in lengths if isinstance(each, Unknown)]
        known = sorted((e for e in lengths if isinstance(e, Known)), key=lambda e: -e.value)
        return model._replace(
            sequence_length=first_set(*unknown, *known[:1], _LENGTH_NEEDED),
            pads_to_length=self._paddings == {"max_length"},
        )

    def pads_with_eos(self, tokenizer: Node | None) -> Value[bool]:
        """Return whether the code makes this tokenizer pad with its end-of-text token."""
        found = self._among(tokenizer) if tokenizer else []
        return read.value(found[0].slots.get(_PADS_WITH_EOS), read.flag) if found else ABSENT

    def added_tokens(self) -> Value[tuple[str, ...]]:
        """Return the tokens that the code has added to any tokenizer. An unknown one is "?"."""
        for entry in filter(None, (each.slots.get(_ADDED) for each in self._loaded)):
            if not isinstance(entry.node, Seq):
                return read.unknown(entry.node)
            return Known(tuple(text_of(token) or "?" for token in entry.node.items), entry.at)
        return ABSENT

    def token_counter(self, node: Node | None) -> Callable[[], Value[int]]:
        """Return a function that counts this tokenizer's tokens, with those added so far."""
        found = self._among(node) if node else []
        slots = found[0].slots if len(found) == 1 else {}
        entries = [slots[slot] for slot in (_ADDED, _ADDED_PADDING) if slot in slots]
        added = {text_of(each) for entry in entries for each in one_or_many(entry.node)} - {None}

        def count() -> Value[int]:
            if not added:
                return ABSENT
            name = read.value(
                found[0].arguments.entry("pretrained_model_name_or_path", 0), read.text
            )
            path = isinstance(name, Known) and find_file(name, "tokenizer.json", self._references)
            if not path or (tokens := _read_tokens(path)) is None:
                return Unknown(f"the tokenizer.json of {known_or(name, 'the tokenizer')}")
            return Known(len(tokens | added), entries[0].at) if added - tokens else ABSENT

        return count

    def _among(self, node: Node) -> list[Instance]:
        return [each for each in self._loaded if each in alternatives(node)]

    def _set_padding(self, owner: Node, token: Node, at: Location | None) -> None:
        is_eos = isinstance(token, Member) and token.name in ("eos_token", "eos_token_id")
        for tokenizer in self._among(owner):
            self._heap.store(tokenizer.slots, _PADS_WITH_EOS, Entry(at, Scalar(is_eos, at)))

    def _add(self, owner: Node, tokens: list[Node], at: Location | None) -> None:
        for tokenizer in self._among(owner) if any(truth(t) is not False for t in tokens) else ():
            earlier = one_or_many(tokenizer.node(_ADDED))
            self._heap.store(tokenizer.slots, _ADDED, Entry(at, Seq(at, earlier + tokens)))


def _read_tokens(path: str) -> set[str | None] | None:
    """Return the tokens in a `tokenizer.json`, or None if it cannot be read."""
    try:
        if os.path.getsize(path) > _MAX_TOKENIZER_BYTES:
            return None
        with open(path, "rb") as file:
            data = json.load(file)
        # A Unigram model lists pairs of a token and its score.
        tokens = {each if isinstance(each, str) else each[0] for each in data["model"]["vocab"]}
        return tokens | {each["content"] for each in data.get("added_tokens") or ()}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
