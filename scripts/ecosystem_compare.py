"""Report what changed between two versions' findings on each checkout, for ecosystem.py."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ecosystem_runs import Finding, Run, Version
from tabulate import tabulate

HEADERS = ["repository", "errors", "warnings", "undecided", "not checked", "CPU s"]


def compare(checkouts: Sequence[Path], old: Version, new: Version, runs: int) -> bool:
    """Print the changes and a table, and return whether `new` ran cleanly everywhere."""
    results: dict[str, tuple[list[float], list[float]]] = {}
    passed = True
    for checkout in checkouts:
        before, after = (
            [version.check(checkout, seed=seed + 1) for seed in range(runs)]
            for version in (old, new)
        )
        new_problems = list(problems("new", after))
        passed &= not new_problems
        lines = [*problems("old", before), *new_problems, *changes(before[0], after[0])]
        if lines:
            print(f"## {checkout.name}\n\n```diff", *lines, "```\n", sep="\n", flush=True)
        results[checkout.name] = figures(before), figures(after)
    print(table(results))
    return passed


def problems(side: str, runs: Sequence[Run]) -> Iterator[str]:
    for crash in sorted({run.crash for run in runs if run.crash}):
        yield f"! {side} crashed: {crash}"
    if (outputs := len({run.output for run in runs if not run.crash})) > 1:
        yield f"! {side} gave {outputs} different outputs in {len(runs)} runs"


def changes(before: Run, after: Run) -> Iterator[str]:
    # After a crash, every finding would count as added or removed.
    if before.crash or after.crash:
        return
    removed = sorted((Counter(before.findings) - Counter(after.findings)).elements())
    for finding in sorted((Counter(after.findings) - Counter(before.findings)).elements()):
        earlier = next((each for each in removed if is_reworded(each, finding)), None)
        if earlier:
            removed.remove(earlier)
        yield f"{'~' if earlier else '+'} {finding}"
    yield from (f"- {finding}" for finding in removed)
    yield from (f"+ {line}" for line in after.unchecked if line not in before.unchecked)
    yield from (f"- {line}" for line in before.unchecked if line not in after.unchecked)


def is_reworded(earlier: Finding, later: Finding) -> bool:
    return earlier._replace(message=later.message) == later


def figures(runs: Sequence[Run]) -> list[float]:
    """Return one version's side of a row of the table."""
    first = runs[0]
    severities = Counter(finding.severity for finding in first.findings)
    return [
        severities["error"],
        severities["warning"],
        len(first.undecided),
        len(first.unchecked),
        min(run.cpu_s for run in runs),
    ]


def table(results: dict[str, tuple[list[float], list[float]]]) -> str:
    def row(name: str, before: Sequence[float], after: Sequence[float]) -> list[str]:
        pairs = zip(before, after, strict=True)
        return [name, *(f"{round(old, 1):g} -> {round(new, 1):g}" for old, new in pairs)]

    totals = [
        [sum(column) for column in zip(*side, strict=True)]
        for side in zip(*results.values(), strict=True)
    ]
    rows = [row(name, *sides) for name, sides in results.items()]
    return tabulate([*rows, row("total", *totals)], HEADERS, tablefmt="github")
