"""Compares jobs before and after fixes, to find reasons why a fix must be skipped."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from zdoctor.model.autofix import Autofix, Edit
from zdoctor.model.effective import describe
from zdoctor.model.findings import Finding
from zdoctor.model.settings import Section, Settings
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Value, known_or


class CheckedSetup:
    """A setup and the findings of every rule on it, including rules that are not selected."""

    def __init__(self, setup: Setup, findings: list[Finding]) -> None:
        self.setup, self.findings = setup, findings

    @cached_property
    def files(self) -> set[str]:
        """The real paths of the files that this job is known to take settings from."""
        locations = [self.setup.at, *(finding.at for finding in self.findings)]
        for settings in self._layers:
            locations += [settings.at, *(getattr(v, "at", None) for v in settings.values.values())]
            locations += [getattr(value, "origin", None) for value in settings.values.values()]
        return real_paths({at.path for at in locations if at})

    @property
    def _layers(self) -> list[Settings]:
        setup = self.setup
        layers = [setup.deepspeed, setup.arguments, setup.strategy_arguments, setup.accelerate]
        return [*layers, setup.fsdp, *([setup.launcher.options] if setup.launcher else [])]

    @property
    def name(self) -> str:
        """The phrase that identifies this job in a message."""
        at = self.setup.launcher.at if self.setup.launcher else None
        return f"the job at {at.path}:{at.line}" if at else f"the job in {self._entry_path}"

    @property
    def _entry_path(self) -> str:
        return self.setup.at.path if self.setup.at else ""

    @property
    def identity(self) -> tuple[object, ...]:
        """A key that matches this job across edits. It omits line numbers, which edits shift."""
        launcher = self.setup.launcher
        return self.setup.framework, self._entry_path, launcher and launcher.at and launcher.at.path

    def training_values(self, every_key: bool) -> object:
        """Return the effective settings for comparison, and with `every_key`, all config keys."""
        layers = [describe(self.setup).values] if self.setup.at else []
        if known_or(self.setup.offloads_optimizer, True):
            layers.append({"swaps the optimizer": self.setup.demands_cpu_optimizer})
        layers += [settings.values for settings in self._layers] if every_key else []
        return [_without_locations(layer) for layer in layers]


CheckedSetups = Mapping[tuple[object, ...], CheckedSetup]


def by_identity(jobs: Iterable[CheckedSetup]) -> CheckedSetups:
    """Index the jobs by identity, and number those that share one."""
    seen: Counter[object] = Counter()
    result = {}
    for job in jobs:
        result[(*job.identity, seen[job.identity])] = job
        seen[job.identity] += 1
    return result


def real_paths(paths: Iterable[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths}


def is_repair(autofix: Autofix) -> bool:
    """Return whether the fix corrects the syntax of a file that cannot be parsed."""
    return autofix.edits[0].action == "repair"


def resolved_by(autofixes: list[Autofix], findings: list[Finding]) -> list[Finding]:
    """Return the findings whose fix is one of `autofixes`, even if reached through a symlink."""
    return [
        f
        for f in findings
        if f.autofix and any(_is_same_fix(f.autofix, autofix) for autofix in autofixes)
    ]


def _is_same_fix(one: Autofix, other: Autofix) -> bool:
    if one.description != other.description:
        return one.edits == other.edits
    return [*map(_with_real_path, one.edits)] == [*map(_with_real_path, other.edits)]


def _with_real_path(edit: Edit) -> Edit:
    return edit._replace(at=edit.at and edit.at._replace(path=os.path.realpath(edit.at.path)))


def requests_fix(job: CheckedSetup, autofix: Autofix) -> bool:
    """Return whether one of the job's findings has this fix."""
    return bool(resolved_by([autofix], job.findings))


def why_unsafe(jobs: CheckedSetups, autofix: Autofix) -> str | None:
    """Return a reason if the fix is unsafe for any job. It can be safe for one and not another."""
    for job in jobs.values():
        if any(
            each.autofix and not each.autofix.is_safe
            for each in resolved_by([autofix], job.findings)
        ):
            return f"the fix is unsafe for {job.name}, so it needs --unsafe-fixes"
    return None


def affected_jobs(jobs: CheckedSetups, autofix: Autofix) -> set[tuple[object, ...]]:
    """Return the keys of the jobs that read a file which the fix edits, or that request it."""
    paths = real_paths(autofix.paths)
    return {key for key, job in jobs.items() if paths & job.files or requests_fix(job, autofix)}


