"""Compares jobs before and after fixes, to find reasons why a fix must be skipped."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from zdoctor.model.autofix import Autofix, Edit
from zdoctor.model.effective import likely_values
from zdoctor.model.findings import Finding
from zdoctor.model.ranges import is_usable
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

    @cached_property
    def effective(self) -> dict[str, Value[object]]:
        return likely_values(self.setup)

    def training_values(self, every_key: bool) -> object:
        """Return the effective settings for comparison, and with `every_key`, all config keys."""
        layers = [self.effective] if self.setup.at else []
        if known_or(self.setup.offloads_optimizer, True):
            layers.append({"swaps the optimizer": self.setup.demands_cpu_optimizer})
        layers += [settings.values for settings in self._layers] if every_key else []
        return [_without_locations(layer) for layer in layers]


JobKey = tuple[object, ...]
# Identifies a fix by its edits, even if a symbolic link gives its file a second name.
FixKey = tuple[Edit, ...]


class CheckedSetups:
    """The jobs of one check, indexed so that judging a fix looks only at the jobs it concerns."""

    def __init__(self, jobs: Iterable[CheckedSetup]) -> None:
        self.by_key: dict[JobKey, CheckedSetup] = {}
        self._readers: dict[str, list[JobKey]] = {}
        self._requests: dict[FixKey, dict[JobKey, list[Autofix]]] = {}
        seen: Counter[object] = Counter()
        for job in jobs:
            # Jobs that share an identity are numbered.
            key = (*job.identity, seen[job.identity])
            seen[job.identity] += 1
            self.by_key[key] = job
            for path in job.files:
                self._readers.setdefault(path, []).append(key)
            for autofix in filter(None, (finding.autofix for finding in job.findings)):
                self._requests.setdefault(fix_key(autofix), {}).setdefault(key, []).append(autofix)

    def requesting(self, autofix: Autofix) -> Mapping[JobKey, list[Autofix]]:
        """Return the jobs that have a finding with this fix, each with its own form of the fix."""
        return self._requests.get(fix_key(autofix), {})

    def affected_by(self, autofix: Autofix) -> dict[JobKey, CheckedSetup]:
        """Return the jobs that read a file which the fix edits, or that request it."""
        readers = (key for path in real_paths(autofix.paths) for key in self._readers.get(path, ()))
        keys = sorted({*readers, *self.requesting(autofix)}, key=str)
        return {key: self.by_key[key] for key in keys}


def real_paths(paths: Iterable[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths}


def is_repair(autofix: Autofix) -> bool:
    """Return whether the fix corrects the syntax of a file that cannot be parsed."""
    return autofix.edits[0].action == "repair"


def fix_key(autofix: Autofix) -> FixKey:
    return tuple(
        edit._replace(at=edit.at and edit.at._replace(path=os.path.realpath(edit.at.path)))
        for edit in autofix.edits
    )


def resolved_by(fixes: Container[FixKey], findings: list[Finding]) -> list[Finding]:
    """Return the findings whose fix is one of `fixes`."""
    return [each for each in findings if each.autofix and fix_key(each.autofix) in fixes]


def why_unsafe(jobs: CheckedSetups, autofix: Autofix) -> str | None:
    """Return a reason if the fix is unsafe for any job. It can be safe for one and not another."""
    for key, requests in jobs.requesting(autofix).items():
        if not all(each.is_safe for each in requests):
            return f"the fix is unsafe for {jobs.by_key[key].name}, so it needs --unsafe-fixes"
    return None


def interpolated_names(texts: Iterable[str]) -> set[str]:
    """Return every part of the keys that the `${...}` interpolations in `texts` name."""
    keys = (key for text in texts for key in re.findall(r"\$\{([\w.:]{1,200})", text))
    return {name for key in keys for name in re.split("[.:]", key)}


def why_key_is_needed(
    jobs: CheckedSetups, autofix: Autofix, interpolated: Sequence[Container[str]]
) -> str | None:
    """Return a reason if a script or an interpolation reads a key that the fix takes away."""
    users = [job.setup for job in jobs.affected_by(autofix).values()]
    for edit in (each for each in autofix.edits if each.action in ("remove", "move")):
        name = edit.key.rpartition(".")[2]
        if any(setup.code.reads(name, edit.at) for setup in users):
            return f"the script reads {name}, which the fix would move or remove"
        if any(name in names for names in interpolated):
            return f"a ${{...}} interpolation reads {name}, which the fix would move or remove"
    return None


def harm_to_other_jobs(before: CheckedSetups, after: CheckedSetups, autofix: Autofix) -> str | None:
    """Return a reason to reject the fix if it changes another job that shares the file."""
    requests = before.requesting(autofix)
    # A finding about the file itself belongs to no job, and applies to every job that reads the
    # file.
    is_file_level = not any(before.by_key[key].setup.at for key in requests)
    for key, job in before.affected_by(autofix).items():
        later = after.by_key.get(key)
        if is_repair(autofix):
            was = _without_locations(job.setup.deepspeed.values).items()
            is_acceptable = (
                later is None or was <= _without_locations(later.setup.deepspeed.values).items()
            )
        elif later is None:
            return f"after the fix, zdoctor would no longer recognise {job.name}"
        else:
            may_change = is_file_level or key in requests or not job.setup.at
            is_acceptable = may_change or _is_unchanged(job, later, autofix)
        if not is_acceptable:
            return f"{job.name} uses the same file, and the fix would change that job too"
    return None


def why_untrainable(before: CheckedSetups, after: CheckedSetups, autofix: Autofix) -> str | None:
    """Return a reason if the fix lets a value take effect with which a job cannot train.

    That value need not be one that the fix writes. Removing a scheduler, for example, uncovers the
    optimizer's learning rate, which may be a placeholder.
    """
    if is_repair(autofix):
        return None
    for key, job in before.affected_by(autofix).items():
        if not (job.setup.at and (later := after.by_key.get(key))):
            continue
        for name, value in later.effective.items():
            was = known_or(job.effective[name], None)
            if isinstance(value, Known) and value.value != was and not is_usable(name, value.value):
                return f"after the fix, the {name.replace('_', ' ')} would be {value.value:g}"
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
) -> Iterator[tuple[JobKey, Finding]]:
    """Yield the findings that the fixes introduce or fail to resolve, each with its job.

    A fix that resolves an error may introduce a warning.
    """
    fixes, repairs = set(map(fix_key, autofixes)), any(map(is_repair, autofixes))
    for key, job in before.by_key.items():
        resolved = resolved_by(fixes, job.findings)
        later, stays = after.by_key.get(key), set(map(_fingerprint, resolved))
        if later is None:
            continue
        if repairs:
            # Any other finding that appears once the file can be parsed was already there.
            yield from ((key, f) for f in later.findings if _fingerprint(f) in stays)
            continue
        allows_warnings = any(each.severity == "error" for each in resolved) or not resolved
        blocking = ("error",) if allows_warnings else ("error", "warning")
        for finding in _added(job, later, resolved):
            if finding.severity in blocking or _fingerprint(finding) in stays:
                yield key, finding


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
