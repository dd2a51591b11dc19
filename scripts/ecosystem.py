"""Compare two versions of zdoctor on a folder of checkouts. See docs/ecosystem.md."""

import argparse
import sys
import tempfile
from pathlib import Path

from ecosystem_compare import compare
from ecosystem_faults import plant, read_faults
from ecosystem_runs import InputError, Version, checkouts_in, prepare


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, help="a folder with one folder per repository")
    parser.add_argument("old", help="a git revision of zdoctor, or a folder that holds zdoctor/")
    parser.add_argument("new", help="the same, for the version to compare it with")
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="only this repository (repeatable)"
    )
    parser.add_argument(
        "--timeout", type=positive, default=300, metavar="SECONDS", help="for one check (300)"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--runs", type=positive, metavar="N", help="runs of each check, by hash seed (2)"
    )
    mode.add_argument("--plant", type=Path, metavar="FILE", help="plant the faults in this list")
    return parser.parse_args()


def run(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Print the report, and return whether the new version passed."""
    checkouts = checkouts_in(arguments.checkouts, arguments.only)

    def versions() -> tuple[Version, Version]:
        return (
            prepare(arguments.old, scratch / "old", arguments.timeout),
            prepare(arguments.new, scratch / "new", arguments.timeout),
        )

    if arguments.plant is None:
        return compare(checkouts, *versions(), runs=arguments.runs or 2)
    faults = read_faults(arguments.plant, arguments.checkouts)
    selected = [fault for fault in faults if fault.checkout in checkouts]
    if not selected:
        raise InputError(f"{arguments.plant} has no fault in the selected repositories")
    return plant(selected, *versions(), scratch=scratch)


def main() -> int:
    arguments = parse_arguments()
    try:
        with tempfile.TemporaryDirectory(prefix="zdoctor-ecosystem-") as scratch:
            return 0 if run(arguments, Path(scratch)) else 1
    except InputError as error:
        print(f"ecosystem: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
