"""The user's model and loss under each engine, on real CPU ranks."""

import pytest
import torch
from safetensors.torch import load_file
from training import train_along, usage_error
from user_model_runs import plain_loop, user_config

from zdoctor.train.checkpoint.export import export
from zdoctor.train.checkpoint.run_dir import find_checkpoint

EVERY_ENGINE = "zero3:2 zero3:2 fsdp1:2 zero2:2 fsdp2:3 zero0:2 zero1:3 ddp:2 zero3:1 fsdp1:1"


def test_frozen_and_tied_weights_and_buffers_pass_through_every_engine(on_ranks, tmp_path):
    optimizer = {"lr": 0.02, "weight_decay": 0.5, "weight_decay_on": "matrices", "beta2": 0.9}
    job = user_config(optimizer=optimizer, activation_checkpointing=True)
    losses = train_along(on_ranks, tmp_path, EVERY_ENGINE, job)
    expected, model = plain_loop(job, len(losses))
    assert losses == pytest.approx(expected, abs=1e-5)

    export(find_checkpoint(tmp_path, print), tmp_path / "all.safetensors")
    exported = load_file(tmp_path / "all.safetensors")
    # Each rank counts its own micro-batches: 3 a step on two ranks, 2 on three, and 6 alone.
    model.calls.fill_(2 * (6 * 3 + 2 * 2 + 2 * 6))
    torch.testing.assert_close(exported, dict(model.state_dict()), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("precision", "gap"), [("bf16", 3e-2), ("fp16", 3e-3)])
def test_float_inputs_in_half_precision(on_ranks, tmp_path, precision, gap):
    job = user_config(precision=precision)
    losses = train_along(on_ranks, tmp_path, "zero0:2 zero3:2 fsdp1:2 zero2:2 fsdp2:2", job)
    assert losses == pytest.approx(plain_loop(job, len(losses))[0], abs=gap)


def test_a_model_on_the_meta_device_gets_the_same_initial_weights(on_ranks, tmp_path):
    def losses(strategy, on_meta):
        job = user_config(model={"factory": "own:stack", "arguments": {"on_meta": on_meta}})
        return train_along(on_ranks, tmp_path / strategy, f"{strategy}:2", job)

    whole = losses("ddp", False)
    for strategy in ("fsdp1", "fsdp2", "zero3"):
        assert losses(strategy, True) == pytest.approx(whole, abs=1e-5)


def test_a_parameter_that_gets_no_gradient(on_ranks, tmp_path):
    job = user_config({"arguments": {"spare": True}}, optimizer={}, find_unused_parameters=True)
    losses = train_along(on_ranks, tmp_path, "ddp:2 ddp:2 fsdp2:2 zero2:2 ddp:2", job)
    assert losses == pytest.approx(plain_loop(job, len(losses))[0], abs=1e-5)


def test_a_checkpoint_of_a_different_model_is_rejected(on_ranks, tmp_path):
    train_along(on_ranks, tmp_path, "ddp:1", user_config())
    shallower = user_config(model={"arguments": {"layers": 1}})
    message = usage_error(on_ranks(tmp_path, "ddp", 1, range(3, 4), shallower))
    assert "layers.1.linear.weight is [7, 7] in the checkpoint, but missing in the" in message
