"""Name a setup's known faults, each with its line and its fix. Needs no GPU and runs no code."""

import argparse
import gc
import os
import sys

from zdoctor.api.check import CheckOptions, CheckReport, check_files
from zdoctor.cli import common
from zdoctor.model.errors import UsageError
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
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--fix", action="store_true", help="mend JSON and YAML files where one answer is right")
    mode("--diff", action="store_true", help="print those fixes as a patch, and change no file")
    add(
        "--unsafe-fixes",
        action="store_true",
        help="with --fix or --diff, also the fixes that change numerics, memory or checkpoints",
    )
    common.add_report_flags(parser, formats.FORMATS)
    common.add_also_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    *further, _ = common.wanted_reports(arguments)
    if arguments.unsafe_fixes and not (arguments.fix or arguments.diff):
        raise UsageError("--unsafe-fixes needs --fix or --diff.")
    if arguments.diff and arguments.format not in ("text", "json"):
        raise UsageError(f"--diff gives a patch, which --format {arguments.format} cannot hold.")
    # Nearly all that a check makes lives until it ends, so looking for garbage often is a waste.
    gc.set_threshold(200_000)
    report = _check(arguments)
    inputs = [*arguments.paths, *report.files]
    common.wanted_reports(arguments, inputs)
    for name, file in further:
        common.write_report(report.render(name, arguments.fail_on), file)
    text = report.render(arguments.format, arguments.fail_on)
    if arguments.diff and arguments.format == "text":
        _write_patch(report.diff, arguments.output, inputs)
        for line in text.splitlines():
            common.say(line)
    else:
        common.write_report(text, arguments.output, inputs)
    gc.freeze()  # Spares the interpreter a last collection as it exits.
    return common.FAULT if report.fails(arguments.fail_on) else common.OK


def _check(arguments: argparse.Namespace) -> CheckReport:
    paths = arguments.paths
    options = CheckOptions(*(getattr(arguments, name) for name in CheckOptions._fields))
    if not (arguments.fix or arguments.diff):
        return check_files(paths, options)
    from zdoctor.api.fix import fix  # A plain check does without it.

    if arguments.fix and any(f and os.path.exists(f) for _, f in common.wanted_reports(arguments)):
        # Said afterwards, this would leave files changed and no report of it.
        common.wanted_reports(arguments, [*arguments.paths, *check_files(paths, options).files])
    return fix(paths, options, write=arguments.fix, unsafe=arguments.unsafe_fixes)


def _write_patch(patch: str, output: str | None, inputs: list[str]) -> None:
    """Byte for byte, as it must be to apply, except on a terminal."""
    if output is None and sys.stdout.isatty():
        if patch:
            common.write_lines(patch.replace("\r\n", "\n").expandtabs())
        return
    data = patch.encode(errors="surrogateescape")
    if output is None:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
        return
    common.require_writable(output, inputs)
    try:
        with open(output, "wb") as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"cannot write the patch to {output}: {error.strerror}.") from error
