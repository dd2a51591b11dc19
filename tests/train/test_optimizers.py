"""Optimizers and schedulers that a config names by import path."""

import pytest
import torch
from training import CONFIG, config_from, curve, train_along, usage_error

import zdoctor
from zdoctor.train import launcher
from zdoctor.train.data import RandomWindowLoader
from zdoctor.train.gpt import GPT


def job_with(**optimizer):
    model = {key: getattr(CONFIG.model, key) for key in ("layers", "width", "heads", "context")}
    return config_from(steps=9, model=model, data={"global_batch": 4}, optimizer=optimizer)


@pytest.mark.parametrize(
    ("name", "arguments"), [("NAdam", {"eps": 1e-6}), ("RMSprop", {"momentum": 0.5, "eps": 1e-6})]
)
def test_every_engine_follows_a_plain_loop(name, arguments, on_ranks, tmp_path):
    scheduler = "torch.optim.lr_scheduler:CosineAnnealingLR"
    job = job_with(factory=f"torch.optim:{name}", arguments=arguments, scheduler=scheduler, lr=1e-3)
    torch.manual_seed(job.seed)
    model, batches, expected = GPT(job.model), RandomWindowLoader(job, 0, 1), []
    optimizer = getattr(torch.optim, name)(model.parameters(), 1e-3, weight_decay=0.01, **arguments)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    for step in range(1, 10):
        optimizer.zero_grad()
        (loss := model(torch.cat(batches.micro_batches(step)))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        expected.append(loss.item())
    route = "zero2:2 zero2:2 fsdp1:2 zero3:2 fsdp2:2 zero0:2 ddp:2 zero1:2 ddp:1"
    assert train_along(on_ranks, tmp_path, route, job, 1) == pytest.approx(expected, abs=1e-4)


def test_an_optimizer_that_needs_shapes_runs_only_where_it_gets_them(on_ranks, tmp_path):
    job = job_with(factory="torch.optim:Adafactor")
    straight = curve(on_ranks(tmp_path / "a", "ddp", 1, range(1, 5), job))
    changing = train_along(on_ranks, tmp_path / "b", "ddp:2 zero0:2 zero0:1 ddp:2", job, 1)
    assert changing == pytest.approx(straight, abs=1e-5)
    for strategy in ("fsdp1", "zero2"):
        outcome = on_ranks(tmp_path / "c", strategy, 2, range(1, 2), job)
        assert "silently train something else" in launcher.unsupported_reason(outcome)


def test_a_scheduler_gets_the_runs_lengths(on_ranks, tmp_path):
    job = job_with(scheduler="transformers:get_linear_schedule_with_warmup", lr=0.6, warmup_steps=3)
    steps = on_ranks(tmp_path, "ddp", 1, range(1, 6), job).of_kind("step")
    assert [step["lr"] for step in steps] == pytest.approx([0, 0.2, 0.4, 0.6, 0.5])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"factory": "torch.optim:Adam", "arguments": {"beta": 1}}, "rejects its arguments"),
        ({"scheduler": "torch.optim.lr_scheduler:ReduceLROnPlateau"}, "only on the step"),
        (
            {
                "scheduler": "torch.optim.lr_scheduler:OneCycleLR",
                "scheduler_arguments": {"max_lr": 1},
            },
            "also changes the momentum",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(keys, words, on_ranks, tmp_path):
    assert words in usage_error(on_ranks(tmp_path, "ddp", 1, range(1, 2), job_with(**keys)))


def test_an_option_that_the_factory_would_not_get_is_refused():
    with pytest.raises(zdoctor.UsageError, match=r"optimizer\.beta2 is 0\.9, not left out"):
        job_with(factory="torch.optim:Adam", beta2=0.9)
