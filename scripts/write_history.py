"""Generate zdoctor/facts/releases/*.json from the source of every release of each framework.

python scripts/write_history.py FOLDER [PACKAGE...]

The releases are downloaded into FOLDER, about 2 GB in all, and are only read with `ast`. That is
why `make generate` does not run this script. Run it after a framework has made a release.
"""

import argparse
import gc
import json
from collections import defaultdict
from itertools import groupby
from pathlib import Path

from history.archives import download, release_urls
from history.imports import changing_names, read_names
from history.source import Source
from history.tables import read_tables
from packaging.version import Version

from zdoctor.facts import history

# The oldest release that is read. For torch, only the numbers of the releases are recorded.
FIRST = {
    "transformers": "4.28",
    "accelerate": "0.20",
    "deepspeed": "0.12",
    "lightning": "1.9",
    "peft": "0.4",
    "trl": "0.7",
    "torch": None,
}


def runs(states: list[str | None], versions: list[str]) -> list[tuple[str, str]]:
    """Return each run of equal states as "added:removed" and the state. None means absent."""
    found, start = [], 0
    for state, group in groupby(states):
        end = start + len(list(group))
        if state is not None:
            found.append((f"{versions[start]}:{''.join(versions[end : end + 1])}", state))
        start = end
    return found


def merge(tables: list[dict | None], versions: list[str]) -> dict[str, dict]:
    """Group the keys of one table, given for each release, by the range in which each holds."""
    states = [None if table is None else "" for table in tables]
    ranges: dict[str, dict] = {span: {} for span, _ in runs(states, versions)}
    for key in sorted({key for table in tables for key in table or ()}):
        states = [json.dumps(table[key]) if key in (table or ()) else None for table in tables]
        for span, state in runs(states, versions):
            ranges.setdefault(span, {})[key] = json.loads(state)
    return ranges


def read_package(package: str, folder: Path) -> tuple[dict[str, object], dict[str, object]]:
    """Return a package's tables, and its imports."""
    archives = download(package, FIRST[package], folder) if FIRST[package] else {}
    listed = list(release_urls(package))
    if package == "lightning":
        # The releases before 1.9 are those of the package's earlier name.
        earlier = download("pytorch-lightning", "1.3", folder, FIRST[package])
        archives = earlier | archives
        listed = sorted({*release_urls("pytorch-lightning"), *listed}, key=Version)
    versions, tables, names, source = list(archives), [], [], None
    for archive in archives.values():
        source = Source(package, archive, source)
        tables.append(read_tables(source))
        names.append(read_names(source))
    merged: dict[str, object] = {
        "releases": " ".join(listed),
        "read from": "".join(versions[:1]),
    }
    for name in sorted({name for each in tables for name in each}):
        merged[name] = merge([each.get(name) for each in tables], versions)
    imports: dict[str, object] = {}
    for module, table in changing_names(names).items():
        ranges = defaultdict(list)
        for name, present in table.items():
            for span, _ in runs(["" if each else None for each in present], versions):
                ranges[span].append(name)
        imports[module] = {span: " ".join(listed) for span, listed in ranges.items()}
    return merged, imports


def write(name: str, tables: dict[str, object]) -> None:
    """Write one table to each line, so that a check can parse only those that it needs."""
    lines = (f'"{key}":{json.dumps(table, separators=(",", ":"))}' for key, table in tables.items())
    Path(history.FOLDER, f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where the downloads are kept")
    parser.add_argument("packages", nargs="*", help=f"any of {', '.join(FIRST)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.packages) - set(FIRST):
        parser.error(f"there is no history of {', '.join(sorted(unknown))}")
    # Syntax trees have no cycles, and searching them for one would take most of the time.
    gc.disable()
    for package in options.packages or FIRST:
        tables, imports = read_package(package, options.folder)
        write(package, tables)
        if imports:
            write(f"{package}-imports", imports)


if __name__ == "__main__":
    main()
