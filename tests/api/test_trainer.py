"""`zdoctor.Trainer` with objects in place of import paths."""

import subprocess
import sys
import threading

import pytest
from support import ROOT

import zdoctor

SPIRALS = ROOT / "examples" / "own-model"


@pytest.mark.slow
def test_the_example_that_passes_objects(tmp_path):
    done = subprocess.run(
        [sys.executable, SPIRALS / "spirals.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    best, right = (float(word.strip(";%")) for word in done.stdout.split() if word[0].isdigit())
    assert best < 0.2
    assert right > 90


def test_mistakes_are_reported_before_any_rank_starts(tmp_path):
    with pytest.raises(zdoctor.UsageError, match=r"the config: optimizer.lrr .* did you mean lr"):
        zdoctor.Trainer({"optimizer": {"lrr": 1}})
    with pytest.raises(zdoctor.UsageError, match=r"model\.loss is"):
        zdoctor.Trainer(loss=lambda model, batch: 0)
    trainer = zdoctor.Trainer(data=[threading.Lock()], cpu=1, output=tmp_path)
    with pytest.raises(zdoctor.UsageError, match="data cannot be sent to the ranks"):
        trainer.fit()
    with pytest.raises(zdoctor.UsageError, match="no data to evaluate on"):
        trainer.evaluate()
