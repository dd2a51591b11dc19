"""The examples in docs/guide, read from the pages.

A block's first line has its language, its example's name, and then any of these:

    file=NAME    The block is that file. A `diff` names its own files, each hunk after `@@ NAME`.
    from=NAME    The example starts with that one's files.
    finds=RULE   It is shown as broken, and `zdoctor check` names that rule.
"""

import re
from dataclasses import dataclass, field

from support import ROOT

PAGES = sorted((ROOT / "docs" / "guide").glob("*.md"))
_BLOCK = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)


@dataclass
class Example:
    base: str | None = None
    finds: str | None = None
    # Each block's file, or None for a diff, and its text.
    blocks: list[tuple[str | None, str]] = field(default_factory=list)


def read_examples(pages):
    examples = {}
    for page in pages:
        for head, text in _BLOCK.findall(page.read_text()):
            assert len(head.split()) > 1, f"a block in {page.name} names no example"
            language, name, *pairs = head.split()
            options = dict(pair.split("=") for pair in pairs)
            assert options.keys() <= {"file", "from", "finds"}, head
            assert ("file" in options) != (language == "diff"), head
            example = examples.setdefault(name, Example())
            example.base = options.get("from", example.base)
            example.finds = options.get("finds", example.finds)
            example.blocks.append((options.get("file"), text))
    return examples


EXAMPLES = read_examples(PAGES)


def files_of(name):
    base = EXAMPLES[name].base
    return added(files_of(base) if base else {}, name)


def added(files, name):
    """With an example's own blocks on top, whatever its base."""
    for file, text in EXAMPLES[name].blocks:
        files = {**files, file: text} if file else patched(files, text)
    return files


def patched(files, diff):
    for hunk in diff.split("@@ ")[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        files = edited(files, name.strip(), old, new)
    return files


def edited(files, name, old, new):
    assert files[name].count(old) == 1, f"{name} must have {old!r} once"
    return {**files, name: files[name].replace(old, new)}


def table_row(page, first_cell):
    """The other cells of the one row of a page that starts with `first_cell`."""
    lines = (ROOT / "docs" / "guide" / page).read_text().splitlines()
    [row] = [line for line in lines if line.startswith(f"| {first_cell} |")]
    return [cell.strip() for cell in row.split("|")[2:-1]]
