"""The `zdoctor` command, and its exit codes."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from zdoctor import __version__
from zdoctor.cli.common import BUG, FAULT, NOT_CHECKED, say, write_lines
from zdoctor.model.errors import TrainingError, UsageError

_COMMANDS = (
    *("check", "probe", "triage", "train", "evaluate", "predict", "export"),
    *("env", "rules", "explain"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'.")


class _Stopped(KeyboardInterrupt):
    pass


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="zdoctor",
        description="Find what will break a distributed PyTorch job before it takes the GPUs.",
    )
    parser.add_argument("--version", action="version", version=f"zdoctor {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    # Only the command that is asked for is loaded.
    asked = list(sys.argv[1:] if argv is None else argv)[:1]
    for name in asked if asked and asked[0] in _COMMANDS else _COMMANDS:
        module = import_module(f"zdoctor.cli.{name}")
        # An abbreviation that works today would break when a longer flag is added.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    signal.signal(signal.SIGTERM, _stop)
    try:
        arguments = parser.parse_args(argv)
        return int(arguments.run(arguments))
    except UsageError as error:
        say(f"zdoctor: {error}")
        return NOT_CHECKED
    except TrainingError as error:
        write_lines(str(error))
        return FAULT
    except KeyboardInterrupt as stop:
        say("zdoctor: stopped.")
        return 128 + (signal.SIGTERM if isinstance(stop, _Stopped) else signal.SIGINT)
    except BrokenPipeError:
        # The reader has gone, as `head` does. This keeps Python from complaining at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception:
        import traceback

        traceback.print_exc()
        say("zdoctor: this is a bug in zdoctor, not in your setup; please report it.")
        return BUG


def _stop(*_: object) -> NoReturn:
    raise _Stopped
