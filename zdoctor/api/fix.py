"""Implements `check --fix`: tries each fix in memory, and writes the files once at the end."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from zdoctor.api.checker import Checker, CheckOptions
from zdoctor.fixes import disk, safety
from zdoctor.fixes.edits import apply_edits
from zdoctor.fixes.source import CannotFix
from zdoctor.frontends.discover import find_setups
from zdoctor.model.autofix import Autofix
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult, Finding, SkippedFix
from zdoctor.parsers.files import Files
from zdoctor.rules.runner import run_rules

# A fix may uncover a hidden problem, such as a wrong key in a section that was being ignored. The
# fix is kept only if that problem can be fixed too, and so on, up to this many follow-up fixes.
_MAX_FOLLOW_UPS = 12
# Correct what the files contain before adding what they are missing.
_FIXED_FIRST = ("duplicate-key", "unknown-key", "removed-key", "invalid-value", "quoted-boolean")


class _State:
    """The files after some fixes, and the result of checking them."""

    def __init__(
        self,
        texts: Mapping[str, bytes],
        files: Files,
        jobs: safety.CheckedSetups,
        result: CheckResult,
    ) -> None:
        # The new contents of the fixed files, by real path.
        self.texts, self.files, self.jobs, self.result = texts, files, jobs, result

    @cached_property
    def findings_by_fix(self) -> dict[safety.FixKey, list[Finding]]:
        found: dict[safety.FixKey, list[Finding]] = {}
        for finding in self.result.findings:
            if finding.autofix:
                found.setdefault(safety.fix_key(finding.autofix), []).append(finding)
        return found

    @cached_property
    def hydra_interpolations(self) -> set[str]:
        """The names that Hydra configs interpolate. Any of them may refer to another's keys."""
        paths = (path for path, kind in self.result.files.items() if kind == "hydra")
        return safety.interpolated_names(map(self.files.display_text, paths))

    def claims(self, autofix: Autofix) -> set[object]:
        """Return the files and jobs of a fix. Fixes that share none can be tried in one check."""
        jobs = (key for key, job in self.jobs.affected_by(autofix).items() if job.setup.at)
        return {*safety.real_paths(autofix.paths), *jobs}


