"""Finds and validates the text files that the trainer reads, without importing torch."""

import os
from pathlib import Path

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig

_SAMPLE = Path(__file__).with_name("sample.txt")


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
