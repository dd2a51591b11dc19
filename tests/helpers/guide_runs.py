"""Check and run the guide's examples, and track which examples the tests cover."""

import hashlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from guide_pages import files_of
from support import write

import zdoctor

# The examples that have a test. The decorators below add to this when a test file is imported.
COVERED = set()


def example(*names):
    """Parametrize a test's `name` argument over these examples, and mark them as covered."""
    COVERED.update(names)
    return pytest.mark.parametrize("name", names)


def covers(*names):
    """Mark these examples as covered by a test that loads them itself."""
    COVERED.update(names)
    return lambda test: test


def close_to(numbers):
    return pytest.approx(numbers, abs=2e-5)


def loss_ratio(run):
    """Return the loss in the second half of a run, as a fraction of the loss in the first half."""
    half = len(run.losses) // 2
    return sum(run.losses[half:]) / sum(run.losses[:half])


class Guide:
    """Runs examples on CPU ranks, and caches each result as a file in `cache_dir`.

    Tests on different xdist workers share the cache, so they must not modify a run's folder.
    """

    def __init__(self, replay, tmp_path_factory, cache_dir):
        self._replay, self._new_folder = replay, lambda: tmp_path_factory.mktemp("guide")
        self._cache_dir = cache_dir
        self._base_model = None

    def check(self, files):
        """Return the report of `zdoctor check` on `files`."""
        write(folder := self._new_folder(), files)
        return zdoctor.check(folder)

    def attempt(self, files, script=None, ranks=2, after=None):
        """Run an example, given by name or as files, even if it fails.

        The result has the fields of `guide_ranks.OBSERVED`, plus `failure` and `folder`. If `after`
        is an earlier result, this run starts from a copy of that run's folder.
        """
        files = files_of(files) if isinstance(files, str) else files
        key = json.dumps([files, script, ranks, after and str(after.folder)])
        cached = self._cache_dir / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        if not cached.exists():
            folder = self._new_folder()
            if after:
                shutil.copytree(after.folder, folder, symlinks=True, dirs_exist_ok=True)
            elif "base-model" in files.get("train.py", ""):
                shutil.copytree(self._with_base_model(), folder, dirs_exist_ok=True)
            write(folder, files)
            script = script or ("run.sh" if "run.sh" in files else "train.py")
            failure = self._call(f"run({str(folder)!r}, {script!r})", ranks)
            observed = json.loads((folder / "observed.json").read_text())
            # Rename into place, so that another worker never reads a partly written file.
            pending = folder / "result.json"
            pending.write_text(json.dumps({**observed, "failure": failure, "folder": str(folder)}))
            pending.replace(cached)
        result = json.loads(cached.read_text())
        return SimpleNamespace(folder=Path(result.pop("folder")), **result)

    def run(self, *args, **kwargs):
        """Run an example like `attempt`, and assert that it succeeds."""
        run = self.attempt(*args, **kwargs)
        assert run.failure is None, run.failure
        return run

    def _with_base_model(self):
        if not self._base_model:
            self._base_model = self._new_folder()
            assert self._call(f"save_base_model({str(self._base_model)!r})", 1) is None
        return self._base_model

    def _call(self, call, ranks):
        write(folder := self._new_folder(), {"train.py": f"import guide_ranks\nguide_ranks.{call}"})
        failure, output = self._replay(folder, ranks=ranks)
        return failure and f"{failure}\n{output}"
