"""Compares the jobs before and after some fixes, to tell whether one of them does harm."""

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


CheckedSetups = Mapping[tuple[object, ...], CheckedSetup]


def by_identity(jobs: Iterable[CheckedSetup]) -> CheckedSetups:
    seen: Counter[object] = Counter()
    result = {}
    for job in jobs:
        result[(*job.identity, seen[job.identity])] = job
        seen[job.identity] += 1
    return result


def real_paths(paths: Iterable[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths}


def is_repair(autofix: Autofix) -> bool:
    return autofix.edits[0].action == "repair"


def ended_by(autofixes: list[Autofix], findings: list[Finding]) -> list[Finding]:
    """Those that ask for the same edits, by whichever link they reach the file."""
    return [
        f
        for f in findings
        if f.autofix and any(_is_alike(f.autofix, autofix) for autofix in autofixes)
    ]


def _is_alike(one: Autofix, other: Autofix) -> bool:
    if one.description != other.description:
        return one.edits == other.edits
    return [*map(_through_links, one.edits)] == [*map(_through_links, other.edits)]


def _through_links(edit: Edit) -> Edit:
    return edit._replace(at=edit.at and edit.at._replace(path=os.path.realpath(edit.at.path)))


def asks_for(job: CheckedSetup, autofix: Autofix) -> bool:
    return bool(ended_by([autofix], job.findings))


def unsafe_for(jobs: CheckedSetups, autofix: Autofix) -> str | None:
    """The same edit can leave one job as it is stated, and change another."""
    for job in jobs.values():
        if any(
            each.autofix and not each.autofix.is_safe for each in ended_by([autofix], job.findings)
        ):
            return f"for {job.name} it takes --unsafe-fixes"
    return None


def concerned(jobs: CheckedSetups, autofix: Autofix) -> set[tuple[object, ...]]:
    paths = real_paths(autofix.paths)
    return {key for key, job in jobs.items() if paths & job.files or asks_for(job, autofix)}


def still_needed(jobs: CheckedSetups, autofix: Autofix, configs: Iterable[str]) -> str | None:
    """Why a key may not go: the code looks it up, or one of the texts in `configs` does."""
    gone = (e.key.rpartition(".")[2] for e in autofix.edits if e.action in ("remove", "move"))
    texts, users = list(configs), [jobs[key].setup for key in concerned(jobs, autofix)]
    for name in gone:
        key = re.escape(name)
        holder = r"(?i)(cfg|conf|args|hparams)[\w.\[\]'\"]{0,80}"
        lookup = rf"""{holder}(\.{key}\b|(\[|\.(get|pop)\()["']{key}["'])"""
        if any(setup.mentions(lookup) for setup in users):
            return f"the script looks up {name}"
        if any(re.search(rf"\$\{{[\w.:]{{0,200}}\b{key}\b", text) for text in texts):
            return f"a ${{...}} refers to {name}"
    return None


def cost_to_others(
    before: CheckedSetups, after: CheckedSetups, autofixes: list[Autofix]
) -> str | None:
    """Why the fixes may not stand, if a job that did not ask for one trains otherwise by it."""
    for autofix in autofixes:
        users = [
            (before[key], after.get(key)) for key in sorted(concerned(before, autofix), key=str)
        ]
        # A fault of the file itself is filed under no job, and is one for all that read it.
        is_files_own = not any(job.setup.at for job, _ in users if asks_for(job, autofix))
        for job, later in users:
            if is_repair(autofix):
                was = _bare(job.setup.deepspeed.values).items()
                is_kept = later is None or was <= _bare(later.setup.deepspeed.values).items()
            elif later is None:
                return f"{job.name} would no longer be recognised"
            else:
                is_free = is_files_own or asks_for(job, autofix) or not job.setup.at
                is_kept = is_free or _is_same(job, later, autofix)
            if not is_kept:
                return f"{job.name} uses the same file, and would change"
    return None


def _is_same(job: CheckedSetup, later: CheckedSetup, autofix: Autofix) -> bool:
    is_same = job.outcome(not autofix.is_safe) == later.outcome(not autofix.is_safe)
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


def left_over(
    before: CheckedSetups, after: CheckedSetups, autofixes: list[Autofix]
) -> list[Finding]:
    """The findings that the fixes bring up or fail to end. An error may become a warning."""
    found: list[Finding] = []
    for key, job in before.items():
        own = ended_by(autofixes, job.findings)
        later = after.get(key, CheckedSetup(job.setup, []))
        if any(map(is_repair, autofixes)):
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


def _added(job: CheckedSetup, later: CheckedSetup, mended: list[Finding]) -> Iterator[Finding]:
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
