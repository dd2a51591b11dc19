"""Validate a call's keyword arguments against the names that the callee accepts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from zdoctor.frontends.versions import matches_facts
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import RemovedKey, Setup, UnknownKey
from zdoctor.parsers.tree import Map, may_be_unset


def check(
    given: Map,
    callee: str,
    package: str,
    valid: Iterable[str],
    removed: Mapping[str, tuple[str, str]],
    setup: Setup,
    workspace: Workspace,
    is_certain: bool = True,
) -> None:
    """Record in `setup` each keyword in `given` that is unknown or was removed from `package`.

    Pass `is_certain=False` if the real callee may be a subclass that accepts more keywords.
    """
    is_exact = matches_facts(package, workspace.version_of(package, given.at or setup.at))
    valid = tuple(valid)
    for key, entry in given.entries():
        if key in valid or may_be_unset(entry):
            continue
        if removal := removed.get(str(key)):
            setup.removed_keys.append(RemovedKey(str(key), entry.at, package, *removal))
        else:
            unknown_key = UnknownKey(str(key), entry.at, "", callee, "doubtful", valid)
            setup.stray_keys.append(
                unknown_key._replace(fate="refused") if is_exact and is_certain else unknown_key
            )
