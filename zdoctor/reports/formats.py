"""The formats of a report, by name. Each loads when it is asked for."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult

if TYPE_CHECKING:
    from zdoctor.model.probe import ProbeResult

_MODULES = {
    "json": "as_json",
    "sarif": "sarif",
    "github": "github",
    "junit": "junit",
    "markdown": "markdown",
    "html": "as_html",
}
FORMATS = ("text", *_MODULES)


def render_check(result: CheckResult, name: str, fail_on: str = "error") -> str:
    """`fail_on` matters to the formats that mark a finding as failed or not."""
    if name == "text":
        return str(import_module("zdoctor.reports.check_text").render(result))
    render = _module(name).render_check
    return str(render(result, fail_on) if name in ("junit", "html") else render(result))


def render_probe(result: ProbeResult, name: str) -> str:
    if name == "text":
        return str(import_module("zdoctor.reports.probe_text").render(result))
    return str(_module(name).render_probe(result))


def _module(name: str) -> ModuleType:
    if name not in _MODULES:
        raise UsageError(f"the format must be one of {', '.join(FORMATS)}.")
    return import_module(f"zdoctor.reports.{_MODULES[name]}")
