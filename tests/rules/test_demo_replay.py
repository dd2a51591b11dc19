"""The examples of `make demo`, run on the real frameworks."""

import shutil

import pytest
from support import ROOT


@pytest.mark.parametrize(("example", "crashes"), [("broken", True), ("fixed", False)])
def test_the_broken_example_crashes_and_the_fixed_one_runs(example, crashes, replay, tmp_path):
    shutil.copytree(ROOT / "examples" / example, tmp_path, dirs_exist_ok=True)
    main = tmp_path / "train_deepspeed.py"
    main.write_text(main.read_text().replace("devices=8", "devices=2"))
    failure, _ = replay(tmp_path, main.name)
    assert ("cannot pickle" in failure) if crashes else failure is None
