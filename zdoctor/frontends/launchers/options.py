"""Separate a launcher's own flags from the script and its arguments, as argparse does."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.facts import facts
from zdoctor.model.setup import UnknownKey
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, UnknownNode, text_of

# Flags of `python -m torch.distributed.launch` and of older versions.
_LEGACY_FLAGS = {"--use_env": "use_env", "--use-env": "use_env", "--elastic_training": "elastic"}


class Split(NamedTuple):
    """A launcher's command line, divided at the script's name."""

    options: Map
    # The script and its arguments.
    rest: list[Node]
    unknown_flags: list[UnknownKey]


def split(tool: str, words: list[Node]) -> Split:
    """Parse the words that follow the launcher `tool`. Unambiguous flag prefixes are accepted."""
    known = {**facts("launchers")[tool], **_LEGACY_FLAGS}
    options, unknown_flags, index = Map(words[0].at if words else None), [], 0
    while index < len(words):
        word = words[index]
        text = text_of(word)
        if text is None and not names_a_script(word) and index + 1 < len(words):
            needs = f"the {tool} flags at {word.at}, which are known only at run time"
            options.slots[MORE] = Entry(word.at, UnknownNode(word.at, needs))
            index += 1
            continue
        if text is None or not text.startswith("-"):
            break
        name, has_value, value = text.partition("=")
        index += 1
        completions = {dest for flag, dest in known.items() if flag.startswith(name)}
        dest = known.get(name) or (completions.pop() if len(completions) == 1 else None)
        if dest is None and name != "--":
            valid = tuple(flag for flag in known if flag.startswith("--"))
            unknown_flags.append(UnknownKey(name, word.at, "", tool, "doubtful", valid))
            following = words[index : index + 1]
            index += not has_value and any(_is_a_value(each) for each in following)
        elif dest and has_value:
            options.slots[dest.rstrip("=")] = Entry(word.at, Scalar(value, word.at))
        elif dest and dest.endswith("=") and index < len(words):
            options.slots[dest[:-1]] = Entry(word.at, words[index])
            index += 1
        elif dest:
            options.slots[dest] = Entry(word.at, Scalar(True, word.at))
    return Split(options, words[index:], unknown_flags)


def names_a_script(word: Node) -> bool:
    return (text_of(word) or getattr(word, "parts", [""])[-1]).endswith(".py")


def _is_a_value(word: Node) -> bool:
    return not (names_a_script(word) or (text_of(word) or "").startswith("-"))
