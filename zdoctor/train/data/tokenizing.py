"""Tokenizes a table once, into an Arrow file that every rank maps into memory."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import datasets
from datasets.fingerprint import Hasher

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.data.tables import Table, open_table
from zdoctor.train.data.tokens import Tokenizer
from zdoctor.train.text_files import data_names

# Part of each file's name. Change it when the same data would give other tokens.
_VERSION = 1
_ROWS_AT_ONCE = 1000
_NUMBER = datasets.Value("int64")
_FEATURES = datasets.Features(
    {
        "tokens": datasets.Sequence(datasets.Value("int32")),
        # Whether the loss includes each token.
        "is_target": datasets.Sequence(datasets.Value("bool")),
        "length": _NUMBER,
        # The position of the first token that is predicted, or 0 if there is none.
        "first_target": _NUMBER,
        # "text" for a stretch of running text, which is split into windows; "chat"; or "sample".
        "kind": datasets.Value("string"),
    }
)
Encoded = tuple[list[int], list[bool], str]


def tokenize(config: TrainConfig, section: str, tokenizer: Tokenizer, folder: Path) -> Path:
    """Return the file in `folder` with a section's tokens, and write it unless it is there."""
    name, data = data_names(config)[section], config.data
    split = data.split if section == "data" else config.validation.split
    if section != "data" and split and os.path.isfile(name):
        raise UsageError(f"validation.split is {split}, but {name} is one file, without splits.")
    table = open_table(f"{section}.path", name, data.subset if name == data.path else None, split)
    if not len(table.rows):
        raise UsageError(f"{name} has no samples.")
    key = Hasher.hash([_VERSION, table.rows._fingerprint, data.field, tokenizer.identity()])
    if not (file := folder / f"{section}-{key}.arrow").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob(f"{section}-*"):
            old.unlink()
        table.rows.map(
            lambda rows, numbers: _columns(table, rows, numbers, tokenizer, data.field),
            batched=True,
            batch_size=_ROWS_AT_ONCE,
            with_indices=True,
            remove_columns=table.rows.column_names,
            features=_FEATURES,
            cache_file_name=str(unfinished := file.with_suffix(".unfinished.arrow")),
            new_fingerprint=key,
        )
        with open(unfinished, "rb") as written:
            os.fsync(written.fileno())
        unfinished.replace(file)
    return file


def _columns(
    table: Table, rows: Any, numbers: list[int], tokenizer: Tokenizer, field: str
) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {name: [] for name in _FEATURES}
    for tokens, is_target, kind in _encode_rows(table, rows, numbers, tokenizer, field):
        first = is_target.index(True, 1) if any(is_target[1:]) else 0
        values = {"tokens": tokens, "is_target": is_target, "length": len(tokens), "kind": kind}
        for name, value in {**values, "first_target": first}.items():
            columns[name].append(value)
    return columns


def _encode_rows(
    table: Table, rows: Any, numbers: list[int], tokenizer: Tokenizer, field: str
) -> Iterator[Encoded]:
    if table.kind == "text":
        text = "".join(line if line.endswith("\n") else f"{line}\n" for line in rows["text"])
        tokens = tokenizer.encode(text)
        yield tokens, [True] * len(tokens), "text"
        return
    columns = dict(rows)
    for number, values in zip(numbers, zip(*columns.values(), strict=True), strict=True):
        try:
            if (record := table.record(dict(zip(columns, values, strict=True)))) is not None:
                yield _encode(record, tokenizer, field, columns if table.kind == "records" else {})
        except ValueError as error:
            raise UsageError(f"{table.place(number)}: {error}.") from None


def _encode(record: dict[str, Any], tokenizer: Tokenizer, field: str, columns: Any) -> Encoded:
    """Tokenize a text, a chat, or a prompt and its completion, which may be texts or chats."""
    choices = [(field,), ("messages",), ("prompt", "completion")]
    # Many sets of chats also have a column with some text about each.
    choices[:0] = [("messages",)] * (field == "text")
    keys = next((keys for keys in choices if all(key in record for key in keys)), None)
    if keys is None and field in columns:
        return [], [], "sample"
    if keys is None:
        found = ", ".join(map(json.dumps, record)) or "none"
        raise ValueError(
            f'this needs "messages", or {json.dumps(field)}, or "prompt" and "completion", but '
            f"its keys are {found}; see data.field"
        )
    *prompts, last = parts = [record[key] for key in keys]
    try:
        json.dumps(parts, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise ValueError("this holds half of a surrogate pair, which is not text") from None
    if all(isinstance(part, list) for part in parts):
        if tokenizer.is_bytes:
            raise ValueError(
                "this is a chat, which needs a model or data.tokenizer with a template"
            )
        tools, earlier = record.get("tools"), prompts[0] if prompts else []
        tools = json.loads(tools) if isinstance(tools, str) else tools
        encode = import_module("zdoctor.train.data.chats").encode
        tokens, is_target = encode(tokenizer.pretrained, earlier + last, tools, len(earlier))
        return tokens, is_target, "chat"
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(
            f"{' and '.join(map(json.dumps, keys))} must be text or a list of messages"
        )
    prompt, completion = tokenizer.encode_sample(parts)
    return prompt + completion, [False] * len(prompt) + [bool(last)] * len(completion), "sample"