def why_key_is_needed(jobs: CheckedSetups, autofix: Autofix, configs: Iterable[str]) -> str | None:
    """Return a reason if a script, or an interpolation in `configs`, reads a key being removed."""
    gone = (e.key.rpartition(".")[2] for e in autofix.edits if e.action in ("remove", "move"))
    texts, users = list(configs), [jobs[key].setup for key in affected_jobs(jobs, autofix)]
    for name in gone:
        key = re.escape(name)
        holder = r"(?i)(cfg|conf|args|hparams)[\w.\[\]'\"]{0,80}"
        lookup = rf"""{holder}(\.{key}\b|(\[|\.(get|pop)\()["']{key}["'])"""
        if any(setup.mentions(lookup) for setup in users):
            return f"the script reads {name}, which the fix would move or remove"
        if any(re.search(rf"\$\{{[\w.:]{{0,200}}\b{key}\b", text) for text in texts):
            return f"a ${{...}} interpolation reads {name}, which the fix would move or remove"
    return None


def harm_to_other_jobs(
    before: CheckedSetups, after: CheckedSetups, autofixes: list[Autofix]
) -> str | None:
    """Return a reason to reject the fixes if they change another job that shares the file."""
    for autofix in autofixes:
        users = [
            (before[key], after.get(key)) for key in sorted(affected_jobs(before, autofix), key=str)
        ]
        # A finding about the file itself belongs to no job, and applies to every job that reads the
        # file.
        is_file_level = not any(job.setup.at for job, _ in users if requests_fix(job, autofix))
        for job, later in users:
            if is_repair(autofix):
                was = _without_locations(job.setup.deepspeed.values).items()
                is_acceptable = (
                    later is None or was <= _without_locations(later.setup.deepspeed.values).items()
                )
            elif later is None:
                return f"after the fix, zdoctor would no longer recognise {job.name}"
            else:
                may_change = is_file_level or requests_fix(job, autofix) or not job.setup.at
                is_acceptable = may_change or _is_unchanged(job, later, autofix)
            if not is_acceptable:
                return f"{job.name} uses the same file, and the fix would change that job too"
    return None


def _is_unchanged(job: CheckedSetup, later: CheckedSetup, autofix: Autofix) -> bool:
    """Return whether the job has the same settings, errors and warnings after the fix."""
    is_same = job.training_values(not autofix.is_safe) == later.training_values(not autofix.is_safe)
    # A finding that disappears also counts as a change: that job needed a different fix, and the
    # user would no longer be told.
    changed = [*_added(job, later, []), *_added(later, job, [])]
    return is_same and all(each.severity == "note" for each in changed)


def _without_locations(values: Mapping[str, Value[object]]) -> dict[str, object]:
    """Strip the locations from values, so that edits which shift lines compare as equal."""
    return {
        key: value.value if isinstance(value, Known) else type(value)
        for key, value in values.items()
        if not (isinstance(value, Known) and isinstance(value.value, Section))
    }


def blocking_findings(
    before: CheckedSetups, after: CheckedSetups, autofixes: list[Autofix]
) -> list[Finding]:
    """Return the findings that the fixes introduce or fail to resolve.

    A fix that resolves an error may introduce a warning.
    """
    found: list[Finding] = []
    for key, job in before.items():
        resolved = resolved_by(autofixes, job.findings)
        later = after.get(key, CheckedSetup(job.setup, []))
        if any(map(is_repair, autofixes)):
            # Any other finding that appears once the file can be parsed was already there.
            found += [f for f in later.findings if _fingerprint(f) in map(_fingerprint, resolved)]
            continue
        allows_warnings = any(each.severity == "error" for each in resolved) or not resolved
        blocking = ("error",) if allows_warnings else ("error", "warning")
        stays = set(map(_fingerprint, resolved))
        found += [
            f
            for f in _added(job, later, resolved)
            if f.severity in blocking or _fingerprint(f) in stays
        ]
    return found


def _fingerprint(finding: Finding) -> tuple[str, ...]:
    """Identify a finding without its line number, which edits shift."""
    return finding.rule, finding.severity, finding.at.path, finding.message


def _added(job: CheckedSetup, later: CheckedSetup, fixed: list[Finding]) -> Iterator[Finding]:
    """Yield the findings that are new in `later`, not counting those whose message just changed."""
    was = Counter(map(_fingerprint, job.findings)) - Counter(map(_fingerprint, fixed))
    reworded = Counter(s[:3] for s in (was - Counter(map(_fingerprint, later.findings))).elements())
    for finding in later.findings:
        fingerprint = _fingerprint(finding)
        if was[fingerprint]:
            was[fingerprint] -= 1
        elif reworded[fingerprint[:3]]:
            reworded[fingerprint[:3]] -= 1
        else:
            yield finding
