"""Generate the trainer config's JSON Schema from `TrainConfig`, for validation in editors."""

import dataclasses
import json
from pathlib import Path

from zdoctor.model.train_config import TrainConfig

ROOT = Path(__file__).parent.parent
# In JSON Schema, \w matches only ASCII, but Python identifiers may be Unicode.
NAME = r"[^\s.:/-]+"
IMPORT = {"type": "string", "pattern": rf"^(.+\.py|{NAME}(\.{NAME})*):{NAME}(\.{NAME})*$"}
FORMS = {
    "path": {"type": ["string", "null"]},
    "name": {"type": ["string", "null"]},
    "import": {**IMPORT, "type": ["string", "null"]},
    "names": {"type": ["array", "null"], "items": {"type": "string"}},
    "mapping": {"type": ["object", "null"]},
    "calls": {
        "type": ["array", "object", "null"],
        "items": IMPORT,
        "uniqueItems": True,
        "propertyNames": IMPORT,
        "additionalProperties": {"type": ["object", "null"]},
    },
    "steps": {"type": "number", "minimum": 0, "anyOf": [{"type": "integer"}, {"maximum": 1}]},
    "deepspeed": {"type": ["object", "string", "null"]},
}
TYPES = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    # A validator that uses YAML 1.1 parses 3e-4 as a string.
    float: {"type": ["number", "string"], "pattern": r"^[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"},
}


def setting(default, least=0, below=None, choices=None, form=None):
    """Return the schema of one config field, given its default and its field metadata."""
    if dataclasses.is_dataclass(default):
        return {"type": ["object", "null"], **section(default)}
    if form:
        return {**FORMS[form], "default": default}
    if choices:
        return {"enum": [*choices], "default": default}
    limits = {"minimum": least, **({"exclusiveMaximum": below} if below else {})}
    is_flag = isinstance(default, bool)
    return {**TYPES[type(default)], **({} if is_flag else limits), "default": default}


def section(defaults):
    """Return the schema of a config section, given a dataclass instance with its defaults."""
    fields = dataclasses.fields(defaults)
    properties = {f.name: setting(getattr(defaults, f.name), **f.metadata) for f in fields}
    return {"additionalProperties": False, "properties": properties}


def render():
    """Return the schema's text, keyed by its path."""
    keys = section(TrainConfig())
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "zdoctor trainer config",
        "description": "Validates each key separately, and shows the defaults of format 1. "
        "`zdoctor check` also finds conflicts.",
        "type": "object",
        "required": ["zdoctor"],
        **keys,
    }
    return {ROOT / "reports" / "trainer-config.schema.json": json.dumps(schema, indent=2) + "\n"}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
