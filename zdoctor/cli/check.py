"""Name a setup's known faults, each with its line and its fix. Needs no GPU and runs no code."""

import argparse
import gc

from zdoctor.api.diagnosing import diagnose
from zdoctor.cli import common
from zdoctor.model.findings import FAIL_ON
from zdoctor.reports import formats


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a config, a Python or shell script, or a folder")
    add("--gpus", type=common.count, metavar="N", help="the job's total number of GPUs")
    add("--nodes", type=common.count, metavar="N", help="the job's number of nodes")
    for flag, metavar, purpose in (
        ("--target", "PACKAGE==VERSION", "the release that the job runs on"),
        ("--select", "RULE", "apply only this rule"),
        ("--ignore", "RULE", "leave this rule out"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{purpose}; may be repeated")
    add("--fail-on", choices=FAIL_ON, default="error", help="what makes the exit code 1")
    add("--effective", action="store_true", help="also show the settings that will really be used")
    common.add_report_flags(parser, formats.FORMATS)


def run(arguments: argparse.Namespace) -> int:
    common.require_writable(arguments.output)
    # Nearly all that a check makes lives until it ends, so looking for garbage often is a waste.
    gc.set_threshold(200_000)
    report = diagnose(
        arguments.paths,
        arguments.gpus,
        arguments.nodes,
        arguments.target,
        arguments.select,
        arguments.ignore,
        arguments.effective,
    )
    text = formats.render_check(report, arguments.format, arguments.fail_on)
    common.write_report(text, arguments.output, [*arguments.paths, *report.files])
    gc.freeze()  # Spares the interpreter a last collection as it exits.
    return common.FAULT if report.fails(arguments.fail_on) else common.OK
