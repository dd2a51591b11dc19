"""JUnit XML, as GitLab and Jenkins read it. Nothing unchecked is shown as a passed test."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from zdoctor.model.findings import FAIL_ON, CheckResult, Finding
from zdoctor.reports import items
from zdoctor.reports.terminal import folded, printable

if TYPE_CHECKING:
    from zdoctor.model.estimate import EstimateResult
    from zdoctor.model.probe import ProbeResult
    from zdoctor.model.rehearsal import RehearsalResult

_OUTCOMES = {"fail": "failure", "unknown": "error", "skipped": "skipped"}
_PHASE_OUTCOMES = {"fail": "failed", "unknown": "not reached"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_check(result: CheckResult, fail_on: str) -> str:
    suite = Element("testsuite", name="zdoctor")
    for finding in result.findings:
        _finding(suite, finding, finding.severity in FAIL_ON[fail_on])
    named = {each.at.path for each in result.findings} | dict(result.unchecked).keys()
    for path in result.files:
        if path not in named:
            _case(suite, path, "no findings", file=path)
    for rule, needs in result.undecided:
        _outcome(_case(suite, "undecided", rule), "skipped", f"needs {needs}")
    for path, reason in result.unchecked:
        _outcome(_case(suite, path, "not checked", file=path), "skipped", reason)
    if result.unchecked:
        found = items.from_check(result)
        SubElement(suite, "system-out").text = _text([found.verdict, *found.not_checked])
    return _document([suite])


def render_probe(result: ProbeResult) -> str:
    suites = []
    durations = [0.0, *(run.duration_s for run in result.runs)]
    for (name, checks), duration_s in zip(items.groups(result), durations, strict=True):
        suites.append(Element("testsuite", name=printable(name), time=f"{duration_s:.3f}"))
        for check in checks:
            case = _case(suites[-1], f"zdoctor probe {name}", check.name)
            _outcome(case, _OUTCOMES.get(check.status), items.detail(check))
    found = items.from_probe(result)
    if result.status == "unknown" and all(suite.find("*/error") is None for suite in suites):
        _outcome(_case(suites[0], "zdoctor probe the job", "ran"), "error", found.verdict)
    for finding in result.findings:
        _finding(suites[0], finding, finding.severity == "error")
    SubElement(suites[0], "system-out").text = _text([found.verdict, *found.context, *found.notes])
    return _document(suites)


def render_rehearsal(result: RehearsalResult) -> str:
    """Write a case for each phase. Some case fails or errs exactly if the exit code is not 0."""
    found, group = items.from_rehearsal(result), "zdoctor rehearse"
    name = printable(f"{group} {result.entry}")
    suite = Element("testsuite", name=name, time=f"{result.seconds:.3f}")
    for phase, status, detail in result.phases:
        # A phase that neither passed nor decided the status is shown as skipped, with the reason.
        tag = _OUTCOMES[status] if status == result.status != "pass" else "skipped"
        words = (_PHASE_OUTCOMES.get(status), folded(detail))
        message = ": ".join(filter(None, words))
        _outcome(_case(suite, group, phase), None if status == "pass" else tag, message)
    for obstacle in found.obstacles:
        lines = items.obstacle_lines(obstacle)
        _outcome(_case(suite, group, "could not rehearse"), "error", lines[0], lines)
    for finding in found.findings:
        _finding(suite, finding, finding.severity in FAIL_ON[result.fail_on])
    SubElement(suite, "system-out").text = _text([found.verdict, *found.notes, *found.not_checked])
    return _document([suite])


def render_estimate(result: EstimateResult) -> str:
    """Write a case each for the GPU, the host and the disk. One that was not judged is skipped."""
    found, suite = items.from_estimate(result), Element("testsuite", name="zdoctor estimate")
    advice = [f"help: {finding.fix}" for finding in found.findings]
    for name in ("gpu", "host", "checkpoint"):
        verdict = getattr(result, name).verdict
        tag = {"too-big": "failure", "unknown": "skipped"}.get(verdict)
        lines = [found.verdict, *advice] if tag == "failure" else [verdict]
        _outcome(_case(suite, "zdoctor estimate", name), tag, verdict, lines)
    lines = [found.verdict, *found.context, *found.notes, *found.not_checked]
    SubElement(suite, "system-out").text = _text(lines)
    return _document([suite])


def _finding(suite: Element, finding: Finding, fails: bool) -> None:
    at = finding.at
    case = _case(suite, at.path, f"{finding.rule} at line {at.line}", file=at.path)
    lines = [f"{at}: {finding.severity}[{finding.rule}]", *items.finding_lines(finding)]
    _outcome(case, "failure" if fails else None, finding.message, lines)


def _case(suite: Element, group: str, name: str, **more: str) -> Element:
    # GitLab shows only the first of two cases with one name.
    group, name = printable(group), printable(name)
    same_name = sum(
        c.get("classname") == group and c.get("name", "").startswith(name) for c in suite
    )
    attributes = {"classname": group, "name": name + f" ({same_name + 1})" * (same_name > 0)}
    return SubElement(suite, "testcase", attributes | {k: printable(v) for k, v in more.items()})


def _outcome(case: Element, tag: str | None, message: str, lines: Iterable[str] = ()) -> None:
    attributes = {"message": printable(message)} if tag else {}
    SubElement(case, tag or "system-out", attributes).text = _text(lines or [message])


def _text(lines: Iterable[str]) -> str:
    """Join lines as printable text, since XML 1.0 cannot hold control characters at all."""
    return "\n".join(map(printable, lines))


def _document(suites: list[Element]) -> str:
    root = Element("testsuites", name="zdoctor")
    root.extend(suites)
    for holder in (root, *suites):
        for count, tag in {"tests": "testcase", **_COUNTS}.items():
            holder.set(count, str(len(holder.findall(f".//{tag}"))))
    ElementTree.indent(root)
    # ASCII output matches the declared encoding whatever the encoding of stdout is.
    body = ElementTree.tostring(root, "us-ascii").decode()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'
