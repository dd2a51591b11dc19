"""Signatures: patterns that recognise known errors by their wording.

They are defined in the YAML files in this package, with the keys that `Signature` describes.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from zdoctor.facts import history, removals
from zdoctor.facts.history import Gap
from zdoctor.log_analysis.phrases import Phrases

# The kind decides an error's priority when the root cause is selected.
# cause:   an error in the process that printed it.
# common:  the same, but often caught and harmless.
# kill:    a process was killed by a signal.
# limit:   the scheduler ended the job.
# stop:    the job was asked to stop.
# suspect: the cause, unless a peer has an error of its own.
# wait:    a timeout while waiting for a peer that hangs.
# lost:    a lost connection to a peer that died.
# abort:   a process aborted, which NCCL also does after a timeout.
# exit:    a launcher or a parent process reports that a rank failed.
# noise:   printed by healthy jobs too.
Kind = Literal[
    "cause", "common", "kill", "limit", "stop", "suspect", "wait", "lost", "abort", "exit", "noise"
]
_FIRST_LINE_KINDS = ("stop", "wait", "lost", "exit", "noise")
# The files in matching order, each with the kind of the entries that state none.
_FILES = {
    **dict.fromkeys(("rules", "network", "gpu", "host", "launch", "follow_on"), "cause"),
    "scripts": "common",
}
_KEYWORD = re.compile(
    r"TypeError: (?:(\w+)\.)?__init__\(\) got an unexpected keyword argument '(\w+)'"
)
_IMPORT = re.compile(
    r"ImportError: cannot import name '(\w+)' from '([\w.]+)'"
    r"|ModuleNotFoundError: No module named '([\w.]+)'"
)


class Signature(NamedTuple):
    """A known error: how to recognise it, its cause and its fix."""

    # A rule's name, or "log/..." for a cause that no single rule covers. In YAML, these are the
    # keys `rule` and `name` (without the prefix).
    name: str
    kind: Kind
    # A pattern that must match the error's text. In YAML, it may be a list of alternatives. Outside
    # an exception, a group called `host` is the node that the error is about.
    says: str | None
    # Must match the traceback's frames, which are one "path function" per line.
    within: str | None
    # Set if the text also counts outside an exception: "fatal" if only a dying job prints it,
    # "start" if it is fatal unless training follows, and otherwise "maybe".
    bare: Literal["fatal", "start", "maybe"] | None
    # None if the rule's summary gives the cause.
    cause: str | None
    fix: str
    # The rules that can lead to this error, when the log alone cannot confirm any of them.
    rules: tuple[str, ...] = ()
    # The package and version that removed an argument or an import.
    since: str | None = None


@cache
def signatures() -> tuple[Signature, ...]:
    """Return all signatures in matching order. The first match wins."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return tuple(
        _parse_entry(entry, kind)
        for name, kind in _FILES.items()
        for entry in yaml.load(Path(__file__).with_name(f"{name}.yaml").read_bytes(), loader)
    )


def _parse_entry(entry: dict[str, Any], default_kind: str) -> Signature:
    says = entry.get("says")
    return Signature(
        entry.get("rule") or f"log/{entry['name']}",
        entry.get("kind", default_kind),
        "|".join(says) if isinstance(says, list) else says,
        entry.get("within"),
        entry.get("bare"),
        entry.get("cause"),
        entry.get("fix", ""),
        tuple(entry.get("rules", ())),
    )


@cache
def by_name(name: str) -> Signature:
    """Return the first signature called `log/<name>`."""
    return next(each for each in signatures() if each.name == f"log/{name}")


@cache
def _index(only_bare: bool) -> tuple[list[Signature], Phrases]:
    chosen = [each for each in signatures() if each.says and (each.bare or not only_bare)]
    return chosen, Phrases(each.says or "" for each in chosen)


def line_texts() -> list[bytes]:
    """Return plain texts, of which each line that `match_line` recognises contains one."""
    return list(_index(True)[1].indexes_by_text)


def match_line(text: str) -> tuple[Signature, re.Match[str]] | None:
    """Return the signature that matches a line outside any traceback, and its match."""
    chosen, phrases = _index(True)
    # At this level, NCCL reports what it tried and then did without.
    matches = () if "NCCL INFO" in text and "NCCL WARN" not in text else phrases.search(text)
    return next(((chosen[index], found) for index, found in matches), None)


def match_error(text: str, frames: str = "") -> Signature | None:
    """Return the signature that matches an exception's text and frames, if there is one."""
    first_line = headline(text)
    if removed := _removed_argument(first_line) or _removed_import(first_line):
        return removed
    chosen, phrases = _index(False)
    for index, found in phrases.search(text):
        each = chosen[index]
        # Later lines may come from another rank, and must not turn a real error into a follow-on
        # error. So those kinds are matched against the first line only.
        if each.kind in _FIRST_LINE_KINDS and not found.re.search(first_line):
            continue
        if not each.within or re.search(each.within, frames):
            return each
    return None


def headline(text: str) -> str:
    """Return the first line of an error, followed by the reason that NCCL gives at its end."""
    reason = text.partition("\nLast error:")[2].strip().partition("\n")[0]
    return text.partition("\n")[0] + (f" Last error: {reason}" if reason else "")


def _removed_argument(headline: str) -> Signature | None:
    """Recognise the TypeError for an argument that a framework has removed."""
    found = _KEYWORD.match(headline)
    owner, key = (found[1] or "", found[2]) if found else ("", "")
    removal = removals.of_argument(owner, key) if found else None
    return _removal_signature("removed-key", key, *removal) if removal else None


def _removed_import(headline: str) -> Signature | None:
    """Recognise the ImportError for a name that a framework has removed, or added later."""
    found = _IMPORT.match(headline)
    name = (found[3] or f"{found[2]}.{found[1]}") if found else ""
    removal = removals.of_import(name)
    if removal:
        return _removal_signature("removed-import", name, *removal)
    package = history.package_of(name)
    gap = history.missing(name, "0")
    if gap is None or not gap.added_in:
        return None
    cause, fix = f"{name} does not exist before {package} {gap.added_in}.", f"upgrade {package}."
    return Signature("import-too-new", "cause", None, None, None, cause, fix, ())


def _removal_signature(rule: str, name: str, gap: Gap, advice: str) -> Signature:
    since = f"{gap.package} {gap.removed_in}"
    cause = f"{name} no longer exists as of {since}."
    return Signature(rule, "cause", None, None, None, cause, f"{advice}.", (), since)
