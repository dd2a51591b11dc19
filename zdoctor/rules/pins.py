"""Folds the findings that only repeat one version conflict into one finding at the pin."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from zdoctor.frontends.versions import Versions
from zdoctor.model.findings import Finding
from zdoctor.model.versions import BrokenPin
from zdoctor.rules.base import Rule
from zdoctor.rules.builtin.versions import PinnedProject, installed_version_breaks_pin
from zdoctor.rules.runner import in_order, run_rules


def fold_into_pins(
    findings: list[Finding],
    rules: list[Rule],
    versions: Versions,
    is_silenced: Callable[[Finding], bool],
) -> list[Finding]:
    """Replace the findings that the pinned versions would not have by one finding for each pin.

    Nothing is folded into a finding that would not be shown, so silencing that one hides no fault.
    """
    if installed_version_breaks_pin not in rules:
        return findings
    caused: dict[BrokenPin, list[Finding]] = defaultdict(list)
    for finding in findings:
        if (pin := _cause(finding, versions)) and not is_silenced(finding):
            caused[pin].append(finding)
    folded: set[int] = set()
    added: list[Finding] = []
    for pin, faults in caused.items():
        [at_pin], _ = run_rules([PinnedProject(pin, faults)], [installed_version_breaks_pin])
        if not is_silenced(at_pin):
            folded.update(map(id, faults))
            added.append(at_pin)
    return in_order([*added, *(each for each in findings if id(each) not in folded)])


def _cause(finding: Finding, versions: Versions) -> BrokenPin | None:
    """Return the broken pin under which the finding's fault would not occur, if there is one."""
    affected = finding.affects
    if affected is None or not (pin := versions.broken_pin(affected.package, finding.at)):
        return None
    return None if pin.version and affected.includes(pin.version) else pin
