"""Renders a report in the format of a given name. Each format is imported on first use."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult
from zdoctor.reports.color import Paint, plain

if TYPE_CHECKING:
    from zdoctor.model.estimate import EstimateResult
    from zdoctor.model.probe import ProbeResult
    from zdoctor.model.rehearsal import RehearsalResult
    from zdoctor.model.triage import TriageResult

_MODULES = {
    "json": "as_json",
    "sarif": "sarif",
    "github": "github",
    "junit": "junit",
    "markdown": "markdown",
    "html": "as_html",
}
FORMATS = ("text", *_MODULES)


def render_check(
    result: CheckResult, name: str, fail_on: str = "error", paint: Paint = plain
) -> str:
    """JUnit and HTML use `fail_on` to mark findings as failures. Only text uses `paint`."""
    if name == "text":
        return str(import_module("zdoctor.reports.check_text").render(result, paint))
    render = _module(name).render_check
    return str(render(result, fail_on) if name in ("junit", "html") else render(result))


def render_probe(result: ProbeResult, name: str, paint: Paint = plain) -> str:
    if name == "text":
        return str(import_module("zdoctor.reports.probe_text").render(result, paint))
    return str(_module(name).render_probe(result))


def render_rehearsal(result: RehearsalResult, name: str, paint: Paint = plain) -> str:
    if name == "text":
        return str(import_module("zdoctor.reports.rehearsal_text").render(result, paint))
    return str(_module(name).render_rehearsal(result))


def render_estimate(result: EstimateResult, name: str, paint: Paint = plain) -> str:
    if name == "text":
        return str(import_module("zdoctor.reports.estimate_text").render(result, paint))
    return str(_module(name).render_estimate(result))


def render_triage(
    result: TriageResult, name: str, fail_on: str = "error", paint: Paint = plain
) -> str:
    if name == "text":
        return str(import_module("zdoctor.reports.triage_text").render(result, paint))
    if name == "json":
        return str(import_module("zdoctor.reports.triage_json").render(result))
    from zdoctor.model.triage import as_check_result  # It imports dataclasses; `check` must not.

    return render_check(as_check_result(result), name, fail_on)


def _module(name: str) -> ModuleType:
    if name not in _MODULES:
        raise UsageError(f"the format must be one of {', '.join(FORMATS)}.")
    return import_module(f"zdoctor.reports.{_MODULES[name]}")
