import textwrap

import pytest
from support import write


@pytest.fixture
def job(replay, tmp_path, request):
    """Runs code on two ranks after the test module's PRELUDE, and returns the output."""

    def run(code):
        write(tmp_path, {"train.py": request.module.PRELUDE + textwrap.dedent(code)})
        failure, output = replay(tmp_path)
        assert failure is None, output
        assert "zdoctor raised" not in output
        return output

    return run
