"""Registers the `zdoctor` fixture."""

from types import ModuleType

import pytest

import zdoctor


@pytest.fixture(name="zdoctor", scope="session")
def zdoctor_fixture() -> ModuleType:
    """`zdoctor.check(...)` and `zdoctor.probe(...)`, whose reports have `assert_ok()`."""
    return zdoctor
