"""Fixtures that several of the trainer's test files share."""

import chats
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


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return chats.save_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture
def chat_file(tmp_path):
    return chats.write_lines(tmp_path / "chats.jsonl", chats.CHATS)


@pytest.fixture(autouse=True, scope="session")
def _own_datasets_cache(tmp_path_factory):
    """Keep the tests' tables out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield
