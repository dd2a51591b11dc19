"""The `zdoctor` command: dispatches to a subcommand, and turns exceptions into exit codes."""

from __future__ import annotations

import argparse
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from zdoctor import __version__
from zdoctor.launch.streams import guard_standard_streams
from zdoctor.model.errors import TrainingError, UsageError

COMMANDS = (
    *("check", "rehearse", "estimate", "probe", "triage", "train", "evaluate", "predict"),
    *("export", "env", "rules", "explain"),
)
_EPILOG = """\
examples:
  zdoctor check job.sbatch       # is there a known fault in my files?
  zdoctor rehearse job.sbatch    # does my job, shrunk, learn, save and resume?
  zdoctor estimate job.sbatch    # will it fit?
  zdoctor probe --gpus 8         # does a tiny sharded model learn and resume here?
  zdoctor triage slurm-4711.out  # why did it crash?

exit codes: 0 passed, 1 the setup has a fault, 2 nothing could be checked, 3 a bug in zdoctor
NO_COLOR turns colour off, and FORCE_COLOR keeps it in a pipe.
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'.")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Asks for the terminal's width only for help. That imports `shutil`, 2% of a small check."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=80)

    def format_help(self) -> str:
        self._width = argparse.HelpFormatter(self._prog)._width
        return super().format_help()


class _Stopped(KeyboardInterrupt):
    pass


def build_parser(names: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    """Return a parser for these commands. Only their modules are imported."""
    parser = _Parser(
        prog="zdoctor",
        description="Find what will break a distributed PyTorch job before it takes the GPUs.",
        epilog=_EPILOG,
        formatter_class=_Formatter,
    )
    parser.add_argument("--version", action="version", version=f"zdoctor {__version__}")
    commands = parser.add_subparsers(prog="zdoctor", metavar="COMMAND", required=True)
    for name in names:
        module = import_module(f"zdoctor.cli.{name}")
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"examples:\n{module.EXAMPLES}",
            formatter_class=_Formatter,
            # An abbreviation that works today would break when a longer flag is added.
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    first = words[:1]
    # Imports create no garbage, and collecting during them takes 5% of a small check's time.
    gc.disable()
    parser = build_parser(first if first and first[0] in COMMANDS else COMMANDS)
    from zdoctor.cli.common import BUG, NOT_CHECKED, say

    gc.freeze()
    gc.enable()

    signal.signal(signal.SIGTERM, _stop)
    guard_standard_streams()
    try:
        return _run(parser, words)
    except UsageError as error:
        say(f"zdoctor: {error}")
        return NOT_CHECKED
    except KeyboardInterrupt as stop:
        say("zdoctor: stopped.")
        return 128 + (signal.SIGTERM if isinstance(stop, _Stopped) else signal.SIGINT)
    except BrokenPipeError:
        # A reader such as `head` closed the pipe.
        return 128 + signal.SIGPIPE
    except Exception:
        import traceback

        traceback.print_exc()
        say("zdoctor: this is a bug in zdoctor, not in your setup; please report it.")
        return BUG


def run_command() -> NoReturn:
    """Run `main` as the whole process."""
    code = main()
    if sys.argv[1:2] == ["check"]:
        # Unloading the modules takes 5% of a small check's time, and it leaves nothing to clean up.
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)


def _run(parser: argparse.ArgumentParser, words: Sequence[str]) -> int:
    from zdoctor.cli.common import FAULT, write_lines

    try:
        arguments = parse(parser, words)
        return int(arguments.run(arguments))
    except TrainingError as error:
        write_lines(str(error))
        return FAULT
    finally:
        # A failure at exit could no longer change the exit code.
        sys.stdout.flush()


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parse the command line, with the command's own `parse` function if it has one."""
    module = import_module(f"zdoctor.cli.{words[0]}") if words and words[0] in COMMANDS else None
    return getattr(module, "parse", argparse.ArgumentParser.parse_args)(parser, words)


def _stop(*_: object) -> NoReturn:
    raise _Stopped
