"""The user's callbacks and their saved state, on real CPU ranks."""

import json

import pytest
from training import curve, train_along, usage_error
from user_model_runs import user_config

from zdoctor.train.checkpoint.rank_files import rank_state
from zdoctor.train.checkpoint.run_dir import find_checkpoint


def test_callbacks_are_called_saved_and_can_stop_the_run(on_ranks, tmp_path):
    job = user_config(
        callbacks={"own:Recorder": {"stop_at": 5}},
        validation={"factory": "own:points", "every": 4},
        checkpoint={"every": 4},
    )
    losses = train_along(on_ranks, tmp_path, "zero2:2", job)
    losses += curve(on_ranks(tmp_path, "fsdp2", 3, range(3, 31), job))
    saved = find_checkpoint(tmp_path, print)
    assert saved.step == len(losses) == 5
    assert rank_state(saved.path, 2)["callbacks"]["Recorder"]["losses"] == losses
    assert json.loads((tmp_path / "hooks1.json").read_text()) == [
        *("start 2", "validation 4", "checkpoint 4", "validation 5", "checkpoint 5")
    ]


@pytest.mark.parametrize(("spoil_at", "steps"), [(0, 0), (1, 2)])
def test_a_state_that_cannot_be_saved_is_reported(on_ranks, tmp_path, spoil_at, steps):
    job = user_config(callbacks={"own:Recorder": {"spoil_at": spoil_at}})
    outcome = on_ranks(tmp_path, "ddp", 2, range(1, 3), job)
    assert "Recorder.state_dict()['more'][1]['key'] is a function" in usage_error(outcome)
    assert len(outcome.of_kind("step")) == steps
    assert not steps or find_checkpoint(tmp_path, print).step == steps
