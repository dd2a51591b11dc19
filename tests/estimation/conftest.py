import pytest
from estimating import LLAMA_1B, LLAMA_8B, shared_worker
from support import write

import zdoctor


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with the models "1b" and "8b". The module's estimates share one worker."""
    folder = tmp_path_factory.mktemp("models")
    write(folder, {"1b/config.json": LLAMA_1B, "8b/config.json": LLAMA_8B})
    with shared_worker():
        yield folder


@pytest.fixture
def estimate(models, tmp_path, monkeypatch):
    """Estimates job.sh among the given files, or else the model "1b" with 1024 tokens."""
    monkeypatch.chdir(tmp_path)

    def run(files=None, **keywords):
        if files is None:
            return zdoctor.estimate(**{"model": models / "1b", "sequence_length": 1024} | keywords)
        write(tmp_path, files)
        return zdoctor.estimate("job.sh", **keywords)

    return run
