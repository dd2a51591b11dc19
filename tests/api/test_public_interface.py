"""Programs written against an earlier version keep working: nothing public is ever removed."""

import json
import pkgutil

import pytest
from public_interface import PARTS, RECORD

import zdoctor


@pytest.mark.parametrize("part", PARTS)
def test_nothing_that_was_recorded_is_gone(part):
    recorded = json.loads(RECORD.read_text())[part]
    assert recorded
    assert sorted({*recorded} - {*PARTS[part]()}) == []


def test_no_module_hides_a_public_function():
    # Importing a package named `zdoctor.triage` would replace the function `zdoctor.triage`.
    modules = {module.name for module in pkgutil.iter_modules(zdoctor.__path__)}
    assert modules & {*zdoctor.__all__} == set()
