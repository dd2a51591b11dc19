"""A user's own model, loss, dataset and callbacks, on real CPU ranks."""

import json
from dataclasses import replace

import numpy as np
import own
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate
from training import along, curve, job_of, refusal

from zdoctor.model.train_config import STRATEGIES
from zdoctor.train.checkpoint.export import export
from zdoctor.train.checkpoint.rank_files import rank_state
from zdoctor.train.checkpoint.run_dir import find_checkpoint
from zdoctor.train.schedule import learning_rate

SGD = {"name": "sgd", "lr": 0.1, "clip_norm": 0.5, "weight_decay": 0.1}
EVERY_ENGINE = "zero3:2 zero3:2 fsdp1:2 zero2:2 fsdp2:3 zero0:2 zero1:3 ddp:2 zero3:1 fsdp1:1"


def own_job(model=(), data=(), optimizer=SGD, **keys):
    return job_of(
        model={"factory": "own:Regressor", "loss": "own:error", **dict(model)},
        data={"factory": "own:points", "global_batch": 12, "micro_batch": 2, **dict(data)},
        optimizer=optimizer,
        **keys,
    )


def by_hand(job, steps):
    """The losses and the model of a plain loop over `own.points`."""
    torch.manual_seed(job.seed)
    model, points, settings, losses = (
        own.Regressor(**job.model.arguments),
        own.points(),
        job.optimizer,
        [],
    )
    passes = (np.random.default_rng([0, n]).permutation(37) for n in range(job.data.epochs or 9))
    order = [int(index) for each in passes for index in each]
    spared = settings.weight_decay_on == "matrices"
    groups = [
        {
            "params": [each],
            "weight_decay": 0 if spared and each.dim() < 2 else settings.weight_decay,
        }
        for each in model.parameters()
    ]
    if settings.name == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(
            groups, betas=(settings.beta1, settings.beta2), eps=settings.eps
        )
    for step in range(1, steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(job, step)
        loss = own.error(model, default_collate([points[i] for i in order[12 * step - 12 :][:12]]))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses, model


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_frozen_and_tied_weights_and_buffers_pass_through_every_engine(on_ranks, tmp_path):
    optimizer = {"lr": 0.02, "weight_decay": 0.5, "weight_decay_on": "matrices", "beta2": 0.9}
    job = own_job(optimizer=optimizer, activation_checkpointing=True)
    losses = along(on_ranks, tmp_path, EVERY_ENGINE, job)
    expected, model = by_hand(job, len(losses))
    assert losses == pytest.approx(expected, abs=1e-5)

    export(find_checkpoint(tmp_path, print), tmp_path / "all.safetensors")
    exported = load_file(tmp_path / "all.safetensors")
    # Each rank counts its own micro-batches: 3 a step on two ranks, 2 on three, and 6 alone.
    model.calls.fill_(2 * (6 * 3 + 2 * 2 + 2 * 6))
    torch.testing.assert_close(exported, dict(model.state_dict()), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("precision", "gap"), [("bf16", 3e-2), ("fp16", 3e-3)])
def test_float_inputs_in_half_precision(on_ranks, tmp_path, precision, gap):
    job = own_job(precision=precision)
    losses = along(on_ranks, tmp_path, "zero0:2 zero3:2 fsdp1:2 zero2:2 fsdp2:2", job)
    assert losses == pytest.approx(by_hand(job, len(losses))[0], abs=gap)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_last_batch_of_one_sample_and_validation(on_ranks, tmp_path, strategy):
    validation = {"factory": "own:points", "arguments": {"count": 15, "seed": 1}, "every": 2}
    job = own_job(data={"epochs": 1}, validation=validation)
    outcome = on_ranks(tmp_path, strategy, 2, range(1, 31), job)
    expected, model = by_hand(job, 4)
    assert curve(outcome) == pytest.approx(expected, abs=1e-5)
    assert {(end["step"], end["reason"]) for end in outcome.of_kind("ended")} == {(4, "data")}

    validations = [line for line in metrics(tmp_path) if "loss" not in line]
    assert [line["step"] for line in validations] == [2, 4]
    loss = own.error(model, own.points(15, 1).tensors).item()
    assert validations[-1]["validation_loss"] == pytest.approx(loss, abs=1e-5)
    export(find_checkpoint(tmp_path, print), tmp_path / "all.safetensors")
    weight = load_file(tmp_path / "all.safetensors")["again.weight"]
    torch.testing.assert_close(weight, model.again.weight, atol=1e-5, rtol=0)


def test_evaluate_and_predict_from_zero3_on_other_ranks(on_ranks, tmp_path):
    validation = {"factory": "own:points", "arguments": {"count": 13, "seed": 1}}
    job = own_job(model={"predict": "own:answers"}, validation=validation)
    along(on_ranks, tmp_path, "zero3:2", job)
    model, held_out = by_hand(job, 2)[1], own.points(13, 1).tensors
    saved, output = find_checkpoint(tmp_path, print).path, tmp_path / "answers"

    [score, *_] = on_ranks.task("evaluate", "zero3", 3, job, checkpoint=saved).of_kind("score")
    assert score["samples"] == 13
    assert score["loss"] == pytest.approx(own.error(model, held_out).item(), abs=1e-5)
    asked = {"checkpoint": saved, "prompts": None, "max_new_tokens": 1, "output": output}
    assert on_ranks.task("predict", "fsdp2", 2, job, **asked).failure is None
    rows = [json.loads(line)["prediction"] for line in output.read_text().splitlines()]
    assert rows == pytest.approx(model(held_out[0]).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("strategy", "data"),
    [("ddp", "own:NoisyPoints"), ("fsdp2", "own:shuffled_points"), ("zero3", "own:NoisyPoints")],
)
def test_a_resume_is_exact_with_dropout_and_random_data(on_ranks, tmp_path, strategy, data):
    job = own_job(model={"arguments": {"dropout": 0.5}}, data={"factory": data})
    straight = along(on_ranks, tmp_path / "straight", f"{strategy}:2", job, 6)
    validating = replace(
        job, validation=own_job(validation={"factory": data, "every": 2}).validation
    )
    assert along(on_ranks, tmp_path / "resumed", f"{strategy}:2 " * 2, validating, 3) == straight
    saved = find_checkpoint(tmp_path / "resumed", print).path
    assert not torch.equal(*(rank_state(saved, rank)["random"]["cpu"] for rank in (0, 1)))


def test_an_iterable_that_shuffles_itself_is_the_same_on_any_ranks(on_ranks, tmp_path):
    job = own_job(data={"factory": "own:shuffled_points"})
    alone = along(on_ranks, tmp_path / "alone", "ddp:1", job, 6)
    shared = along(on_ranks, tmp_path / "shared", "ddp:3 fsdp2:2", job, 3)
    assert shared == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "zero3"])