class _Trial:
    """One finding's fix, with the follow-up fixes that it has needed so far."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding
        self.texts: dict[str, bytes] = {}
        self.claims: set[object] = set()
        self.fixed: list[Finding] = []
        self.edits = 0
        # The fix that has been made but not yet checked, and the state that it was made in.
        self.unchecked: tuple[Autofix, _State] | None = None


class _NotSeparableError(Exception):
    """The fixes of a batch affect each other, or it is not clear which of them did harm."""


def fix(paths: Sequence[str], options: CheckOptions, *, write: bool, unsafe: bool) -> CheckResult:
    """Apply the fixes, or only return their diff. The findings describe the files left on disk."""
    fixer = _Fixer(paths, options, write, unsafe)
    first = fixer.check({})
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
    fixed = _at_original_locations(fixer.fixed, first.result.findings)
    skipped = set(placed)
    return shown._replace(
        findings=[f._replace(mend=None) if f in skipped else f for f in shown.findings],
        mended=sorted(fixed, key=lambda finding: finding.at),
        unmended=[
            SkippedFix(f.rule, f.at, why) for f, (_, why) in zip(placed, not_applied, strict=True)
        ],
        diff="" if write else disk.patch(changes),
    )


def _at_original_locations(findings: Sequence[Finding], earlier: list[Finding]) -> list[Finding]:
    """Map findings back to their locations in `earlier`, before other fixes shifted the lines."""
    unused: dict[object, list[Finding]] = {}
    for each in earlier:
        unused.setdefault((*each[:4], each.at.path), []).append(each)
    result = []
    for finding in findings:
        same = unused.get((*finding[:4], finding.at.path), [])
        found = min(same, key=lambda f: abs(f.at.line - finding.at.line), default=finding)
        same[:] = [each for each in same if each is not found]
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
        self.fixed: list[Finding] = []

    def original(self, path: str) -> bytes:
        return self._disk.read_bytes(os.path.realpath(path))

    def _read(self, texts: Mapping[str, bytes], path: str) -> bytes:
        return texts.get(os.path.realpath(path)) or self.original(path)

    def check(self, texts: Mapping[str, bytes]) -> _State:
        """Check the jobs with `texts` in place of the files on disk."""
        workspace = self._checker.new_workspace()
        workspace.files = Files(lambda path: self._read(texts, path))
        workspace.files.python = self._disk.python
        setups = find_setups(self._paths, workspace)
        found = self._checker.run(setups, workspace)
        # A fix must not add an error, whether or not that rule is selected.
        rules = list(self._checker.all_rules.values())
        jobs = safety.CheckedSetups(
            safety.CheckedSetup(setup, run_rules([setup], rules)[0]) for setup in setups
        )
        return _State(texts, workspace.files, jobs, found)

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

    def _available(self, findings: list[Finding]) -> list[Finding]:
        """Return the findings whose fixes are allowed, in the order in which to apply them."""
        available = [f for f in findings if f.autofix]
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
        available = [f for f in self._available(state.result.findings) if f.autofix not in skipped]
        taken: set[object] = set()
        seen: set[safety.FixKey] = set()
        for autofix, finding in zip(map(_autofix, available), available, strict=True):
            if (key := safety.fix_key(autofix)) in seen:
                continue
            seen.add(key)
            claims = state.claims(autofix)
            is_same_kind = safety.is_repair(autofix) == safety.is_repair(_autofix(available[0]))
            if is_same_kind and claims.isdisjoint(taken):
                yield finding
            taken |= claims

    def _apply_batch(
        self, state: _State, batch: list[Finding], reasons: dict[Autofix, str]
    ) -> _State:
        """Apply or skip at least one fix of a batch. Any that is left waits for the next batch."""
        while True:
            try:
                return self._try(state, batch, reasons)
            except _NotSeparableError:
                batch = [each for each in batch if each.autofix not in reasons]
                batch = batch[: (len(batch) + 1) // 2]

    def _try(self, start: _State, batch: list[Finding], reasons: dict[Autofix, str]) -> _State:
        """Try all fixes side by side, so that the number of checks does not grow with the batch.

        After each check, a fix is skipped, is given a follow-up fix, or needs nothing more.
        """
        trials = []
        for finding in batch:
            try:
                self._extend(trial := _Trial(finding), finding, start)
                trials.append(trial)
            except CannotFix as reason:
                reasons[_autofix(finding)] = str(reason)
        while trials:
            state = self._check_trials(start, trials)
            if state is None:
                lost = "after the fix, zdoctor would no longer recognise the file"
                reasons[_autofix(trials[0].finding)] = lost
                break
            kept = []
            for trial, blocking in _blocking_by_trial(start, state, trials).items():
                try:
                    self._judge(trial, blocking, start, state)
                    kept.append(trial)
                except CannotFix as refusal:
                    reasons[_autofix(trial.finding)] = str(refusal)
            # A follow-up fix may have reached into the file or the job of another trial.
            claims = [claim for trial in trials for claim in trial.claims]
            if len(set(claims)) < len(claims):
                raise _NotSeparableError
            if kept == trials and not any(trial.unchecked for trial in trials):
                self.fixed += [finding for trial in trials for finding in trial.fixed]
                return state
            trials = kept
        return start

    def _check_trials(self, start: _State, trials: list[_Trial]) -> _State | None:
        """Return None if the only trial leaves nothing to check."""
        edited = {path: text for trial in trials for path, text in trial.texts.items()}
        try:
            return self.check({**start.texts, **edited})
        except UsageError:
            if len(trials) > 1:
                raise _NotSeparableError from None
            return None

    def _judge(self, trial: _Trial, blocking: list[Finding], start: _State, state: _State) -> None:
        """Accept the trial as it is in `state`, add a follow-up fix, or raise `CannotFix`."""
        first = trial.finding
        if trial.unchecked:
            (autofix, before), trial.unchecked = trial.unchecked, None
            if reason := safety.harm_to_other_jobs(before.jobs, state.jobs, autofix):
                raise CannotFix(reason)
        if not blocking:
            if reason := safety.why_untrainable(start.jobs, state.jobs, _autofix(first)):
                raise CannotFix(reason)
            return
        # A finding that is silenced or not selected is not in the result, and so is not fixed.
        fixes = (safety.fix_key(each.autofix) for each in blocking if each.autofix)
        offered = [f for key in fixes for f in state.findings_by_fix.get(key, ())]
        follow_up = next(iter(self._available(offered)), None)
        if follow_up and follow_up[:4] != first[:4] and trial.edits <= _MAX_FOLLOW_UPS:
            self._extend(trial, follow_up, state)
        elif blocking[0][:4] == first[:4]:
            raise CannotFix("the finding would remain after the fix")
        else:
            new = blocking[0]
            raise CannotFix(f"the fix would lead to a new {new.severity}: {new.rule}")

    def _extend(self, trial: _Trial, finding: Finding, state: _State) -> None:
        """Add the fix of one of `state`'s findings to a trial, or raise `CannotFix`."""
        autofix = _autofix(finding)
        own = safety.interpolated_names(map(state.files.display_text, autofix.paths))
        if reason := safety.why_key_is_needed(
            state.jobs, autofix, [own, state.hydra_interpolations]
        ):
            raise CannotFix(reason)
        if not self._unsafe and (reason := safety.why_unsafe(state.jobs, autofix)):
            raise CannotFix(reason)
        for path in autofix.paths:
            if self._write:
                disk.require_writable(os.path.realpath(path))
            edits = [edit for edit in autofix.edits if edit.at and edit.at.path == path]
            text = apply_edits(path, self._read(state.texts, path), edits)
            trial.texts[os.path.realpath(path)] = text
        trial.claims |= state.claims(autofix)
        trial.fixed += state.findings_by_fix[safety.fix_key(autofix)]
        trial.edits, trial.unchecked = trial.edits + 1, (autofix, state)


def _blocking_by_trial(
    start: _State, state: _State, trials: list[_Trial]
) -> dict[_Trial, list[Finding]]:
    """Return the findings that each trial introduces or fails to resolve."""
    owners = {claim: trial for trial in trials for claim in trial.claims}
    found: dict[_Trial, list[Finding]] = {trial: [] for trial in trials}
    autofixes = [_autofix(trial.finding) for trial in trials]
    for job, finding in safety.blocking_findings(start.jobs, state.jobs, autofixes):
        owner = owners.get(job) or owners.get(os.path.realpath(finding.at.path))
        if owner is None and len(trials) > 1:
            raise _NotSeparableError
        found[owner or trials[0]].append(finding)
    return found


def _autofix(finding: Finding) -> Autofix:
    assert finding.autofix is not None
    return finding.autofix
