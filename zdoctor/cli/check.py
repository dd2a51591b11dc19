"""Find known faults in a job's files, each with its line and its fix. Runs no code."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence

from zdoctor.api.checker import CheckOptions, check_files
from zdoctor.cli import common
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult
from zdoctor.reports import formats
from zdoctor.reports.color import diff_line, paint_for
from zdoctor.reports.terminal import printable

EXAMPLES = """\
  zdoctor check job.sbatch                    # the whole job, from its launch script
  zdoctor check job.sbatch -- --model x       # with the script's own arguments
  zdoctor check . --gpus 8                    # every setup in this folder
  zdoctor check job.sbatch --effective        # also show the settings that take effect
  zdoctor check ds_config.json --diff         # print the fixes as a patch
  zdoctor check . --target deepspeed==0.16.9  # check for the version on your cluster
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] PATH... [-- SCRIPT_ARG...]"
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="a config, a Python or shell script, or a folder")
    add("--gpus", type=common.count, metavar="N", help="the job's total number of GPUs")
    add("--nodes", type=common.count, metavar="N", help="the job's number of nodes")
    common.add_gpu_flags(parser)
    purpose = "the package version that the job runs on"
    common.add_repeated_flag(parser, "--target", "PACKAGE==VERSION", purpose)
    common.add_rule_flags(parser)
    common.add_fail_on_flag(parser)
    add("--effective", action="store_true", help="also show the settings that take effect")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--fix", action="store_true", help="apply the safe fixes to JSON and YAML files")
    mode("--diff", action="store_true", help="print those fixes as a patch, and change no file")
    add(
        "--unsafe-fixes",
        action="store_true",
        help="with --fix or --diff, include fixes that change numerics, memory use or checkpoints",
    )
    common.add_report_flags(parser, formats.FORMATS)
    common.add_also_flag(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parse the words before the first `--`. Those after it are the script's own."""
    parsed = common.parse_with_script_arguments(parser, words)
    # With no path before it, `--` only ends the flags, as in `zdoctor check -- FILE...`.
    if not parsed.paths:
        parsed.paths, parsed.arguments = parsed.arguments, []
    return parsed


def run(arguments: argparse.Namespace) -> int:
    *extra, _ = common.wanted_reports(arguments)
    if arguments.unsafe_fixes and not (arguments.fix or arguments.diff):
        raise UsageError("--unsafe-fixes needs --fix or --diff.")
    if arguments.diff and arguments.format not in ("text", "json"):
        raise UsageError(f"--diff prints a patch, which --format {arguments.format} cannot hold.")
    # Almost every object lives until the check ends, so frequent garbage collection is wasted.
    gc.set_threshold(200_000)
    report = _check(arguments)
    inputs = [*arguments.paths, *report.files]
    common.wanted_reports(arguments, inputs)
    for name, file in extra:
        common.write_report(formats.render_check(report, name, arguments.fail_on), file)
    if arguments.diff and arguments.format == "text":
        _write_patch(report.diff, arguments.output, inputs)
        sys.stderr.write(formats.render_check(report, "text", paint=paint_for(sys.stderr)))
    else:
        paint = common.paint(arguments.output)
        text = formats.render_check(report, arguments.format, arguments.fail_on, paint)
        common.write_report(text, arguments.output, inputs)
    gc.freeze()  # Skips the last garbage collection at exit.
    return common.FAULT if report.fails(arguments.fail_on) else common.OK


def _check(arguments: argparse.Namespace) -> CheckResult:
    paths = arguments.paths
    options = CheckOptions(*(getattr(arguments, name) for name in CheckOptions._fields))
    if not (arguments.fix or arguments.diff):
        return check_files(paths, options)
    from zdoctor.api.fix import fix  # Imported late, to keep a plain check fast.

    if arguments.fix and any(f and os.path.exists(f) for _, f in common.wanted_reports(arguments)):
        # Check the report's path first: failing after the edits would leave them unreported.
        common.wanted_reports(arguments, [*arguments.paths, *check_files(paths, options).files])
    return fix(paths, options, write=arguments.fix, unsafe=arguments.unsafe_fixes)


def _write_patch(patch: str, output: str | None, inputs: list[str]) -> None:
    """Write the exact bytes, so that the patch applies. Only a terminal gets escaped text."""
    if output is None and sys.stdout.isatty():
        lines = patch.replace("\r\n", "\n").expandtabs().split("\n")
        paint = common.paint(output)
        common.write_report("\n".join(diff_line(printable(line), paint) for line in lines), None)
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
