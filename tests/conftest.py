import pytest
from probing import prober
from replaying import replayer
from support import write
from training import trainer

import zdoctor

pytest_plugins = ["pytester", "stacks"]


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.delenv("PL_DEEPSPEED_CONFIG_PATH", raising=False)
    for name in ("FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


@pytest.fixture(scope="session")
def replay(tmp_path_factory):
    with replayer(tmp_path_factory) as run:
        yield run


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    with trainer(tmp_path_factory.mktemp("logs")) as train:
        yield train


@pytest.fixture(scope="session")
def _prober(tmp_path_factory):
    with prober(tmp_path_factory.mktemp("forkserver")) as run:
        yield run


@pytest.fixture
def probe(_prober, tmp_path, monkeypatch):
    """`zdoctor probe` in a new working directory, with its exit code and its JSON."""
    monkeypatch.chdir(tmp_path)
    return _prober


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Writes files into a new working directory, and checks `paths` or else all of it."""
    monkeypatch.chdir(tmp_path)

    def run(files, *paths, **options):
        write(tmp_path, files)
        return zdoctor.check(*paths or ["."], **options)

    return run
