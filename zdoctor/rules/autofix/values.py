"""Fixes for invalid values, and for files that cannot be parsed."""

from __future__ import annotations

import ast
import json
import math
import re

from zdoctor.facts import facts
from zdoctor.model.autofix import Autofix, Number, assign, autofix, literal, remove, repair
from zdoctor.model.settings import flag, integer, number
from zdoctor.model.setup import FileFault, InvalidValue, Setup
from zdoctor.model.values import Known
from zdoctor.rules.autofix.base import correct_typo, set_value

_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_PRECISION_ALIASES = {
    "float16": ("fp16",),
    "half": ("fp16",),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "32-true", "no"),
    "fp32": ("32-true", "no"),
    "fp16-mixed": ("16-mixed",),
    "fp16-true": ("16-true",),
}
# Parts of the parsers' error messages. Keep them in step with `zdoctor.parsers`.
_REPAIRABLE_ERRORS = (
    *("byte-order mark", "trailing comma", "a comma is missing", "double quotes", "Python's"),
    *("UTF-16", "near a tab", "near a no-break space"),
)


def repair_syntax(fault: FileFault) -> Autofix | None:
    """Return a fix for a file's syntax error, if it is one that can be repaired."""
    if fault.message.endswith("it has a comment"):
        # Unsafe, because the comments' text is lost.
        return autofix("remove the comments", repair(fault.at, drops_comments=True))
    if any(error in fault.message for error in _REPAIRABLE_ERRORS):
        return autofix(fault.fix, repair(fault.at, drops_comments=False), safe=True)
    return None


def unquoted(value: Known[object], key: str) -> Autofix | None:
    """Return a fix that rewrites a numeric string so that it is parsed as a number."""
    amount = _as_number(str(value.value))
    return set_value(value, key, amount, safe=True) if amount else None


def _as_number(text: str) -> Number | None:
    """Parse a finite number, and keep its spelling if that is valid JSON."""
    amount = number(text)
    if amount is None or not math.isfinite(amount):
        return None
    return Number(text if _JSON_NUMBER.fullmatch(text) else amount)


def invalid_value(invalid: InvalidValue, setup: Setup) -> Autofix | None:
    """Return a fix for an invalid value, if exactly one valid value can be meant."""
    found = _parse_found(invalid.found)
    if found == "auto" and "only Hugging Face" in invalid.expected:
        # Without the key, DeepSpeed derives it from the others, or Lightning from the DataLoader.
        is_derived = setup.framework == "lightning" or invalid.name == "train_batch_size"
        return autofix(f"remove {invalid.name}", remove(invalid.at, invalid.name), safe=is_derived)
    if (intended := _intended_value(invalid, found)) is None:
        return None
    return autofix(
        f"set {invalid.name} to {literal(intended)}",
        assign(invalid.at, invalid.name, intended),
        safe=True,
    )


def _parse_found(shown: str) -> object:
    """Parse the text in `InvalidValue.found` back into a value, or return None."""
    if shown.startswith("false, "):
        return False
    try:
        return ast.literal_eval(shown) if shown.startswith("'") else json.loads(shown)
    except (ValueError, SyntaxError):
        return None


def _intended_value(invalid: InvalidValue, found: object) -> object:
    """Return the valid value that the user most likely meant, or None."""
    name, expected = invalid.name.rpartition(".")[2], invalid.expected
    if expected.startswith("an object"):
        if name in ("fp16", "bf16") and isinstance(found, bool):
            return {"enabled": found}
        if name.startswith("offload_") and found in ("cpu", "none"):
            return {"device": found}
        is_stage = name == "zero_optimization" and integer(found) in range(4)
        return {"stage": integer(found)} if is_stage else None
    if found is False and invalid.consumer in ("Accelerate", "Transformers"):
        return "NO" if name == "distributed_type" else "no"
    if not isinstance(found, str):
        return None
    # Hjson reads the comma after an unquoted string as part of the string.
    text = found.strip().removesuffix(",")
    if expected.startswith("a whole number"):
        return integer(text)
    if expected.startswith("a number"):
        return _as_number(text)
    if expected == "true or false":
        return flag(text)
    choices = _choices(invalid)
    aliases = _PRECISION_ALIASES.get(text.lower().removeprefix("torch."), ())
    return next((each for each in aliases if each in choices), None) or correct_typo(text, choices)


def _choices(invalid: InvalidValue) -> list[str]:
    """Return the valid values that `invalid.expected` lists, or [] if it is a description."""
    if (invalid.consumer, invalid.name) == ("Lightning", "precision"):
        return [name for name in facts("lightning")["precisions"] if "-" in name]
    words = [
        word.strip("'\"") for word in re.split(", | or ", invalid.expected.removeprefix("one of "))
    ]
    return [] if any(" " in word for word in words) else words
