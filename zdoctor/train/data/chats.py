"""Tokenizes a chat through the tokenizer's template, and finds the tokens of the assistant."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

Message = dict[str, Any]
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
# A character for private use, which no chat should hold.
_STAND_IN = "\U0010fffd"


def encode(
    tokenizer: Any, messages: Any, tools: Any, first: int = 0
) -> tuple[list[int], list[bool]]:
    """Return the tokens, and which of them are in an assistant's turn from message `first` on.

    Raises ValueError if the messages are malformed, or the template rejects them.
    """
    if not tokenizer.chat_template:
        raise ValueError(
            f"this is a chat, but {tokenizer.name_or_path} has no chat template; set "
            "data.tokenizer to that of the model's instruct version"
        )
    messages = [_checked(message, number) for number, message in enumerate(messages, 1)]
    if not messages:
        return [], []

    def render(shown: list[Message], **options: Any) -> Any:
        try:
            return tokenizer.apply_chat_template(
                shown, tools=tools, **{"tokenize": False, **options}
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template rejects this chat ({error})") from None

    if not first and _MARKS_TURNS.search(tokenizer.get_chat_template(tools=tools)):
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        encoded = render(messages, **options)
        return encoded["input_ids"], [*map(bool, encoded["assistant_masks"])]
    text = render(messages)
    if _is_content_ignored(messages, text):
        raise ValueError(
            "the chat template ignores a text as content, and may need a list of parts"
        )
    special, ending = _special_tokens(tokenizer)
    spans = []
    for number, message in enumerate(messages):
        if number < first or message["role"] != "assistant":
            continue
        start, end = _turn(messages, number, text, render)
        # The model must learn to stop. In some templates, that takes the next turn's first token.
        if not text[start:end].rstrip().endswith(special):
            if end == len(text):
                longer = render(more := [*messages, {"role": "user", "content": ""}])
                found = ending.match(longer, _turn(more, number, longer, render)[1])
                text += found[0] if found else ""
            end = found.end() if (found := ending.match(text, end)) else end
        spans.append((start, end))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], [
        any(begins < end and max(ends, begins + 1) > start for start, end in spans)
        for begins, ends in encoded["offset_mapping"]
    ]


@functools.cache
def _special_tokens(tokenizer: Any) -> tuple[tuple[str, ...], re.Pattern[str]]:
    """Return the added tokens, and a pattern for any of them after whitespace."""
    special = tuple(sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True))
    return special, re.compile(rf"\s*(?:{'|'.join(map(re.escape, special))})")


def _is_content_ignored(messages: list[Message], text: str) -> bool:
    """Return whether no message's text is rendered, as by some templates for images."""
    texts = [each["content"] for each in messages if isinstance(each["content"], str)]
    words = [word for each in texts for word in each.split()[-1:]]
    return bool(words) and not any(word in text for word in words)


def _checked(message: Any, number: int) -> Message:
    # A table gives every message the keys of all others, with null values.
    keys = {k: v for k, v in message.items() if v is not None} if isinstance(message, dict) else {}
    if not isinstance(keys.get("role"), str) or not {"content", "tool_calls"} & keys.keys():
        raise ValueError(f'message {number} needs a "role" and a "content"')
    return {"content": "", **keys}


def _turn(
    messages: list[Message], number: int, text: str, render: Callable[..., str]
) -> tuple[int, int]:
    """Return the characters of `text` that the model must generate for the message `number`.

    They lie between the prompt for that turn and the end of the chat up to it. A template that
    rewrites earlier turns has no such prefixes. There the turn is what changes if its message is
    replaced.
    """
    if number:
        prompt = render(messages[:number], add_generation_prompt=True)
        whole = render(messages[: number + 1])
        if text.startswith(whole) and whole.startswith(prompt):
            return len(prompt), len(whole)
    stand_in = {"role": "assistant", "content": _STAND_IN}
    before, found, after = render(
        [*messages[:number], stand_in, *messages[number + 1 :]]
    ).partition(_STAND_IN)
    if not found:
        raise ValueError(f"the chat template leaves out message {number + 1}")
    start = _same_start(before, text)
    end = len(text) - _same_start(after[::-1], text[start:][::-1])
    return start, end


def _same_start(first: str, second: str) -> int:
    """Return the length of the longest common prefix."""
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
