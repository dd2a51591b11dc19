"""What `zdoctor env` prints."""

from __future__ import annotations

from dataclasses import asdict

from zdoctor.model.environment import EnvironmentReport
from zdoctor.reports.as_json import document
from zdoctor.reports.terminal import page, paragraph, printable


def to_text(found: EnvironmentReport) -> str:
    rows = [*found.versions.items(), *((f.topic, f.text) for f in found.facts if not f.severity)]
    width = max(len(topic) for topic, _ in rows) + 2
    table = [printable(f"{topic:<{width}}{text}") for topic, text in rows]
    problems = [f"{fact.severity}: {fact.text}." for fact in found.facts if fact.severity]
    lines = [line for each in problems for line in paragraph(each, indent="", hanging=2)]
    return page([table, lines or ["No conflict was found."]])


def to_json(found: EnvironmentReport) -> str:
    return document(**asdict(found))
