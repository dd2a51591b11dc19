"""Show the versions, GPUs and host, and what among them conflicts."""

import argparse
from pathlib import Path

from zdoctor.cli import common
from zdoctor.model.findings import FAIL_ON


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_report_flags(parser)
    parser.add_argument("--fail-on", choices=tuple(FAIL_ON), default="error")


def run(arguments: argparse.Namespace) -> int:
    from zdoctor.environment import inspect
    from zdoctor.reports import environment

    common.require_writable(arguments.output)
    found = inspect(Path.cwd())
    render = environment.to_json if arguments.format == "json" else environment.to_text
    common.write_report(render(found), arguments.output)
    failing = FAIL_ON[arguments.fail_on]
    return common.FAULT if any(fact.severity in failing for fact in found.facts) else common.OK
