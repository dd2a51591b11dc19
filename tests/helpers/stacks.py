"""A pytest plugin that selects the tests for the newest frameworks, or for the older ones."""

from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

OLDER_PINS = Path(__file__).parents[1] / "older-stack.txt"
OLDER = dict(
    line.split("==") for line in OLDER_PINS.read_text().splitlines() if not line.startswith("#")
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
        elif not is_wanted and not are_met(requirements, OLDER) and not are_met(_older_stack()):
            raise pytest.UsageError(f"{item.nodeid} requires {requirements}, which no stack has.")
        (kept if is_wanted else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _older_stack():
    return [f"{name}=={version}" for name, version in OLDER.items()]
