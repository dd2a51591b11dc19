import pytest
from guide_runs import Guide


@pytest.fixture(scope="session")
def guide(replay, tmp_path_factory, worker_id):
    """Return the runner of the guide's examples.

    Several pages build on the same examples, so all xdist workers share one cache of runs.
    """
    base = tmp_path_factory.getbasetemp()
    # Under xdist, each worker's base directory is inside that of the whole test session.
    cache_dir = (base if worker_id == "master" else base.parent) / "guide-cache"
    cache_dir.mkdir(exist_ok=True)
    return Guide(replay, tmp_path_factory, cache_dir)
