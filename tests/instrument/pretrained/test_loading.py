from pathlib import Path

import pytest
from patched_checks import names_in, run_checks

CHECKS = Path(__file__).with_name("loading_checks.py")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    return run_checks(CHECKS, folder, "zdoctor.instrument.pretrained.patches")


@pytest.mark.older
@pytest.mark.parametrize("name", names_in(CHECKS))
def test_in_a_patched_process(results, name):
    assert not results[name], results[name]
