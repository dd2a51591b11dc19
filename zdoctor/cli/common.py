"""Exit codes, flags and report output that the commands share."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Sequence

from zdoctor.model.errors import UsageError
from zdoctor.model.findings import FAIL_ON
from zdoctor.reports.color import Paint, paint_for, plain
from zdoctor.reports.formats import FORMATS
from zdoctor.reports.terminal import printable

OK, FAULT, NOT_CHECKED, BUG = range(4)
# For a terminal that cannot show the loss curve's bars.
_ASCII_BARS = str.maketrans("▁▂▃▄▅▆▇█", "_.,-=+*#")


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def exit_code(status: str) -> int:
    return {"pass": OK, "fail": FAULT}.get(status, NOT_CHECKED)


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    devices = parser.add_mutually_exclusive_group()
    devices.add_argument(
        "--gpus", type=count, metavar="N", help="run on N GPUs (default: all, or 2 CPU ranks)"
    )
    devices.add_argument("--cpu", type=count, metavar="N", help="run N ranks on the CPU")


def add_gpu_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--gpu", metavar="NAME", help="the job's kind of GPU, such as A100-80GB (default: --gres)")
    add("--gpu-memory", type=float, metavar="GIB", help="the memory of one GPU, instead of a name")


def parse_with_script_arguments(
    parser: argparse.ArgumentParser, words: Sequence[str]
) -> argparse.Namespace:
    """Parse the words before the first `--`, and put those after it in `arguments`."""
    end = words.index("--") if "--" in words else len(words)
    parsed, unknown = parser.parse_known_args(words[:end])
    if unknown:
        raise UsageError(
            f"unrecognized arguments: {' '.join(unknown)}. A script's own arguments go after '--'; "
            f"see 'zdoctor {words[0]} --help'."
        )
    parsed.arguments = words[end + 1 :]
    return parsed


def add_report_flags(
    parser: argparse.ArgumentParser, formats: Sequence[str] = ("text", "json")
) -> None:
    parser.add_argument("--format", choices=formats, default="text", help="(default: text)")
    parser.add_argument(
        "--output", metavar="FILE", help="write the report to FILE instead of stdout"
    )


def add_repeated_flag(
    parser: argparse.ArgumentParser, flag: str, metavar: str, purpose: str
) -> None:
    purpose += "; may be repeated"
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=purpose)


def add_rule_flags(parser: argparse.ArgumentParser) -> None:
    add_repeated_flag(parser, "--select", "RULE", "apply only this rule")
    add_repeated_flag(parser, "--ignore", "RULE", "skip this rule")


def add_fail_on_flag(parser: argparse.ArgumentParser) -> None:
    purpose = "the lowest severity that makes the exit code 1 (default: error)"
    parser.add_argument("--fail-on", choices=FAIL_ON, default="error", help=purpose)


def add_also_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        type=_extra_report,
        metavar="FORMAT=FILE",
        help="also write the report to FILE in FORMAT; may be repeated",
    )


def _extra_report(text: str) -> tuple[str, str]:
    name, _, file = text.partition("=")
    if name not in FORMATS or not file:
        raise argparse.ArgumentTypeError(f"{text!r} is not FORMAT=FILE, as in html=report.html")
    return name, file


def wanted_reports(
    arguments: argparse.Namespace, inputs: Sequence[str] = ()
) -> list[tuple[str, str | None]]:
    """Return the (format, file) of each report, after checking that all can be written."""
    wanted = [*arguments.also, (arguments.format, arguments.output)]
    for index, (_, file) in enumerate(wanted):
        require_writable(file, inputs)
        if file and os.path.realpath(file) in (os.path.realpath(f) for _, f in wanted[:index]):
            raise UsageError(f"two reports would be written to {file}.")
    return wanted


def require_writable(output: str | None, inputs: Iterable[str] = ()) -> None:
    """Raise UsageError now, before the work, if the report could not be written to `output`."""
    if output is None:
        return
    target = output if os.path.exists(output) else os.path.dirname(output) or os.curdir
    if os.path.isdir(output) or not os.access(target, os.W_OK):
        raise UsageError(f"cannot write the report to {output}.")
    _require_not_an_input(output, inputs)


def _require_not_an_input(output: str, inputs: Iterable[str]) -> None:
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise UsageError(f"the report {output} would overwrite a file of the setup.")


def paint(output: str | None) -> Paint:
    """Return the colours for a report that goes to `output`. A file never gets any."""
    return paint_for(sys.stdout) if output is None else plain


def write_lines(text: str) -> None:
    write_report("".join(f"{printable(line)}\n" for line in text.rstrip("\n").split("\n")), None)


def write_report(text: str, output: str | None, inputs: Iterable[str] = ()) -> None:
    if output is None:
        encoding = sys.stdout.encoding or "utf-8"
        if not encoding.lower().startswith("utf"):
            text = text.translate(_ASCII_BARS).encode(encoding, "backslashreplace").decode(encoding)
        print(text, end="", flush=True)
        return
    _require_not_an_input(output, inputs)
    try:
        with open(output, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write the report to {output}: {error.strerror}.") from error
