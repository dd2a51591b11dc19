"""The formats of a report, by name. Each loads when it is asked for."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from zdoctor.model.errors import UsageError
from zdoctor.model.findings import Diagnosis

if TYPE_CHECKING:
    from zdoctor.model.runs import ProbeResult

_MODULES = {
    "json": "as_json",
    "sarif": "sarif",
    "github": "github",
    "junit": "junit",
    "markdown": "markdown",
    "html": "as_html",
}
FORMATS = ("text", *_MODULES)


def render_check(diagnosis: Diagnosis, name: str) -> str:
    return _render("check", diagnosis, name)


def render_probe(result: ProbeResult, name: str) -> str:
    return _render("probe", result, name)


def _render(command: str, result: object, name: str) -> str:
    if name not in FORMATS:
        raise UsageError(f"the format must be one of {', '.join(FORMATS)}.")
    if name == "text":
        return str(import_module(f"zdoctor.reports.{command}_text").render(result))
    module = import_module(f"zdoctor.reports.{_MODULES[name]}")
    return str(getattr(module, f"render_{command}")(result))
