"""Fixtures that several of the trainer's test files share."""

import pytest
from training import curve


@pytest.fixture(scope="session")
def saved_by(on_ranks, tmp_path_factory):
    """Return a function from a strategy to a cached run of three steps on two ranks."""
    runs = {}

    def get(strategy):
        if strategy not in runs:
            runs[strategy] = tmp_path_factory.mktemp(strategy)
            curve(on_ranks(runs[strategy], strategy, 2, range(1, 4)))
        return runs[strategy]

    return get
