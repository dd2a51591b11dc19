"""Find the first real error in a multi-rank log, with its rank, its cause and its fix."""

import argparse

from zdoctor.cli import common
from zdoctor.model.findings import FAIL_ON
from zdoctor.reports import formats


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log", nargs="?", default="-", metavar="LOG", help="a log, plain or gzipped; - is stdin")
    add("--fail-on", choices=FAIL_ON, default="error", help="what makes the exit code 1")
    common.add_report_flags(parser, formats.FORMATS)


def run(arguments: argparse.Namespace) -> int:
    from zdoctor.api.triage import triage

    # The log may also have come as standard input.
    inputs = ["/dev/stdin" if arguments.log == "-" else arguments.log]
    common.require_writable(arguments.output, inputs)
    report = triage(arguments.log)
    common.write_report(report.render(arguments.format, arguments.fail_on), arguments.output)
    return common.FAULT if report.fails(arguments.fail_on) else common.OK
