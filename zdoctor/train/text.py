"""Finds the files that a job reads its text from."""

import os
from pathlib import Path

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig

_SAMPLE = Path(__file__).with_name("sample.txt")


def text_path(config: TrainConfig) -> Path:
    path = require_readable("data.path", config.data.path) if config.data.path else _SAMPLE
    is_windowed = config.model.is_built_in and not is_json_lines(path, config)
    if is_windowed and (size := path.stat().st_size) <= config.model.context:
        raise UsageError(
            f"{path} has {size} bytes, and model.context needs at least {config.model.context + 1}."
        )
    return path


def require_readable(key: str, name: str) -> Path:
    if not os.path.isfile(name):
        raise UsageError(f"{key} is {name}, and there is no such file.")
    if not os.access(name, os.R_OK):
        raise UsageError(f"{key} is {name}, which this user may not read.")
    return Path(name)


def is_json_lines(path: Path, config: TrainConfig) -> bool:
    """The built-in GPT takes a `.json` file as bytes, like any other."""
    suffix = path.suffix.lower()
    return suffix in (".jsonl", ".ndjson") or (suffix == ".json" and not config.model.is_built_in)
