"""Finds and validates the data that the trainer reads, without importing torch."""

import json
import os
import re
from pathlib import Path
from typing import Any

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig

_SAMPLE = Path(__file__).with_name("sample.txt")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
# The first bytes of those files, and of Parquet and Arrow.
_NOT_TEXT = re.compile(
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|PK\x03\x04|PAR1\x15|ARROW1\0"
)
_HEAD_BYTES = 1 << 16
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SUFFIXES = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")


def text_path(config: TrainConfig) -> Path:
    """Return the training text's path: `data.path`, or else the bundled sample."""
    path = require_readable("data.path", config.data.path) if config.data.path else _SAMPLE
    is_windowed = config.model.is_built_in and not is_json_lines(path, config)
    if is_windowed and (size := path.stat().st_size) <= config.model.context:
        raise UsageError(
            f"{path} has {size} bytes, but model.context is {config.model.context}, "
            f"which needs at least {config.model.context + 1}."
        )
    return path


def data_names(config: TrainConfig) -> dict[str, str]:
    """Return the file, folder or Hub name of "data" and "validation", where they have one."""
    data, validation = config.data, config.validation
    names = {
        "data": None if data.factory else data.path or str(_SAMPLE),
        "validation": validation.path or (validation.split and data.path),
    }
    return {section: name for section, name in names.items() if name}


def is_tokenized_ahead(config: TrainConfig, section: str) -> bool:
    """Return whether a section's data is read through `datasets`, and not streamed from its file.

    Raises UsageError if it names a file that cannot be read.
    """
    if not (name := data_names(config).get(section)):
        return False
    path = Path(name)
    if path.is_dir() or _is_hub_name(name):
        return True
    with open(require_readable(f"{section}.path", name), "rb") as file:
        head = file.read(_HEAD_BYTES)
    has_chats = is_json_lines(path, config) and re.match(rb'\s*[^\n]*"role"\s*:', head)
    if _NOT_TEXT.match(head) or path.suffix == ".arrow" or has_chats or config.data.packing:
        return True
    is_plain = config.model.is_built_in and path.suffix.lower() not in _SUFFIXES[1:]
    return config.zdoctor > 1 and bool(config.data.epochs or not is_plain)


def _is_hub_name(name: str) -> bool:
    """Return whether `name` looks like "owner/dataset", and not like a missing file."""
    path = Path(name)
    is_file = path.exists() or path.suffix.lower() in (*_SUFFIXES, *COMPRESSED)
    return bool(_HUB_NAME.fullmatch(name)) and not is_file


def parse_json_line(line: str) -> dict[str, Any]:
    """Return the object on one line of JSON Lines. Raises ValueError with the cause otherwise."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it nests too deeply").removesuffix(" at")
        raise ValueError(f"this line is not a JSON object ({cause})") from None
    if not isinstance(record, dict):
        raise ValueError("this line is not a JSON object")
    return record


def require_readable(key: str, name: str) -> Path:
    """Return `name` as a path. Raise a UsageError that names `key` if it cannot be read."""
    if not os.path.isfile(name):
        raise UsageError(f"{key} is {name}, and there is no such file.")
    if not os.access(name, os.R_OK):
        raise UsageError(f"{key} is {name}, and you do not have permission to read it.")
    return Path(name)


def is_json_lines(path: Path, config: TrainConfig) -> bool:
    """Return whether `path` is read as JSON Lines.

    The built-in GPT reads a `.json` file as plain bytes, like any other file.
    """
    suffix = path.suffix.lower()
    return suffix in (".jsonl", ".ndjson") or (suffix == ".json" and not config.model.is_built_in)