def test_ranks_with_uneven_data_stop_together(on_ranks, tmp_path, strategy):
    uneven = {"factory": "own:uneven_points", "arguments": {"counts": [40, 14]}}
    job = own_job(data={**uneven, "per_rank": True, "epochs": 1}, validation=uneven)
    outcome = on_ranks(tmp_path, strategy, 2, range(1, 31), job)
    assert len(curve(outcome)) == find_checkpoint(tmp_path, print).step == 3

    export(find_checkpoint(tmp_path, print), tmp_path / "all.safetensors")
    model = own.Regressor()
    model.load_state_dict(load_file(tmp_path / "all.safetensors"))
    everything = default_collate([*own.points(40, 0), *own.points(14, 1)])
    expected = own.error(model, everything).item()
    assert metrics(tmp_path)[-1]["validation_loss"] == pytest.approx(expected, abs=1e-5)


def test_data_that_fails_on_the_way_loses_no_step(on_ranks, tmp_path):
    job = own_job(data={"factory": "own:failing_points", "arguments": {"after": 40}})
    message = refusal(on_ranks(tmp_path, "fsdp2", 2, range(1, 31), job))
    assert "batch of step 4: OSError: the disk has gone" in message
    assert find_checkpoint(tmp_path, print).step == 3


def test_validation_data_that_fails_at_its_end_costs_no_training(on_ranks, tmp_path):
    job = own_job(validation={"factory": "own:failing_points", "arguments": {"after": 40}})
    outcome = on_ranks(tmp_path, "ddp", 1, range(1, 31), job)
    assert "during set-up, rank 0 raised OSError: the disk has gone" in outcome.failure.detail


