"""Streams samples from text and JSON Lines files.

A file is divided into blocks of bytes, and read one group of blocks at a time. Shuffling draws a
group's blocks from all over the file and shuffles the samples within the group. So neither
shuffling nor resuming needs an index, and only one group is in memory.
"""

from __future__ import annotations

import codecs
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.parsers.encoding import wide_encoding
from zdoctor.train.data.tokens import IGNORE_INDEX, Tokenizer, pad
from zdoctor.train.text_files import parse_json_line

_BLOCK_BYTES = 1 << 16
_GROUP_BLOCKS = 32
# A position is a group's number times this, plus the number of samples already read from it.
_POSITIONS_PER_GROUP = 1 << 32
_WORD_BYTES = 256


class _BlockFile:
    """A `SampleSource` that reads a file in blocks. Subclasses split a block into records."""

    def __init__(
        self, path: Path, config: TrainConfig, tokenizer: Tokenizer, shuffle: bool
    ) -> None:
        self.name = str(path)
        self.size: int | None = path.stat().st_size
        self.order: list[Any] = [path.name, shuffle and [config.seed]]
        self._path, self._config, self._tokenizer, self._shuffle = path, config, tokenizer, shuffle

    def read(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        blocks = math.ceil((self.size or 0) / _BLOCK_BYTES)
        stride, first = self._permutation(epoch, blocks)
        first_group, taken = divmod(start, _POSITIONS_PER_GROUP)
        for group in range(first_group, math.ceil(blocks / _GROUP_BLOCKS)):
            records: list[Any] = []
            with open(self._path, "rb") as file:
                for number in range(blocks)[group * _GROUP_BLOCKS :][:_GROUP_BLOCKS]:
                    offset = (first + number * stride) % blocks * _BLOCK_BYTES
                    records += self._records(file, offset, offset + _BLOCK_BYTES)
            if self._shuffle:
                np.random.default_rng([self._config.seed, epoch, group, 1]).shuffle(records)
            for count, record in enumerate(records[taken:], taken + 1):
                yield group * _POSITIONS_PER_GROUP + count, record
            taken = 0

    def _permutation(self, epoch: int, blocks: int) -> tuple[int, int]:
        """Return the stride and first block of this epoch's order of blocks.

        The stride is coprime with the number of blocks, so each block is visited once.
        """
        if not self._shuffle or blocks < 2:
            return 1, 0
        random = np.random.default_rng([self._config.seed, epoch])
        # A stride near the golden ratio spreads any consecutive blocks evenly over the file.
        stride = max(1, int(blocks * random.uniform(0.6175, 0.6185)))
        while math.gcd(stride, blocks) != 1:
            stride += 1
        return stride, int(random.integers(blocks))

    def locate(self, record: Any) -> str:
        return self.name

    def _records(self, file: BinaryIO, start: int, end: int) -> list[Any]:
        """Return the records that belong to the block between two byte offsets."""
        raise NotImplementedError

    def decode(self, data: bytes, offset: int) -> str:
        """Decode bytes that were read at `offset` as UTF-8, or raise a UsageError."""
        # Not `encoding.decode`, which guesses the encoding from the first bytes. A block may start
        # with any bytes, and blocks and lines are split on the assumption of UTF-8.
        try:
            return data.decode("utf-8" if offset else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._error_at(offset + error.start, "this is not UTF-8 text") from None

    def _error_at(self, offset: int, cause: str) -> UsageError:
        """Return an error that names the line at byte `offset`, or the file's wrong encoding."""
        with open(self._path, "rb") as file:
            if encoding := wide_encoding(file.read(4)):
                return UsageError(f"{self._path} is encoded as {encoding}; save it as UTF-8.")
        return UsageError(f"{self._line_at(offset)}: {cause}.")

    def _line_at(self, offset: int) -> str:
        line = 1
        with open(self._path, "rb") as file:
            while chunk := file.read(min(offset - file.tell(), _BLOCK_BYTES)):
                line += chunk.count(b"\n")
        return f"{self._path}:{line}"


class TextFile(_BlockFile):
    """Plain text, split into windows of tokens.

    Windows overlap by one token, so that each token of a block but the first is predicted once.
    """

    def __init__(
        self, path: Path, config: TrainConfig, tokenizer: Tokenizer, shuffle: bool
    ) -> None:
        super().__init__(path, config, tokenizer, shuffle)
        self.order.append(tokenizer.sample_length)

    def batch(self, records: list[Any]) -> Any:
        return pad(records)

    def _records(self, file: BinaryIO, start: int, end: int) -> list[Any]:
        start, end = start and _word_start(file, start), _word_start(file, end)
        file.seek(start)
        data, tokenizer = file.read(end - start), self._tokenizer
        tokens = np.array(
            list(data) if tokenizer.is_bytes else tokenizer.encode(self.decode(data, start))
        )
        length = tokenizer.sample_length
        return [tokens[first : first + length] for first in range(0, len(tokens) - 1, length - 1)]


def _word_start(file: BinaryIO, offset: int) -> int:
    """Return the offset of the next whitespace, or of the next character if none is near."""
    file.seek(offset)
    following = file.read(_WORD_BYTES)
    found = re.search(rb"\s", following) or re.search(rb"[^\x80-\xbf]", following)
    return offset + (found.start() if found else len(following))


class JsonLinesFile(_BlockFile):
    """One sample per line: a text, or a prompt and a completion. The prompt has no loss."""

    def batch(self, records: list[Any]) -> Any:
        return pad([self._sample(*record) for record in records])

    def locate(self, record: Any) -> str:
        return self._line_at(record[0])

    def texts(self, offset: int, line: bytes, *choices: tuple[str, ...]) -> list[str]:
        """Parse a line, and return its strings for the first of `choices` whose keys it has."""
        if offset == 0 and line.strip() == b"[":
            raise self._error_at(
                0, "this starts a JSON array; write one object on each line instead"
            )
        try:
            record = parse_json_line(self.decode(line, offset))
        except ValueError as error:
            raise self._error_at(offset, str(error)) from None
        keys = next((keys for keys in choices if all(key in record for key in keys)), None)
        if keys is None:
            wanted = ", or ".join(" and ".join(map(json.dumps, keys)) for keys in choices)
            found = ", ".join(map(json.dumps, record)) or "none"
            raise self._error_at(
                offset, f"this line needs {wanted}, but its keys are {found}; see data.field"
            )
        for key in keys:
            if not isinstance(record[key], str) or re.search("[\ud800-\udfff]", record[key]):
                raise self._error_at(offset, f"{json.dumps(key)} is not a valid string")
        return [record[key] for key in keys]

    def _records(self, file: BinaryIO, start: int, end: int) -> list[Any]:
        # A line belongs to the block in which it starts.
        file.seek(max(start - 1, 0))
        if start and not file.readline(end - start).endswith(b"\n"):
            return []
        records = []
        while (offset := file.tell()) < end and (line := file.readline()):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                records.append((offset, line))
        return records

    def _sample(self, offset: int, line: bytes) -> dict[str, list[int]]:
        texts = self.texts(offset, line, (self._config.data.field,), ("prompt", "completion"))
        prompt, completion = self._tokenizer.encode_sample(texts)
        length = self._tokenizer.sample_length
        # A long sample is truncated at the end. First, a prompt that takes more than half of the
        # length is truncated at the start, to leave room for the completion.
        prompt = prompt[-max(length - len(completion), length // 2) :]
        tokens, labels = prompt + completion, [IGNORE_INDEX] * len(prompt) + completion
        return {"input_ids": tokens[:length], "labels": labels[:length]}
