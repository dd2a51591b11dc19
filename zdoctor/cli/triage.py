"""Find the first real error in a job's log, with its rank, its cause and its fix."""

import argparse

from zdoctor.cli import common
from zdoctor.reports import formats

EXAMPLES = """\
  zdoctor triage slurm-4711.out
  zdoctor triage job.log.gz --format json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "log",
        nargs="?",
        default="-",
        metavar="LOG",
        help="a log, plain or gzipped (default: stdin)",
    )
    common.add_fail_on_flag(parser)
    common.add_report_flags(parser, formats.FORMATS)


def run(arguments: argparse.Namespace) -> int:
    from zdoctor.api.triage import triage

    # The report must not overwrite the log, even one that is redirected to stdin.
    inputs = ["/dev/stdin" if arguments.log == "-" else arguments.log]
    common.require_writable(arguments.output, inputs)
    report = triage(arguments.log)
    paint = common.paint(arguments.output)
    text = formats.render_triage(report, arguments.format, arguments.fail_on, paint)
    common.write_report(text, arguments.output)
    return common.FAULT if report.fails(arguments.fail_on) else common.OK
