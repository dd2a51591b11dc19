"""Show the versions, GPUs and host, and what among them conflicts."""

import argparse
from pathlib import Path

from zdoctor.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_report_flags(parser)
    parser.add_argument("--fail-on", choices=("error", "warning", "never"), default="error")


def run(arguments: argparse.Namespace) -> int:
    from zdoctor.machine import inspect
    from zdoctor.reports import machine_report

    common.require_writable(arguments.output)
    found = inspect(Path.cwd())
    render = machine_report.to_json if arguments.format == "json" else machine_report.to_text
    common.write_report(render(found), arguments.output)
    failing = {"error": ["error"], "warning": ["error", "warning"], "never": []}[arguments.fail_on]
    return common.FAULT if any(fact.severity in failing for fact in found.facts) else common.OK
