"""The reports of `zdoctor env`."""

from __future__ import annotations

from dataclasses import asdict

from zdoctor.model.environment import EnvironmentReport
from zdoctor.reports.as_json import document
from zdoctor.reports.color import Paint, plain
from zdoctor.reports.terminal import page, printable, titled


def to_text(found: EnvironmentReport, paint: Paint = plain) -> str:
    rows = [*found.versions.items(), *((f.topic, f.text) for f in found.facts if not f.severity)]
    width = max(len(topic) for topic, _ in rows) + 2
    table = [printable(f"{topic:<{width}}{text}") for topic, text in rows]
    lines = []
    for fact in found.facts:
        if fact.severity:
            lines += titled(f"{fact.severity}:", f"{fact.text}.", fact.severity, paint, "", 2)
    return page([table, lines or [paint("pass", "No conflict was found.")]])


def to_json(found: EnvironmentReport) -> str:
    return document(**asdict(found))
