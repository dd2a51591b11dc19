"""The errors that are known by their wording. The YAML files beside this one hold them."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from zdoctor.facts import removals

# cause: a fault of this rank's own. common: the same, but often caught and harmless.
# kill: a death by a signal. limit: the scheduler's doing. stop: a request to stop.
# suspect: a cause, unless a peer has one. wait, lost: what a rank says when a peer hangs, or dies.
# abort, exit: a launcher's word that a rank failed. noise: printed by sound jobs too.
Kind = Literal[
    "cause", "common", "kill", "limit", "stop", "suspect", "wait", "lost", "abort", "exit", "noise"
]
_FIRST_LINE_KINDS = ("stop", "wait", "lost", "exit", "noise")
_KEYWORD = re.compile(
    r"TypeError: (?:(\w+)\.)?__init__\(\) got an unexpected keyword argument '(\w+)'"
)
_IMPORT = re.compile(
    r"ImportError: cannot import name '(\w+)' from '([\w.]+)'"
    r"|ModuleNotFoundError: No module named '([\w.]+)'"
)


class Signature(NamedTuple):
    # A rule's name, or "log/..." for a cause that no one rule covers.
    name: str
    kind: Kind
    says: re.Pattern[str] | None
    # What the traceback's frames must hold, each being "path function".
    within: re.Pattern[str] | None
    # Where it counts outside an exception too: "fatal" if only a dying job prints it.
    bare: Literal["fatal", "maybe"] | None
    # None where the rule's summary says it.
    cause: str | None
    fix: str
    # The rules that end in this error, if the log cannot tell that it is one of them, or which.
    rules: tuple[str, ...] = ()
    since: str | None = None


@cache
def signatures() -> tuple[Signature, ...]:
    """The first that fits wins."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    files = (Path(__file__).with_name(f"{name}.yaml") for name in ("rules", "causes", "follow_on"))
    return tuple(
        _parse_entry(each) for file in files for each in yaml.load(file.read_bytes(), loader)
    )


def _parse_entry(entry: dict[str, Any]) -> Signature:
    says, within = (re.compile(entry[key]) if key in entry else None for key in ("says", "within"))
    return Signature(
        entry.get("rule") or f"log/{entry['name']}",
        entry.get("kind", "cause"),
        says,
        within,
        entry.get("bare"),
        entry.get("cause"),
        entry.get("fix", ""),
        tuple(entry.get("rules", ())),
    )


@cache
def by_name(name: str) -> Signature:
    return next(each for each in signatures() if each.name == f"log/{name}")


@cache
def _line_signatures() -> list[Signature]:
    return [each for each in signatures() if each.bare]


def match_line(text: str) -> Signature | None:
    return next((each for each in _line_signatures() if each.says and each.says.search(text)), None)


def match_error(text: str, frames: str = "") -> Signature | None:
    # The lines after the first may be another rank's, and must not make an echo of a real error.
    headline = text.partition("\n")[0]
    if removed := _removed_argument(headline) or _removed_import(headline):
        return removed
    for each in signatures():
        if (
            each.says
            and each.says.search(headline if each.kind in _FIRST_LINE_KINDS else text)
            and (not each.within or each.within.search(frames))
        ):
            return each
    return None


def _removed_argument(headline: str) -> Signature | None:
    found = _KEYWORD.match(headline)
    owner, key = (found[1] or "", found[2]) if found else ("", "")
    for suffix, package, table in (
        ("Trainer", "lightning", removals.LIGHTNING_TRAINER),
        ("Trainer", "transformers", removals.TRANSFORMERS_TRAINER),
        ("TrainingArguments", "transformers", removals.TRAINING_ARGUMENTS),
        ("Accelerator", "accelerate", removals.ACCELERATOR),
    ):
        if owner.endswith(suffix) and key in table:
            return _removal_signature("removed-key", key, package, *table[key])
    return None


def _removed_import(headline: str) -> Signature | None:
    found = _IMPORT.match(headline)
    name = (found[3] or f"{found[2]}.{found[1]}") if found else ""
    entry = removals.IMPORTS.get(name.replace("pytorch_lightning", "lightning.pytorch"))
    package = "lightning" if "lightning" in name else name.partition(".")[0]
    return _removal_signature("removed-import", name, package, *entry) if entry else None


def _removal_signature(rule: str, name: str, package: str, version: str, advice: str) -> Signature:
    since = f"{package} {version}"
    cause = f"{name} is gone as of {since}."
    return Signature(rule, "cause", None, None, None, cause, f"{advice}.", (), since)
