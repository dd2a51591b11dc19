"""Read command-line flags as the dataclass fields that they set."""

from __future__ import annotations

from itertools import takewhile

from zdoctor.frontends import read
from zdoctor.interpreter.python.command_line import CommandLine
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, Seq, text_of

_KEPT_AS_TEXT = ("_strategy", "_dir", "_path", "_type", "_name")


def read_flags(words: list[Node]) -> Map:
    """Return the flags among `words`, keyed by field name: `--max-steps` becomes `max_steps`."""
    line = CommandLine.split(words)
    given = Map(words[0].at if words else None)
    if line.unseen:
        given.slots[MORE] = Entry(line.unseen.at, line.unseen)
    # The words that follow a flag's first value, as in `--target_modules q_proj v_proj`.
    further: dict[int, list[Node]] = {}
    values = {id(flag.value) for flag in line.flags}
    for index, word in enumerate(words):
        if id(word) in values:
            further[id(word)] = list(takewhile(_is_a_value, words[index + 1 :]))
    for flag in line.flags:
        name = flag.field
        value = typed(name, flag.value or Scalar(True, flag.at))
        if more := further.get(id(flag.value)):
            value = Seq(value.at, [value, *(typed(name, word) for word in more)])
        given.slots[name] = Entry(flag.at, value)
    return given


def _is_a_value(word: Node) -> bool:
    """Return False for a flag, a `key=value` override, a recipe, or a word that is not known."""
    text = text_of(word) or "-"
    return not (text.startswith("-") or "=" in text or text.endswith((".yaml", ".yml", ".json")))


def typed(name: str, node: Node) -> Node:
    """Convert a text value to the type that the argument parser would give the field `name`."""
    text = text_of(node)
    if text is None or name.endswith(_KEPT_AS_TEXT):
        return node
    if (switch := read.flag(text)) is not None and not text.isdigit():
        return Scalar(switch, node.at)
    return read.typed(node) if text.startswith("{") or read.number(text) is not None else node