def test_a_model_on_the_meta_device_starts_as_if_built_whole(on_ranks, tmp_path):
    def losses(strategy, on_meta):
        job = own_job(model={"factory": "own:stack", "arguments": {"on_meta": on_meta}})
        return along(on_ranks, tmp_path / strategy, f"{strategy}:2", job)

    whole = losses("ddp", False)
    for strategy in ("fsdp1", "fsdp2", "zero3"):
        assert losses(strategy, True) == pytest.approx(whole, abs=1e-5)


def test_a_parameter_that_gets_no_gradient(on_ranks, tmp_path):
    job = own_job({"arguments": {"spare": True}}, optimizer={}, find_unused_parameters=True)
    losses = along(on_ranks, tmp_path, "ddp:2 ddp:2 fsdp2:2 zero2:2 ddp:2", job)
    assert losses == pytest.approx(by_hand(job, len(losses))[0], abs=1e-5)


def test_callbacks_are_called_saved_and_obeyed(on_ranks, tmp_path):
    job = own_job(
        callbacks={"own:Recorder": {"stop_at": 5}},
        validation={"factory": "own:points", "every": 4},
        checkpoint={"every": 4},
    )
    losses = along(on_ranks, tmp_path, "zero2:2", job)
    losses += curve(on_ranks(tmp_path, "fsdp2", 3, range(3, 31), job))
    saved = find_checkpoint(tmp_path, print)
    assert saved.step == len(losses) == 5
    assert rank_state(saved.path, 2)["callbacks"]["Recorder"]["losses"] == losses
    assert json.loads((tmp_path / "hooks1.json").read_text()) == [
        *("start 2", "validation 4", "checkpoint 4", "validation 5", "checkpoint 5")
    ]


@pytest.mark.parametrize(("spoil_at", "steps"), [(0, 0), (1, 2)])
def test_a_state_that_cannot_be_saved_is_named(on_ranks, tmp_path, spoil_at, steps):
    job = own_job(callbacks={"own:Recorder": {"spoil_at": spoil_at}})
    outcome = on_ranks(tmp_path, "ddp", 2, range(1, 3), job)
    assert "Recorder.state_dict()['more'][1]['key'] is a function" in refusal(outcome)
    assert len(outcome.of_kind("step")) == steps
    assert not steps or find_checkpoint(tmp_path, print).step == steps


@pytest.mark.parametrize(
    ("keys", "sentence"),
    [
        ({"model": {"factory": "owm:Regressor"}}, "there is no module owm"),
        ({"model": {"factory": "own:Regresor"}}, "own has no Regresor"),
        ({"model": {"factory": "gone.py:Net"}}, "there is no file gone.py"),
        ({"model": {"arguments": {"depth": 3}}}, "unexpected keyword argument 'depth'"),
        ({"model": {"factory": "own:points"}}, "TensorDataset, not a torch.nn.Module"),
        ({"model": {"factory": "own:bare_meta_parameter"}}, "has no reset_parameters"),
        ({"model": {"loss": "own:answers"}}, "a tensor of shape [2], not a tensor of one number"),
        ({"model": {"blocks": ["Layers"]}}, "did you mean Layer?"),
        ({"data": {"arguments": {"count": 0}}}, "own:points has no samples"),
        ({"data": {"factory": "own:Regressor"}}, "Regressor, not a dataset"),
        ({"validation": {"factory": "own:points", "arguments": {"count": 0}}}, "has no samples"),
        ({"callbacks": ["own:Regressor"]}, "not a zdoctor.Callback"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(on_ranks, tmp_path, keys, sentence):
    outcome = on_ranks(tmp_path, "ddp", 1, range(1, 3), own_job(**keys))
    assert sentence in refusal(outcome)
    assert not outcome.of_kind("step")


def test_a_checkpoint_of_another_model_is_refused(on_ranks, tmp_path):
    along(on_ranks, tmp_path, "ddp:1", own_job())
    shallower = own_job(model={"arguments": {"layers": 1}})
    message = refusal(on_ranks(tmp_path, "ddp", 1, range(3, 4), shallower))
    assert "layers.1.linear.weight is [7, 7] there, and missing here" in message
