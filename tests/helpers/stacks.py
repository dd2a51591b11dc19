"""A pytest plugin that selects the tests for the newest frameworks, or for the older ones."""

import re
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from support import ROOT

OLDER_PINS = ROOT / "tests" / "older-stack.txt"
NEWEST, OLDER = (
    dict(re.findall(r"([\w-]+)==([\d.]+)", file.read_text()))
    for file in (ROOT / "pyproject.toml", OLDER_PINS)
)


def are_met(requirements, pins=None):
    """Return whether the installed releases, or `pins` in their place, meet all `requirements`."""
    return all(
        each.specifier.contains((pins or {}).get(each.name) or metadata.version(each.name))
        for each in map(Requirement, requirements)
    )


def marks_of(evidence):
    """Return the marks for a test that runs an example, from `requires` in its evidence.yaml."""
    requires = evidence.get("requires", [])
    listed = [requires] if isinstance(requires, str) else requires
    return [pytest.mark.requires(*listed)] if listed else []


def pytest_addoption(parser):
    parser.addoption(
        "--older-stack",
        action="store_true",
        help=f"run the tests for the releases in {OLDER_PINS.name}, which must be installed",
    )


def pytest_configure(config):
    if config.getoption("older_stack"):
        for name, version in OLDER.items():
            if (installed := metadata.version(name)) != version:
                raise pytest.UsageError(
                    f"{OLDER_PINS} pins {name} {version}, but {installed} is installed. "
                    "Run these tests with `make test-older`."
                )


def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        requirements = [each for mark in item.iter_markers("requires") for each in mark.args]
        is_wanted = are_met(requirements)
        if config.getoption("older_stack"):
            is_wanted &= bool(requirements or item.get_closest_marker("older"))
        if not any(are_met(requirements, pins) for pins in (NEWEST, OLDER)):
            raise pytest.UsageError(f"{item.nodeid} requires {requirements}, which no stack has.")
        (kept if is_wanted else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
