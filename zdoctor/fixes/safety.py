"""Compares the jobs before and after some fixes, to tell whether one of them does harm."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from zdoctor.model.autofix import Edit, Mend
from zdoctor.model.effective import describe
from zdoctor.model.findings import Finding
from zdoctor.model.settings import Section, Settings
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Value, known_or


class Job:
    """A setup, with what every rule finds in it."""

    def __init__(self, setup: Setup, findings: list[Finding]) -> None:
        self.setup, self.findings = setup, findings

    @cached_property
    def files(self) -> set[str]:
        """The real paths of those that it is seen to take a setting from."""
        places = [self.setup.at, *(finding.at for finding in self.findings)]
        for settings in self._layers:
            places += [settings.at, *(getattr(v, "at", None) for v in settings.values.values())]
            places += [getattr(value, "origin", None) for value in settings.values.values()]
        return real_paths({at.path for at in places if at})

    @property
    def _layers(self) -> list[Settings]:
        setup = self.setup
        own = [setup.deepspeed, setup.arguments, setup.strategy_arguments, setup.accelerate]
        return [*own, setup.fsdp, *([setup.launcher.options] if setup.launcher else [])]

    @property
    def name(self) -> str:
        at = self.setup.launcher.at if self.setup.launcher else None
        return f"the job at {at.path}:{at.line}" if at else f"the job in {self._home}"

    @property
    def _home(self) -> str:
        return self.setup.at.path if self.setup.at else ""

    @property
    def identity(self) -> tuple[object, ...]:
        """Without lines, which an edit shifts."""
        launcher = self.setup.launcher
        return self.setup.framework, self._home, launcher and launcher.at and launcher.at.path

    def outcome(self, in_full: bool) -> object:
        """What it trains with; `in_full`, down to every key."""
        layers = [describe(self.setup).values] if self.setup.at else []
        if known_or(self.setup.offloads_optimizer, True):
            layers.append({"swaps the optimizer": self.setup.demands_cpu_optimizer})
        layers += [settings.values for settings in self._layers] if in_full else []
        return [_bare(layer) for layer in layers]


Jobs = Mapping[tuple[object, ...], Job]


def by_identity(jobs: Iterable[Job]) -> Jobs:
    seen: Counter[object] = Counter()
    result = {}
    for job in jobs:
        result[(*job.identity, seen[job.identity])] = job
        seen[job.identity] += 1
    return result


def real_paths(paths: Iterable[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths}


def is_repair(mend: Mend) -> bool:
    return mend.edits[0].action == "repair"


def ended_by(mends: list[Mend], findings: list[Finding]) -> list[Finding]:
    """Those that ask for the same edits, by whichever link they reach the file."""
    return [f for f in findings if f.mend and any(_is_alike(f.mend, mend) for mend in mends)]


def _is_alike(one: Mend, other: Mend) -> bool:
    if one.description != other.description:
        return one.edits == other.edits
    return [*map(_through_links, one.edits)] == [*map(_through_links, other.edits)]


def _through_links(edit: Edit) -> Edit:
    return edit._replace(at=edit.at and edit.at._replace(path=os.path.realpath(edit.at.path)))


def asks_for(job: Job, mend: Mend) -> bool:
    return bool(ended_by([mend], job.findings))


def unsafe_for(jobs: Jobs, mend: Mend) -> str | None:
    """The same edit can leave one job as it is stated, and change another."""
    for job in jobs.values():
        if any(each.mend and not each.mend.is_safe for each in ended_by([mend], job.findings)):
            return f"for {job.name} it takes --unsafe-fixes"
    return None


def concerned(jobs: Jobs, mend: Mend) -> set[tuple[object, ...]]:
    paths = real_paths(mend.paths)
    return {key for key, job in jobs.items() if paths & job.files or asks_for(job, mend)}


def still_needed(jobs: Jobs, mend: Mend, configs: Iterable[str]) -> str | None:
    """Why a key may not go: the code looks it up, or one of the texts in `configs` does."""
    gone = (e.key.rpartition(".")[2] for e in mend.edits if e.action in ("remove", "move"))
    texts, users = list(configs), [jobs[key].setup for key in concerned(jobs, mend)]
    for name in gone:
        key = re.escape(name)
        holder = r"(?i)(cfg|conf|args|hparams)[\w.\[\]'\"]{0,80}"
        lookup = rf"""{holder}(\.{key}\b|(\[|\.(get|pop)\()["']{key}["'])"""
        if any(setup.mentions(lookup) for setup in users):
            return f"the script looks up {name}"
        if any(re.search(rf"\$\{{[\w.:]{{0,200}}\b{key}\b", text) for text in texts):
            return f"a ${{...}} refers to {name}"
    return None


def cost_to_others(before: Jobs, after: Jobs, mends: list[Mend]) -> str | None:
    """Why the fixes may not stand, if a job that did not ask for one trains otherwise by it."""
    for mend in mends:
        users = [(before[key], after.get(key)) for key in sorted(concerned(before, mend), key=str)]
        # A fault of the file itself is filed under no job, and is one for all that read it.
        is_files_own = not any(job.setup.at for job, _ in users if asks_for(job, mend))
        for job, later in users:
            if is_repair(mend):
                was = _bare(job.setup.deepspeed.values).items()
                is_kept = later is None or was <= _bare(later.setup.deepspeed.values).items()
            elif later is None:
                return f"{job.name} would no longer be recognised"
            else:
                is_free = is_files_own or asks_for(job, mend) or not job.setup.at
                is_kept = is_free or _is_same(job, later, mend)
            if not is_kept:
                return f"{job.name} uses the same file, and would change"
    return None


def _is_same(job: Job, later: Job, mend: Mend) -> bool:
    is_same = job.outcome(not mend.is_safe) == later.outcome(not mend.is_safe)
    # A finding that goes is a loss too: that job wanted another fix, and would no longer be told.
    changed = [*_added(job, later, []), *_added(later, job, [])]
    return is_same and all(each.severity == "note" for each in changed)


def _bare(values: Mapping[str, Value[object]]) -> dict[str, object]:
    """Without places. An unknown value stays unknown, whatever line it would take to tell."""
    return {
        key: value.value if isinstance(value, Known) else type(value)
        for key, value in values.items()
        if not (isinstance(value, Known) and isinstance(value.value, Section))
    }


def left_over(before: Jobs, after: Jobs, mends: list[Mend]) -> list[Finding]:
    """The findings that the fixes bring up or fail to end. An error may become a warning."""
    found: list[Finding] = []
    for key, job in before.items():
        own = ended_by(mends, job.findings)
        later = after.get(key, Job(job.setup, []))
        if any(map(is_repair, mends)):
            # Whatever else shows once a file can be read was there before.
            found += [f for f in later.findings if _sense(f) in map(_sense, own)]
            continue
        is_trade = any(each.severity == "error" for each in own) or not own
        bars = ("error",) if is_trade else ("error", "warning")
        stays = set(map(_sense, own))
        found += [f for f in _added(job, later, own) if f.severity in bars or _sense(f) in stays]
    return found


def _sense(finding: Finding) -> tuple[str, ...]:
    return finding.rule, finding.severity, finding.at.path, finding.message


def _added(job: Job, later: Job, mended: list[Finding]) -> Iterator[Finding]:
    """A finding whose message has changed with the values in it is not a new one."""
    was = Counter(map(_sense, job.findings)) - Counter(map(_sense, mended))
    reworded = Counter(s[:3] for s in (was - Counter(map(_sense, later.findings))).elements())
    for finding in later.findings:
        sense = _sense(finding)
        if was[sense]:
            was[sense] -= 1
        elif reworded[sense[:3]]:
            reworded[sense[:3]] -= 1
        else:
            yield finding
