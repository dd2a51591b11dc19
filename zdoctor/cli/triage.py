"""Find the first real error in a job's log, with its rank, its cause and its fix."""

import argparse
from collections.abc import Sequence

from zdoctor.cli import common
from zdoctor.reports import formats

EXAMPLES = """\
  zdoctor triage slurm-4711.out
  zdoctor triage slurm-4711.out job.sbatch   # also find the line that caused the error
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
    add("paths", nargs="*", metavar="PATH", help="the job's files, as for zdoctor check")
    add("--gpus", type=common.count, metavar="N", help="the job's total number of GPUs")
    add("--nodes", type=common.count, metavar="N", help="the job's number of nodes")
    purpose = "the package version that the job ran on"
    common.add_repeated_flag(parser, "--target", "PACKAGE==VERSION", purpose)
    common.add_fail_on_flag(parser)
    common.add_report_flags(parser, formats.FORMATS)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parse the command line, in which flags may stand between the log and the job's files."""
    parsed, rest = parser.parse_known_args(words)
    if any(word.startswith("-") for word in rest):
        parser.parse_args(words)
    parsed.paths = [*parsed.paths, *rest]
    return parsed


def run(arguments: argparse.Namespace) -> int:
    from zdoctor.api.triage import triage

    # The report must not overwrite the log, even one that is redirected to stdin.
    inputs = ["/dev/stdin" if arguments.log == "-" else arguments.log, *arguments.paths]
    common.require_writable(arguments.output, inputs)
    report = triage(
        arguments.log,
        *arguments.paths,
        gpus=arguments.gpus,
        nodes=arguments.nodes,
        target=arguments.target,
    )
    paint = common.paint(arguments.output)
    text = formats.render_triage(report, arguments.format, arguments.fail_on, paint)
    common.write_report(text, arguments.output, [*(report.job_files or ())])
    return common.FAULT if report.fails(arguments.fail_on) else common.OK
