"""Implements `check --fix`: tries each fix in memory, and writes the files once at the end."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from zdoctor.api.checker import Checker, CheckOptions
from zdoctor.fixes import disk, safety
from zdoctor.fixes.edits import apply_edits
from zdoctor.fixes.source import CannotFix
from zdoctor.frontends.discover import find_setups
from zdoctor.model.autofix import Autofix
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult, Finding, SkippedFix
from zdoctor.parsers.encoding import decode
from zdoctor.parsers.files import Files
from zdoctor.rules.runner import run_rules

# A fix may uncover a hidden problem, such as a wrong key in a section that was being ignored. The
# fix is kept only if that problem can be fixed too, and so on, up to this many follow-up fixes.
_MAX_FOLLOW_UPS = 12
# Correct what the files contain before adding what they are missing.
_FIXED_FIRST = ("duplicate-key", "unknown-key", "removed-key", "invalid-value", "quoted-boolean")


class _State(NamedTuple):
    """The files after some fixes, and the result of checking them."""

    # The new contents of the fixed files, by real path.
    texts: Mapping[str, bytes]
    jobs: safety.CheckedSetups
    result: CheckResult
    fixed: tuple[Finding, ...]


def fix(paths: Sequence[str], options: CheckOptions, *, write: bool, unsafe: bool) -> CheckResult:
    """Apply the fixes, or only return their diff. The findings describe the files left on disk."""
    fixer = _Fixer(paths, options, write, unsafe)
    first = fixer.check({}, ())
    last, reasons = fixer.fix_until_stable(first)
    changes = {path: (fixer.original(path), new) for path, new in last.texts.items()}
    changes = {path: pair for path, pair in changes.items() if pair[0] != pair[1]}
    if write:
        disk.write(changes)

    not_applied = [
        (f, reasons[f.autofix]) for f in last.result.findings if f.autofix and f.autofix in reasons
    ]
    shown = last.result if write else first.result
    placed = _at_original_locations([finding for finding, _ in not_applied], shown.findings)
    fixed = _at_original_locations(last.fixed, first.result.findings)
    return shown._replace(
        findings=[f._replace(mend=None) if f in placed else f for f in shown.findings],
        mended=sorted(fixed, key=lambda finding: finding.at),
        unmended=[
            SkippedFix(f.rule, f.at, why) for f, (_, why) in zip(placed, not_applied, strict=True)
        ],
        diff="" if write else disk.patch(changes),
    )


def _at_original_locations(findings: Sequence[Finding], earlier: list[Finding]) -> list[Finding]:
    """Map findings back to their locations in `earlier`, before other fixes shifted the lines."""
    unused, result = list(earlier), []
    for finding in findings:
        same = (f for f in unused if f[:4] == finding[:4] and f.at.path == finding.at.path)
        found = min(same, key=lambda f: abs(f.at.line - finding.at.line), default=finding)
        unused = [each for each in unused if each is not found]
        result.append(found if found.autofix else found._replace(mend=finding.autofix))
    return result


class _Fixer:
    """Applies fixes in memory, and checks the jobs again after each batch."""

    def __init__(
        self, paths: Sequence[str], options: CheckOptions, write: bool, unsafe: bool
    ) -> None:
        self._paths, self._checker = paths, Checker(options)
        self._write, self._unsafe = write, unsafe
        # Read each file once, so that the written text is based on exactly what was checked.
        self._disk = Files()

    def original(self, path: str) -> bytes:
        return self._disk.read_bytes(os.path.realpath(path))

    def _read(self, texts: Mapping[str, bytes], path: str) -> bytes:
        return texts.get(os.path.realpath(path)) or self.original(path)

    def check(self, texts: Mapping[str, bytes], fixed: tuple[Finding, ...]) -> _State:
        """Check the jobs with `texts` in place of the files on disk."""
        workspace = self._checker.new_workspace()
        workspace.files = Files(lambda path: self._read(texts, path))
        workspace.files.python = self._disk.python
        setups = find_setups(self._paths, workspace)
        found = self._checker.run(setups, workspace)
        # A fix must not add an error, whether or not that rule is selected.
        rules = list(self._checker.all_rules.values())
        jobs = safety.by_identity(
            safety.CheckedSetup(setup, run_rules([setup], rules)[0]) for setup in setups
        )
        return _State(texts, jobs, found, fixed)

    def fix_until_stable(self, state: _State) -> tuple[_State, dict[Autofix, str]]:
        """Apply fixes until none is left. Return the state and the reason for each skipped fix."""
        while True:
            reasons: dict[Autofix, str] = {}
            first_skipped_in = None
            while batch := list(self._independent_batch(state, reasons)):
                before, state = state, self._apply_batch(state, batch, reasons)
                if reasons and first_skipped_in is None:
                    first_skipped_in = before
            # One fix can unblock a skipped one. Retry those now, so that a second run changes
            # nothing.
            if first_skipped_in is None or first_skipped_in is state:
                return state, reasons

    def _available(self, state: _State) -> list[Finding]:
        """Return the findings whose fixes are allowed, in the order in which to apply them."""
        available = [f for f in state.result.findings if f.autofix]
        return sorted(
            (f for f in available if self._unsafe or _autofix(f).is_safe),
            key=lambda f: (
                not safety.is_repair(_autofix(f)),
                (*_FIXED_FIRST, f.rule).index(f.rule),
            ),
        )

    def _independent_batch(
        self, state: _State, skipped: Mapping[Autofix, str]
    ) -> Iterator[Finding]:
        """Yield fixes that share no file and no job, and can therefore be tried in one check."""
        available = [
            finding for finding in self._available(state) if finding.autofix not in skipped
        ]
        taken: set[object] = set()
        for finding in available:
            autofix = _autofix(finding)
            jobs = {
                key for key in safety.affected_jobs(state.jobs, autofix) if state.jobs[key].setup.at
            }
            needs = {*safety.real_paths(autofix.paths), *jobs}
            if not needs & taken and safety.is_repair(autofix) == safety.is_repair(
                _autofix(available[0])
            ):
                yield finding
            taken |= needs

    def _apply_batch(
        self, state: _State, batch: list[Finding], reasons: dict[Autofix, str]
    ) -> _State:
        """Apply a batch of fixes. If it is rejected, bisect it to find the fixes to skip."""
        texts: dict[Finding, dict[str, bytes]] = {}
        for finding in batch:
            try:
                texts[finding] = self._edit(state, _autofix(finding))
            except CannotFix as reason:
                reasons[_autofix(finding)] = str(reason)
        pending, start = [list(texts)], state
        while pending:
            # A follow-up fix may have changed a file since. Its fixes are computed again in the
            # next batch.
            stale = {path for path, text in state.texts.items() if text != start.texts.get(path)}
            if not (group := [each for each in pending.pop() if stale.isdisjoint(texts[each])]):
                continue
            try:
                state = self._try(state, {finding: texts[finding] for finding in group})
            except CannotFix as reason:
                if len(group) == 1:
                    reasons[_autofix(group[0])] = str(reason)
                else:
                    pending += [group[len(group) // 2 :], group[: len(group) // 2]]
        return state

    def _edit(self, state: _State, autofix: Autofix) -> dict[str, bytes]:
        """Return the new contents of the files that one fix edits, or raise `CannotFix`."""
        configs = (
            decode(self._read(state.texts, path), "replace")
            for path, kind in state.result.files.items()
            if kind == "hydra" or path in autofix.paths
        )
        if reason := safety.why_key_is_needed(state.jobs, autofix, configs):
            raise CannotFix(reason)
        if not self._unsafe and (reason := safety.why_unsafe(state.jobs, autofix)):
            raise CannotFix(reason)
        texts = {}
        for path in autofix.paths:
            if self._write:
                disk.require_writable(os.path.realpath(path))
            edits = [edit for edit in autofix.edits if edit.at and edit.at.path == path]
            texts[os.path.realpath(path)] = apply_edits(path, self._read(state.texts, path), edits)
        return texts

    def _try(self, start: _State, group: Mapping[Finding, Mapping[str, bytes]]) -> _State:
        """Apply a group of fixes and any follow-up fixes they need, or raise `CannotFix`."""
        autofixes = [_autofix(finding) for finding in group]
        state = self._step(start, group)
        for _ in range(_MAX_FOLLOW_UPS):
            if not (blocking := safety.blocking_findings(start.jobs, state.jobs, autofixes)):
                return state
            follow_up = next((f for f in self._available(state) if f in blocking), None)
            if len(group) > 1 or follow_up is None or follow_up[:4] == next(iter(group))[:4]:
                break
            state = self._step(state, {follow_up: self._edit(state, _autofix(follow_up))})
        if any(blocking[0][:4] == finding[:4] for finding in group):
            raise CannotFix("the finding would remain after the fix")
        raise CannotFix(f"the fix would lead to a new {blocking[0].severity}: {blocking[0].rule}")

    def _step(self, state: _State, group: Mapping[Finding, Mapping[str, bytes]]) -> _State:
        """Apply edited texts and check again. Raise `CannotFix` if another job would change."""
        texts = {**state.texts, **{p: text for new in group.values() for p, text in new.items()}}
        autofixes = [_autofix(finding) for finding in group]
        fixed = safety.resolved_by(autofixes, state.result.findings)
        try:
            later = self.check(texts, (*state.fixed, *fixed))
        except UsageError:
            raise CannotFix("after the fix, zdoctor would no longer recognise the file") from None
        if reason := safety.harm_to_other_jobs(state.jobs, later.jobs, autofixes):
            raise CannotFix(reason)
        return later


def _autofix(finding: Finding) -> Autofix:
    assert finding.autofix is not None
    return finding.autofix
