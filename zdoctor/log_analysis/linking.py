"""Link the first real error to the line of the job's files that caused it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import PurePath

from zdoctor.log_analysis.records import ErrorRecord
from zdoctor.model.findings import CheckResult, Finding, Related
from zdoctor.model.triage import LogFinding
from zdoctor.model.values import Location

# Quoted words, flags, identifiers that no English sentence has, and pydantic's line for a key.
_NAME = re.compile(
    r"""['"`]([A-Za-z_][\w.-]{2,})['"`]|--([\w-]{3,})|\b([a-z]+(?:_\w+)+)\b|^([a-z][\w.]+)$""", re.M
)
# The last part of a path, or a name with an extension.
_FILE_NAME = re.compile(r"(?:(?<=/)[\w-]+(?:\.\w+)*|\b[\w-]+(?:\.[a-z]\w*)+)(?![\w/-])")
_EXTENSIONS = {"json", "jsonl", "yaml", "yml", "txt", "csv", "py", "sh", "pt", "ckpt", "bin"}
# An error of these rules is about one name, so a finding about another name is not its cause.
_RULES_ABOUT_A_NAME = (
    *("unknown-key", "removed-key", "invalid-value"),
    *("removed-import", "import-too-new", "missing-file"),
)


def link(
    finding: LogFinding, record: ErrorRecord | None, checked: CheckResult
) -> tuple[LogFinding, Finding | None]:
    """Return `finding` with what `check` found, and the finding of `check` that explains it.

    `record` is the error behind `finding`, or None if that is about the loss.
    """
    frames = [_local(each, checked.files) for each in (record.user_frames if record else ())]
    related = [each._replace(at=_local(each.at, checked.files)) for each in finding.related]
    error = record.message if record else ""
    names, files = _names(error), set(_FILE_NAME.findall(error))

    def evidence(fault: Finding) -> tuple[bool, int, bool]:
        lines = {(at.path, at.line) for at in (fault.at, *(each.at for each in fault.related))}
        words = re.findall(r"\w+", fault.message.replace("-", "_"))
        in_traceback = any((at.path, at.line) in lines for at in frames)
        shared = len(names.intersection(words)) + len(files & {*_FILE_NAME.findall(fault.message)})
        return fault.rule == finding.rule, shared, in_traceback

    def explains(fault: Finding) -> bool:
        is_same_rule, shared_names, in_traceback = evidence(fault)
        if is_same_rule and not (names or files):
            return True
        if fault.rule in finding.rules:
            return bool(shared_names) or fault.rule not in _RULES_ABOUT_A_NAME
        # A line of the traceback may have a fault that has nothing to do with this error.
        return fault.severity == "error" and in_traceback and bool(shared_names)

    faults = filter(explains, checked.findings)
    cause = max(faults, key=lambda each: (evidence(each), each.severity == "error"), default=None)
    if cause is None:
        message = f"{finding.message} zdoctor check finds no cause for it in the job's files."
        return finding._replace(message=message, related=tuple(related)), None
    places = [Related(cause.at, f"the likely cause ({cause.rule})"), *cause.related]
    shown = {each.at[:2] for each in places}
    linked = finding._replace(
        rule=cause.rule,
        message=f"{finding.message} In the job's files: {cause.message}",
        fix=cause.fix,
        related=(*places, *(each for each in related if each.at[:2] not in shown)),
        since=cause.since or finding.since,
        rules=(cause.rule,),
        cause=cause.at,
    )
    return linked, cause


def _names(text: str) -> set[str]:
    """Return the last part of each name in an error, such as a key or a flag."""
    names = ("".join(groups) for groups in _NAME.findall(text))
    return {name.replace("-", "_").rpartition(".")[2] for name in names} - _EXTENSIONS


def _local(at: Location, files: Iterable[str]) -> Location:
    """Return `at` in the checked file whose path ends most like it, since the job ran elsewhere."""
    depths = {
        path: _shared_ending(PurePath(os.path.abspath(path)).parts, PurePath(at.path).parts)
        for path in files
    }
    best = [path for path, depth in depths.items() if depth and depth == max(depths.values())]
    return at._replace(path=best[0]) if len(best) == 1 else at


def _shared_ending(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = zip(reversed(one), reversed(other), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
