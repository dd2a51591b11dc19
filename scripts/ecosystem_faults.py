"""Plant faults in copies of checkouts and count those that are named, for ecosystem.py."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
import yaml
from ecosystem_runs import InputError, Run, Version
from tabulate import tabulate

TEXT = {"type": "string", "minLength": 1}
TEXTS = {"type": "array", "items": TEXT, "minItems": 1}
EDIT = {
    "type": "object",
    "properties": {"file": TEXT, "old": TEXT, "new": {"type": "string"}},
    "required": ["file", "old", "new"],
    "additionalProperties": False,
}
FAULT = {
    "type": "object",
    "properties": {
        "repository": TEXT,
        "rule": {"anyOf": [TEXT, TEXTS]},
        "arguments": TEXTS,
        "edits": {"type": "array", "items": EDIT, "minItems": 1},
    },
    "required": ["repository", "rule", "edits"],
    "additionalProperties": False,
}
NAMED, CRASHED = "named", "crashed"


class Fault(NamedTuple):
    number: int
    checkout: Path
    rules: list[str]
    arguments: tuple[str, ...]
    # The whole new content of each edited file, by its path in the checkout.
    files: dict[Path, bytes]


def read_faults(path: Path, checkouts: Path) -> list[Fault]:
    """Read the list, and refuse it before any check has run if an edit does not apply."""
    try:
        entries = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(entries, list):
        raise InputError(f"{path} must be a list of faults")
    faults = []
    for number, entry in enumerate(entries, 1):
        try:
            jsonschema.validate(entry, FAULT)
            faults.append(read_fault(number, entry, checkouts))
        except jsonschema.ValidationError as error:
            raise InputError(f"{path}: fault {number}: {error.message}") from error
        except (OSError, InputError) as error:
            raise InputError(f"{path}: fault {number}: {error}") from error
    return faults


def read_fault(number: int, entry: dict[str, Any], checkouts: Path) -> Fault:
    checkout = checkouts / entry["repository"]
    if checkout not in checkouts.iterdir():
        raise InputError(f"{checkouts} has no checkout named {entry['repository']}")
    files: dict[Path, bytes] = {}
    for edit in entry["edits"]:
        # Links are resolved, so that an edit of the copy cannot write through one to an original.
        original = (checkout / edit["file"]).resolve()
        if not original.is_relative_to(checkout.resolve()):
            raise InputError(f"{edit['file']} is outside {checkout}")
        file = original.relative_to(checkout.resolve())
        content = files[file] if file in files else original.read_bytes()
        if (count := content.count(edit["old"].encode())) != 1:
            raise InputError(f"{edit['file']} has {edit['old']!r} {count} times, not once")
        files[file] = content.replace(edit["old"].encode(), edit["new"].encode())
    rules = [entry["rule"]] if isinstance(entry["rule"], str) else entry["rule"]
    return Fault(number, checkout, rules, tuple(entry.get("arguments", ["."])), files)


def plant(faults: Sequence[Fault], old: Version, new: Version, scratch: Path) -> bool:
    """Print each fault's outcome, and return whether `new` neither lost one nor crashed."""
    outcomes: dict[int, list[str]] = {}
    for checkout in sorted({fault.checkout for fault in faults}):
        with copy_of(checkout, scratch / "checkouts" / checkout.name) as copy:
            check_unedited = cache(Version.check)
            for fault in (each for each in faults if each.checkout == checkout):
                unedited = [check_unedited(each, copy, fault.arguments) for each in (old, new)]
                with edited(copy, fault):
                    outcomes[fault.number] = [
                        outcome(fault, before, version.check(copy, fault.arguments))
                        for version, before in zip((old, new), unedited, strict=True)
                    ]
    rows = [
        [fault.number, fault.checkout.name, " or ".join(fault.rules), *outcomes[fault.number]]
        for fault in faults
    ]
    print(tabulate(rows, ["fault", "repository", "rule", "old", "new"], tablefmt="github"))
    named = [side.count(NAMED) for side in zip(*outcomes.values(), strict=True)]
    print(f"\nNamed: {named[0]} -> {named[1]} of {len(faults)}")
    return not any(
        after.startswith(CRASHED) or (before == NAMED and after != NAMED)
        for before, after in outcomes.values()
    )


@contextmanager
def copy_of(checkout: Path, copy: Path) -> Iterator[Path]:
    shutil.copytree(checkout, copy, symlinks=True, ignore=shutil.ignore_patterns(".git"))
    # zdoctor finds the repository's root by .git, and needs nothing that is in it.
    if (checkout / ".git").exists():
        (copy / ".git").mkdir()
    yield copy
    shutil.rmtree(copy)


@contextmanager
def edited(copy: Path, fault: Fault) -> Iterator[None]:
    originals = {file: (copy / file).read_bytes() for file in fault.files}
    for file, content in fault.files.items():
        (copy / file).write_bytes(content)
    yield
    for file, content in originals.items():
        (copy / file).write_bytes(content)


def outcome(fault: Fault, unedited: Run, run: Run) -> str:
    """Say whether the edit brought a finding of the expected rule, or else what it brought."""
    if crash := run.crash or unedited.crash:
        return f"{CRASHED}: {crash}"
    # An edit moves lines, so a finding is recognised without its line.
    before, after = (
        Counter(finding._replace(line=0) for finding in each.findings) for each in (unedited, run)
    )
    fired = sorted({finding.rule for finding in after - before})
    if any(rule in fired for rule in fault.rules):
        return NAMED
    result = "undecided" if any(rule in run.undecided for rule in fault.rules) else "missed"
    return f"{result}, but added {', '.join(fired)}" if fired else result
