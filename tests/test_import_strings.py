"""Modules and functions that the source names in strings, which no import checker sees."""

import ast
import pkgutil
import re

import pytest
from support import ROOT

# The name of an entry point group, and that of a checkpoint's manifest.
NOT_IMPORTS = {"zdoctor.rules", "zdoctor.json"}


def import_strings():
    for file in sorted((ROOT / "zdoctor").rglob("*.py")):
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            text = node.value if isinstance(node, ast.Constant) else None
            is_path = isinstance(text, str) and re.fullmatch(r"zdoctor(\.[a-z0-9_]+)+(:\w+)?", text)
            if is_path and text not in NOT_IMPORTS:
                yield ".".join(file.relative_to(ROOT).with_suffix("").parts), text


STRINGS = sorted(set(import_strings()))


@pytest.mark.parametrize("target", sorted({target for _, target in STRINGS}))
def test_each_string_names_something_that_exists(target):
    found = pkgutil.resolve_name(target)
    assert callable(found) if ":" in target else found.__name__ == target
