"""`zdoctor.check`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module

from zdoctor.api.diagnosing import check_files
from zdoctor.model.effective import Effective
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import FAIL_ON, CheckResult, Finding, SkippedFix, Unchecked, Undecided
from zdoctor.model.setup import Release
from zdoctor.reports import as_json, check_text, formats

Names = str | Sequence[str]


@dataclass(frozen=True)
class CheckReport:
    """The fields of a Diagnosis."""

    files: dict[str, str]
    findings: list[Finding]
    undecided: list[Undecided]
    unchecked: list[Unchecked]
    releases: dict[str, Release]
    rules_applied: int
    excerpts: dict[tuple[str, int], str] = field(repr=False)
    silenced: list[Finding] = field(default_factory=list)
    effective: list[Effective] | None = None
    mended: list[Finding] | None = None
    unmended: list[SkippedFix] | None = None
    diff: str = field(default="", repr=False)
    summaries: dict[str, str] | None = field(default=None, repr=False)

    def fails(self, fail_on: str = "error") -> bool:
        return CheckResult(**vars(self)).fails(fail_on)

    def to_text(self) -> str:
        return check_text.render(CheckResult(**vars(self)))

    def to_json(self) -> str:
        return as_json.render_check(CheckResult(**vars(self)))

    def render(self, format: str, fail_on: str = "error") -> str:
        """In any format of the command's `--format`."""
        require_fail_on(fail_on)
        return formats.render_check(CheckResult(**vars(self)), format, fail_on)

    def assert_ok(self, fail_on: str = "error") -> None:
        __tracebackhide__ = True
        require_fail_on(fail_on)
        if self.fails(fail_on):
            raise AssertionError(self.to_text())


def check(
    *paths: str | os.PathLike[str] | object,
    gpus: int | None = None,
    nodes: int | None = None,
    target: Names = (),
    select: Names = (),
    ignore: Names = (),
    effective: bool = False,
    fix: bool = False,
    unsafe_fixes: bool = False,
) -> CheckReport:
    """Read the setups in `paths` and apply the rules. Raises UsageError if there is none.

    In the place of paths, it takes a live Lightning or Transformers Trainer, then its model, and
    then a Lightning job's datamodule or training DataLoader.
    """
    options = gpus, nodes, listed(target), listed(select), listed(ignore), effective
    named = [os.fspath(path) for path in paths if isinstance(path, str | os.PathLike)]
    if unsafe_fixes and not fix:
        raise UsageError("unsafe_fixes needs fix.")
    if fix and len(named) < len(paths):
        raise UsageError("fix mends files; give it their paths.")
    if fix:
        autofix = import_module("zdoctor.api.fix").fix
        return CheckReport(*autofix(named, *options, write=True, unsafe=unsafe_fixes))
    if len(named) < len(paths):
        return CheckReport(*import_module("zdoctor.api.live").check_live(paths, *options))
    return CheckReport(*check_files(named, *options))


def listed(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def require_fail_on(fail_on: str) -> None:
    if fail_on not in FAIL_ON:
        raise UsageError(f"fail_on must be one of {', '.join(FAIL_ON)}.")
