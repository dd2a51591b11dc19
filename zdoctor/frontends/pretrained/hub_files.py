"""Reads a model's JSON files from its folder or the Hugging Face cache, without the network."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator

from zdoctor.frontends.workspace import References
from zdoctor.model.settings import Settings
from zdoctor.model.values import Known, Location, Unknown, Value
from zdoctor.parsers.files import existing, find
from zdoctor.parsers.tree import NotAnalyzed


def read_json(
    model: Value[str], file: str, references: References, revision: str = "main"
) -> Settings:
    """Return the top-level keys of one of the model's files. All are unknown if it is not found."""
    settings = Settings()
    if not isinstance(model, Known):
        settings.unseen[""] = model if isinstance(model, Unknown) else Unknown("the model's name")
        return settings
    path = find_file(model, file, references, revision)
    try:
        data = json.loads(references.workspace.files.read_bytes(path)) if path else None
    except (NotAnalyzed, ValueError, RecursionError):
        data = None
    if path and isinstance(data, dict):
        settings.at = Location(path)
        settings.values.update((k, Known(v, settings.at)) for k, v in data.items() if v is not None)
    elif path:
        settings.unseen[""] = Unknown(f"the contents of {path}, which is not a valid JSON object")
    else:
        settings.unseen[""] = Unknown(
            f"the {file} of {model.value}, which is neither in a local folder nor in the Hugging "
            "Face cache"
        )
    return settings


def find_file(
    model: Known[str], file: str, references: References, revision: str = "main"
) -> str | None:
    """Return the path of one of the model's files, or None if it is not on this machine."""
    name, at = model.value, model.origin or model.at
    if not name or "\0" in name + revision or os.path.basename(name) in references.written:
        return None
    local = find(os.path.join(name, file), at.path if at else "", references.working_dir)
    return local or next(existing(file, _snapshots(name, revision, references)), None)


def _snapshots(name: str, revision: str, references: References) -> Iterator[str]:
    """Yield the cache's folders for this revision, which is a branch, a tag or a commit."""
    home = os.getenv("HF_HOME") or os.path.join(
        os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    cache = os.path.expanduser(os.getenv("HF_HUB_CACHE") or os.path.join(home, "hub"))
    repository = os.path.join(cache, "models--" + name.replace("/", "--"))
    for ref in existing(revision, [os.path.join(repository, "refs")]):
        lines = references.workspace.files.lines(ref)
        revision = lines[0].strip() if lines else revision
    yield os.path.join(repository, "snapshots", revision)
