"""Fixtures for the tests of `check --fix`."""

import pytest
from support import write

from zdoctor.api.checker import CheckOptions
from zdoctor.api.fix import fix


@pytest.fixture
def apply_fixes(tmp_path, monkeypatch):
    """Write files and fix them, and assert that a second run would change nothing."""
    monkeypatch.chdir(tmp_path)

    def run_fix(files, *paths, gpus=None, target=(), select=(), ignore=(), unsafe=True):
        write(tmp_path, files)
        given = paths or ["."], CheckOptions(gpus, None, target, select, ignore)
        result = fix(*given, write=True, unsafe=unsafe)
        assert fix(*given, write=False, unsafe=unsafe).diff == ""
        return result

    return run_fix
