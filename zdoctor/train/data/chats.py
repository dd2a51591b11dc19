"""Tokenizes a chat through the tokenizer's template, and finds the tokens of the assistant."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import TemplateError

Message = dict[str, Any]
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")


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

    def render(count: int, **options: Any) -> Any:
        try:
            return tokenizer.apply_chat_template(
                messages[:count], tools=tools, **{"tokenize": False, **options}
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template rejects this chat ({error})") from None

    if not first and _MARKS_TURNS.search(tokenizer.get_chat_template(tools=tools)):
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        encoded = render(len(messages), **options)
        return encoded["input_ids"], [*map(bool, encoded["assistant_masks"])]
    text = render(len(messages))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    turns = [*_assistant_turns(messages, text, render, tokenizer)]
    spans = [span for number, span in turns if number >= first]
    return encoded["input_ids"], [
        any(begins < end and max(ends, begins + 1) > start for start, end in spans)
        for begins, ends in encoded["offset_mapping"]
    ]


def _checked(message: Any, number: int) -> Message:
    # A table gives every message the keys of all others, with null values.
    keys = {k: v for k, v in message.items() if v is not None} if isinstance(message, dict) else {}
    if not isinstance(keys.get("role"), str) or not {"content", "tool_calls"} & keys.keys():
        raise ValueError(f'message {number} needs a "role" and a "content"')
    return {"content": "", **keys}


def _assistant_turns(
    messages: list[Message], text: str, render: Callable[..., str], tokenizer: Any
) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield each assistant message's index, and the characters that the model must generate.

    They lie between the prompt for that turn and the end of the chat up to it. A template that
    rewrites earlier turns has no such prefixes. There the turn is its content, as found in the
    text, and the special token that follows.
    """
    cursor = 0
    for number, message in enumerate(messages):
        content = message["content"] if isinstance(message["content"], str) else ""
        is_turn = message["role"] == "assistant"
        if is_turn and number:
            prompt, whole = render(number, add_generation_prompt=True), render(number + 1)
            if text.startswith(whole) and whole.startswith(prompt):
                yield number, (len(prompt), cursor := len(whole))
                continue
        # Such templates drop the reasoning of earlier turns.
        parts = (content.strip(), content.rpartition("</think>")[2].strip())
        part = next((each for each in parts if each and each in text[cursor:]), "")
        start = text.index(part, cursor)
        if message["role"] != "system":
            cursor = start + len(part)
        if is_turn and not part:
            raise ValueError(f"message {number + 1} cannot be found in the chat template's text")
        if is_turn:
            added = "|".join(map(re.escape, sorted(tokenizer.get_added_vocab(), key=len)[::-1]))
            ending = re.compile(rf"\s*(?:{added})").match(text, cursor)
            yield number, (start, cursor := ending.end() if ending else cursor)
