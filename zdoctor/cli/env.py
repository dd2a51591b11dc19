"""Show the package versions, GPUs and host, and any conflicts between them."""

import argparse
from pathlib import Path

from zdoctor.cli import common
from zdoctor.model.findings import FAIL_ON

EXAMPLES = """\
  zdoctor env
  zdoctor env --format json --output env.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_report_flags(parser)
    common.add_fail_on_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    from zdoctor.environment import inspect
    from zdoctor.reports import environment

    common.require_writable(arguments.output)
    found = inspect(Path.cwd())
    if arguments.format == "json":
        text = environment.to_json(found)
    else:
        text = environment.to_text(found, common.paint(arguments.output))
    common.write_report(text, arguments.output)
    failing = FAIL_ON[arguments.fail_on]
    return common.FAULT if any(fact.severity in failing for fact in found.facts) else common.OK
