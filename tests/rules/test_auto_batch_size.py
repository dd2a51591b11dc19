"""A DeepSpeed config whose only batch size is `"train_batch_size": "auto"`."""

import json
import shutil

import pytest
from setups import MICRO
from support import ROOT, found, undecided

import zdoctor


@pytest.mark.parametrize(
    ("example", "error"),
    [
        ("transformers/clipping-not-passed-on", None),
        ("accelerate/accumulation-loses-to-config", "`train_batch_size` not found in kwargs"),
    ],
)
def test_only_the_trainer_can_fill_it_in(example, error, replay, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "rules" / example / "good", tmp_path / "job"))
    path = tmp_path / "job" / "ds_config.json"
    config = json.loads(path.read_text()) | {"train_batch_size": "auto"}
    del config[MICRO]
    path.write_text(json.dumps(config))

    report = zdoctor.check(".", gpus=2)
    assert "batch-size-missing" not in undecided(report)
    assert found(report) == ["error batch-size-missing"] * bool(error)
    failure, output = replay(path.parent)
    assert error in failure + output if error else failure is None
