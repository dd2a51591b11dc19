"""Opens a file, a folder or a name on the Hub through the `datasets` library."""

from __future__ import annotations

import glob
import os
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import fsspec

from zdoctor.model.errors import UsageError
from zdoctor.train.text_files import COMPRESSED, parse_json_line

datasets.disable_progress_bars()

_LINES = {"path": "text", "keep_linebreaks": True, "encoding": "utf-8-sig"}
# Without these, "007" would become a number and "NA" a missing value.
_CSV = {"path": "csv", "keep_default_na": False}
_LOADERS: dict[str, dict[str, Any]] = {
    ".csv": _CSV,
    ".tsv": {**_CSV, "sep": "\t"},
    ".json": {"path": "json"},
    ".parquet": {"path": "parquet"},
    ".arrow": {"path": "arrow"},
}


class Table(NamedTuple):
    """The rows of one split."""

    name: str
    rows: Any
    # "records", or "text" or "json" if each row is a line of such a file. JSON Lines are parsed
    # line by line, so that an error has a line number and the lines need no common schema.
    kind: str

    def place(self, row: int) -> str:
        is_line = self.kind != "records" and os.path.isfile(self.name)
        return f"{self.name}:{row + 1}" if is_line else f"{self.name}, row {row + 1}"

    def record(self, row: dict[str, Any]) -> dict[str, Any] | None:
        """Return a row's keys, or None for a blank line. Raises ValueError for a bad line."""
        if self.kind == "records":
            return {key: value for key, value in row.items() if value is not None}
        return parse_json_line(row["text"]) if row["text"].strip() else None


def open_table(key: str, name: str, subset: str | None, split: str | None) -> Table:
    """Return a split of the data that the config's `key` names. A file has only one."""
    try:
        if os.path.isfile(name):
            return _open_file(name)
        if os.path.isdir(name) and {"state.json", "dataset_dict.json"} & {*os.listdir(name)}:
            rows = datasets.load_from_disk(name)
        else:
            # An absolute path cannot be taken for one of the library's loaders, such as "text".
            rows = datasets.load_dataset(
                os.path.abspath(name) if os.path.isdir(name) else name, subset
            )
    # Each format's reader has its own exceptions.
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(f"{key} is {name}, which cannot be read: {cause}.") from error
    if isinstance(rows, dict):
        usual = [each for each in ("validation", "test") if each in rows]
        split = split or next(iter(usual or rows))
        if split not in rows:
            raise UsageError(f"{name} has no split {split}, only {', '.join(rows)}.")
        rows = rows[split]
    return Table(name, rows, "text" if rows.info.builder_name == "text" else "records")


def _open_file(name: str) -> Table:
    suffix = Path(name).suffix.lower()
    suffix = Path(Path(name).stem).suffix.lower() if suffix in COMPRESSED else suffix
    with fsspec.open(os.path.abspath(name), compression="infer", expand=False) as file:
        head = file.read(1 << 12)
    suffix = ".parquet" if head.startswith(b"PAR1") else suffix
    if not head.strip():
        raise ValueError("it is empty")
    files = {"data_files": glob.escape(os.path.abspath(name)), "split": "train"}
    if suffix not in _LOADERS:
        is_json = suffix in (".jsonl", ".ndjson")
        return Table(name, datasets.load_dataset(**_LINES, **files), "json" if is_json else "text")
    rows = datasets.load_dataset(**_LOADERS[suffix], **files)
    if _LOADERS[suffix]["path"] == "csv":
        # pandas takes a row's extra fields for an index, and moves the others to the wrong columns.
        if "__index_level_0__" in rows.column_names:
            raise ValueError(
                "its rows have more fields than its header; check the delimiter and quotes"
            )
        features = datasets.Features({key: datasets.Value("string") for key in rows.column_names})
        if features != rows.features:
            rows = datasets.load_dataset(**_LOADERS[suffix], **files, features=features)
    return Table(name, rows, "records")
