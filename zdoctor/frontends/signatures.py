"""Validate keys, keyword arguments and flags against what the job's releases accept."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from zdoctor.facts import history, removals
from zdoctor.facts.history import Gap, Signature
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import RemovedKey, Setup, UnknownKey
from zdoctor.model.spelling import is_typo_of
from zdoctor.model.values import Location
from zdoctor.model.versions import KeyHistory
from zdoctor.parsers.tree import Map, may_be_unset

Fate = Literal["refused", "ignored", "doubtful"]
KeyFault = UnknownKey | RemovedKey


def find(
    dotted: str, workspace: Workspace, near: Location | None, method: str = ""
) -> Signature | None:
    """Return the signature of a framework's class, method or function in the job's releases."""
    return history.signature(dotted, lambda name: workspace.version_of(name, near).version, method)


def defaults(dotted: str, workspace: Workspace, near: Location | None) -> dict[str, Any] | None:
    """Return the default of each argument of a class or function in the job's releases."""
    signature = find(dotted, workspace, near)
    return signature.defaults if signature else None


class Consumer(NamedTuple):
    """Whatever reads a set of keys, and what it does with a key that it does not know."""

    name: str
    valid: Sequence[str]
    # The tables of `history` that its keys come from, with the job's version of each.
    tables: Sequence[tuple[str, str]]
    fate: Fate = "refused"
    # True if other code may read the other keys, so that only clear mistakes can be reported.
    shares_keys: bool = False
    # The version that began to reject other keys, if earlier ones dropped them silently.
    strict_since: str | None = None

    def check(self, given: Map, setup: Setup, workspace: Workspace) -> None:
        """Record the `faults` of `given` in `setup`."""
        add_faults(self.faults(given, workspace), setup)

    def record(
        self, key: UnknownKey, setup: Setup, workspace: Workspace, known_as: str = ""
    ) -> None:
        """Record the `fault` of one key in `setup`, if it has one."""
        add_faults([self.fault(key, workspace, known_as)], setup)

    def faults(self, given: Map, workspace: Workspace) -> Iterator[KeyFault]:
        """Yield each key of `given` that is unknown, too new or removed."""
        present = tuple(str(key) for key, _ in given.entries())
        for key, entry in given.entries():
            if key not in self.valid and not may_be_unset(entry):
                unknown = UnknownKey(str(key), entry.at, "", self.name, self.fate, (), present)
                if fault := self.fault(unknown, workspace):
                    yield fault

    def fault(self, key: UnknownKey, workspace: Workspace, known_as: str = "") -> KeyFault | None:
        """Judge one key that is not valid. `known_as` is its name in the tables, if another."""
        name, tables = known_as or key.name, [*self.tables]
        # A subclass may restate an argument for a while, so the base class's history comes first.
        gap = next(filter(None, (history.gap(t, name, v) for t, v in tables[::-1])), None)
        versions = [(history.package_of(table), version) for table, version in tables]
        outside = [each for each in versions if history.is_newer(*each) or history.is_older(*each)]
        package = gap.package if gap else next(iter(outside or versions), ("",))[0]
        key = key._replace(valid=key.valid or tuple(self.valid))
        if package:
            release = workspace.version_of(package, key.at)
            is_newer = history.is_newer(package, release.version)
            past = KeyHistory(package, release.version, release.source == "assumed")
            key = key._replace(
                history=past._replace(is_newer=is_newer, rejected_since=self.strict_since)
            )
        if gap and key.history:
            return self._dated(key, key.history, name, gap)
        if not self.shares_keys and not any(history.is_older(*each) for each in outside):
            is_doubtful = outside and key.fate == "refused"
            return key._replace(fate="doubtful") if is_doubtful else key
        is_typo = any(is_typo_of(key.name, each) for each in key.valid if each not in key.siblings)
        return key if is_typo else None

    def _dated(self, key: UnknownKey, past: KeyHistory, name: str, gap: Gap) -> KeyFault:
        if gap.removed_in:
            past = past._replace(is_ignored=key.fate == "ignored")
            advice, is_certain = self._advice(name, gap, past), key.fate != "doubtful"
            return RemovedKey(name, key.at, gap.package, gap.removed_in, advice, is_certain, past)
        renamed = removals.RENAMED.get(gap.package, {}).items()
        earlier = next((old for old, new in renamed if new == name and old in key.valid), None)
        past = past._replace(added_in=gap.added_in)
        return key._replace(history=past, meant=earlier, belongs_in=None)

    def _advice(self, name: str, gap: Gap, past: KeyHistory) -> str:
        successor = removals.RENAMED.get(gap.package, {}).get(name)
        # TRL has moved most arguments of its trainers to their configs.
        config = self.tables[0][0].replace("Trainer", "Config")
        if gap.package == "trl" and config != self.tables[0][0]:
            accepted = history.arguments(config, past.version) or {}
            if moved := next((each for each in (name, successor) if each in accepted), None):
                return f"pass {moved} to {config.rpartition('.')[2]}"
        return removals.advice(name, gap, self.valid)


def add_faults(faults: Iterable[KeyFault | None], setup: Setup) -> None:
    for fault in faults:
        if isinstance(fault, RemovedKey):
            setup.removed_keys.append(fault)
        elif fault:
            setup.stray_keys.append(fault)


def consumer_of(
    name: str, signatures: Iterable[Signature], own_keys: Iterable[str] = (), fate: Fate = "refused"
) -> Consumer:
    """Return a consumer that accepts `own_keys` and the arguments of all these signatures."""
    listed = list(signatures)
    valid = [*own_keys, *(key for signature in listed for key in signature.defaults)]
    tables = [table for signature in listed for table in signature.tables]
    rests = {signature.rest for signature in listed}
    if history.IGNORED in rests:
        fate = "ignored"
    if history.ANY in rests:
        return Consumer(name, valid, (), "doubtful", shares_keys=True)
    return Consumer(name, valid, tables, fate)
