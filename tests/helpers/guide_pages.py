"""Extract the examples from the pages in docs/guide, and build variants of them.

A code block's opening fence has the language, the example's name, and any of these options:

    file=NAME    The block is the content of that file. A `diff` block has no `file`: each of its
                 hunks starts with `@@ NAME`.
    from=NAME    The example starts from the files of that other example.
    finds=RULE   The example is deliberately broken, and `zdoctor check` reports that rule.

The `files` that these functions take and return map file names to their text.
"""

import json
import re
from dataclasses import dataclass, field

from support import ROOT

PAGES = sorted((ROOT / "docs" / "guide").glob("*.md"))
_BLOCK = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)


@dataclass
class Example:
    """The code blocks that share one example name, and their `from` and `finds` options."""

    base: str | None = None
    finds: str | None = None
    # The file name (None for a diff) and the text of each block.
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
    """Return the files of the example `name`, including those that it inherits."""
    base = EXAMPLES[name].base
    return apply_example(files_of(base) if base else {}, name)


def apply_example(files, name):
    """Apply the blocks of the example `name` to `files`, ignoring the example's `from`."""
    for file, text in EXAMPLES[name].blocks:
        files = {**files, file: text} if file else apply_diff(files, text)
    return files


def apply_diff(files, diff):
    for hunk in diff.split("@@ ")[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        files = replace_once(files, name.strip(), old, new)
    return files


def replace_once(files, name, old, new):
    assert files[name].count(old) == 1, f"{name} must have {old!r} once"
    return {**files, name: files[name].replace(old, new)}


def table_row(page, first_cell):
    """Return the remaining cells of the only table row on `page` that starts with `first_cell`."""
    lines = (ROOT / "docs" / "guide" / page).read_text().splitlines()
    [row] = [line for line in lines if line.startswith(f"| {first_cell} |")]
    return [cell.strip() for cell in row.split("|")[2:-1]]


def with_argument(files, argument):
    """Add an argument to Lightning's `Trainer`, or to `TrainingArguments`."""
    opening = "TrainingArguments(" if "run.sh" in files else "L.Trainer("
    return replace_once(files, "train.py", opening, f"{opening}{argument}, ")


def with_config(files, *removed, **keys):
    """Set `keys` in the DeepSpeed config, and delete the keys named in `removed`."""
    config = {**json.loads(files["ds_config.json"]), **keys}
    return {
        **files,
        "ds_config.json": json.dumps({k: config[k] for k in config if k not in removed}),
    }


def with_accumulation(files):
    return with_argument(files, "accumulate_grad_batches=2")


def lightning_at_stage(stage):
    return replace_once(files_of("lightning-zero2"), "train.py", "stage=2", f"stage={stage}")


def example_or_variant(name):
    """Return the files of an example, or of a variant that the pages only describe in prose."""
    if name in EXAMPLES:
        return files_of(name)
    if name == "lightning-sharded":
        sharded = 'FSDPStrategy(state_dict_type="sharded", '
        return replace_once(files_of("lightning-fsdp1"), "train.py", "FSDPStrategy(", sharded)
    assert name == "lightning-zero2-config"
    return replace_once(files_of("lightning-zero3"), "ds_config.json", '"stage": 3', '"stage": 2')
