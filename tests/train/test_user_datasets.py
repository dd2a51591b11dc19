"""The user's map-style and iterable datasets, on real CPU ranks."""

from dataclasses import replace

import own
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate
from training import curve, train_along, usage_error
from user_model_runs import metrics, plain_loop, user_config

from zdoctor.model.train_config import STRATEGIES
from zdoctor.train.checkpoint.export import export
from zdoctor.train.checkpoint.rank_files import rank_state
from zdoctor.train.checkpoint.run_dir import find_checkpoint


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_last_batch_of_one_sample_and_validation(on_ranks, tmp_path, strategy):
    validation = {"factory": "own:points", "arguments": {"count": 15, "seed": 1}, "every": 2}
    job = user_config(data={"epochs": 1}, validation=validation)
    outcome = on_ranks(tmp_path, strategy, 2, range(1, 31), job)
    expected, model = plain_loop(job, 4)
    assert curve(outcome) == pytest.approx(expected, abs=1e-5)
    assert {(end["step"], end["reason"]) for end in outcome.of_kind("ended")} == {(4, "data")}

    validations = [line for line in metrics(tmp_path) if "loss" not in line]
    assert [line["step"] for line in validations] == [2, 4]
    loss = own.error(model, own.points(15, 1).tensors).item()
    assert validations[-1]["validation_loss"] == pytest.approx(loss, abs=1e-5)
    export(find_checkpoint(tmp_path, print), tmp_path / "all.safetensors")
    weight = load_file(tmp_path / "all.safetensors")["again.weight"]
    torch.testing.assert_close(weight, model.again.weight, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("strategy", "data"),
    [("ddp", "own:NoisyPoints"), ("fsdp2", "own:shuffled_points"), ("zero3", "own:NoisyPoints")],
)
def test_a_resume_is_exact_with_dropout_and_random_data(on_ranks, tmp_path, strategy, data):
    job = user_config(model={"arguments": {"dropout": 0.5}}, data={"factory": data})
    straight = train_along(on_ranks, tmp_path / "straight", f"{strategy}:2", job, 6)
    validating = replace(
        job, validation=user_config(validation={"factory": data, "every": 2}).validation
    )
    assert (
        train_along(on_ranks, tmp_path / "resumed", f"{strategy}:2 " * 2, validating, 3) == straight
    )
    saved = find_checkpoint(tmp_path / "resumed", print).path
    assert not torch.equal(*(rank_state(saved, rank)["random"]["cpu"] for rank in (0, 1)))


def test_an_iterable_that_shuffles_itself_is_the_same_on_any_ranks(on_ranks, tmp_path):
    job = user_config(data={"factory": "own:shuffled_points"})
    alone = train_along(on_ranks, tmp_path / "alone", "ddp:1", job, 6)
    shared = train_along(on_ranks, tmp_path / "shared", "ddp:3 fsdp2:2", job, 3)
    assert shared == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "zero3"])
def test_ranks_with_uneven_data_stop_together(on_ranks, tmp_path, strategy):
    uneven = {"factory": "own:uneven_points", "arguments": {"counts": [40, 14]}}
    job = user_config(data={**uneven, "per_rank": True, "epochs": 1}, validation=uneven)
    outcome = on_ranks(tmp_path, strategy, 2, range(1, 31), job)
    assert len(curve(outcome)) == find_checkpoint(tmp_path, print).step == 3

    export(find_checkpoint(tmp_path, print), tmp_path / "all.safetensors")
    model = own.Regressor()
    model.load_state_dict(load_file(tmp_path / "all.safetensors"))
    everything = default_collate([*own.points(40, 0), *own.points(14, 1)])
    expected = own.error(model, everything).item()
    assert metrics(tmp_path)[-1]["validation_loss"] == pytest.approx(expected, abs=1e-5)


def test_a_read_error_saves_the_completed_steps(on_ranks, tmp_path):
    job = user_config(data={"factory": "own:failing_points", "arguments": {"after": 40}})
    message = usage_error(on_ranks(tmp_path, "fsdp2", 2, range(1, 31), job))
    assert "batch of step 4: OSError: the disk has gone" in message
    assert find_checkpoint(tmp_path, print).step == 3


def test_a_validation_read_error_is_raised_before_training(on_ranks, tmp_path):
    job = user_config(validation={"factory": "own:failing_points", "arguments": {"after": 40}})
    outcome = on_ranks(tmp_path, "ddp", 1, range(1, 31), job)
    assert "during set-up, rank 0 raised OSError: the disk has gone" in outcome.failure.detail
