"""Combining the user's DeepSpeed config with the trainer's config."""

import json
import os

import pytest
from support import found, write
from training import bare_loop, config_from, curve, train_along

from zdoctor.frontends.trainer_config.config import load_config, load_setup
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.errors import UsageError
from zdoctor.train.checkpoint.readers.zero import open_files
from zdoctor.train.checkpoint.run_dir import find_checkpoint
from zdoctor.train.engines.zero_config import deepspeed_config

SMALL = {
    "model": {"layers": 1, "width": 21, "heads": 3, "context": 9},
    "data": {"global_batch": 12, "micro_batch": 2},
}
FOR_TRANSFORMERS = {
    "train_batch_size": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "overlap_comm": False},
}


def config_for_world_size(ranks, **keys):
    return load_setup(keys, [], Workspace(ranks, None, {}))[0]


def test_values_set_only_in_the_deepspeed_config_are_used():
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 5,
        "gradient_clipping": 0.3,
        "fp16": {"enabled": True, "loss_scale_window": 7},
        "optimizer": {"type": "Adam", "params": {"lr": 1e-5, "betas": [0.8, 0.95], "eps": 1e-6}},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    }
    job = config_for_world_size(4, deepspeed=config)
    assert (job.strategy, job.precision, job.offload.optimizer) == ("zero2", "fp16", True)
    assert (job.data.global_batch, job.split_batch(4)) == (60, (3, 5))
    settings = job.optimizer
    assert (settings.lr, settings.beta2, settings.eps, settings.clip_norm) == (
        1e-5,
        0.95,
        1e-6,
        0.3,
    )
    assert deepspeed_config(job, 4, 100)["fp16"]["loss_scale_window"] == 7


def test_a_micro_batch_alone_means_no_accumulation():
    job = config_for_world_size(8, deepspeed={"train_micro_batch_size_per_gpu": 6})
    assert (job.strategy, job.split_batch(8)) == ("zero0", (6, 1))


def test_auto_takes_the_trainers_value():
    job = config_from(deepspeed=FOR_TRANSFORMERS, precision="bf16", steps=77)
    used = deepspeed_config(job, 2, 100)
    assert "auto" not in json.dumps(used)
    assert (used["bf16"]["enabled"], used["scheduler"]["params"]["total_num_steps"]) == (True, 77)


def test_nvme_settings_are_passed_through():
    nvme = {"device": "nvme", "nvme_path": "/fast", "buffer_count": 9}
    zero = {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme}
    used = deepspeed_config(
        config_from(deepspeed={"zero_optimization": zero, "aio": {"queue_depth": 4}}), 2, 100
    )
    assert zero.items() <= used["zero_optimization"].items()
    assert used["aio"] == {"queue_depth": 4}


@pytest.mark.parametrize(
    ("ours", "theirs", "values"),
    [
        (
            {"strategy": "zero2"},
            {"zero_optimization": {"stage": 3}},
            ["stage is 3", 'strategy, which is "zero2"'],
        ),
        ({"strategy": "ddp"}, {"steps_per_print": 5}, ["deepspeed is given", "strategy is ddp"]),
        ({"precision": "bf16"}, {"fp16": {"enabled": True}}, ["fp16.enabled is true", '"bf16"']),
        ({"precision": "bf16"}, {"bf16": {"enabled": False}}, ["bf16.enabled is false", '"bf16"']),
        ({}, {"bf16": {"enabled": True}, "fp16": {"enabled": True}}, ["bf16.enabled", '"fp16"']),
        ({"optimizer": {"clip_norm": 2}}, {"gradient_clipping": 0.5}, ["is 0.5", "which is 2"]),
        (
            {"optimizer": {"lr": 0.25}},
            {"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}},
            ["is 0.5", "0.25"],
        ),
        (
            {"optimizer": {"decay": "linear"}},
            {"scheduler": {"type": "WarmupLR"}},
            ['"WarmupLR"', '"linear"'],
        ),
        ({"data": {"global_batch": 8}}, {"train_batch_size": 32}, ["is 32", "which is 8"]),
        (SMALL, {"gradient_accumulation_steps": 5}, ["is 5, not 3", "global_batch is 12"]),
        (
            {"offload": {"optimizer": False}},
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
            ['"cpu"', "false"],
        ),
        ({}, {"optimizer": {"type": "Lamb"}}, ['"Lamb"', "Adam, AdamW or SGD"]),
        ({}, {"optimizer": {"type": "SGD", "params": {"nesterov": True}}}, ["nesterov is true"]),
    ],
)
def test_a_conflict_names_both_values(ours, theirs, values):
    with pytest.raises(UsageError) as error:
        config_for_world_size(2, deepspeed=theirs, **ours)
    assert all(value in str(error.value) for value in values), error.value


def test_a_config_file_is_loaded_overridden_and_checked(check, tmp_path):
    files = {
        "jobs/a.yaml": "zdoctor: 1\ndeepspeed: ds.json\noptimizer: {clip_norm: 2}\n",
        "jobs/ds.json": {**FOR_TRANSFORMERS, "gradient_clipping": 0.5},
    }
    report = check(files, gpus=2)
    assert (found(report), report.findings[0].at.path) == (["error invalid-value"], "jobs/ds.json")
    job = load_config("jobs/a.yaml", ["deepspeed.gradient_clipping=2"])
    assert (job.strategy, job.deepspeed["zero_optimization"]["overlap_comm"]) == ("zero3", False)
    assert found(check({"jobs/ds.json": FOR_TRANSFORMERS}, gpus=2)) == []
    for content, message in [(None, "ds.json does not exist"), ("{", "ds.json:1")]:
        (tmp_path / "jobs/ds.json").unlink(missing_ok=True)
        write(tmp_path, {"jobs/ds.json": content} if content else {})
        with pytest.raises(UsageError, match=message):
            load_config("jobs/a.yaml")


def test_deepspeed_gets_the_config_and_its_scheduler_sets_the_learning_rate(on_ranks, tmp_path):
    scheduler = {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}}
    config = {"zero_optimization": {"stage": 2, "reduce_scatter": False}, "scheduler": scheduler}
    job = config_from(deepspeed=config, optimizer={"lr": 0.04}, **SMALL)
    train_along(on_ranks, tmp_path, "zero2:2 zero2:2 zero2:1", job)
    learning_rates = [
        json.loads(line)["lr"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ]
    # As in a loop that leaves the scheduler to DeepSpeed, which steps it after the optimizer.
    assert learning_rates == pytest.approx([0, 0, 0.01, 0.02, 0.03, 0.04])
    saved = dict(open_files(find_checkpoint(tmp_path, print).path))["mp_rank_00_model_states.pt"]
    assert saved["ds_config"]["zero_optimization"]["reduce_scatter"] is False


@pytest.mark.parametrize("width", [21, 24], ids=["padded", "aligned"])
def test_round_robin_gradients_reshard_correctly(on_ranks, tmp_path, width):
    keys = {**SMALL, "model": {**SMALL["model"], "width": width}}
    job = config_from(deepspeed={"zero_optimization": {"round_robin_gradients": True}}, **keys)
    losses = train_along(on_ranks, tmp_path, "zero2:2 zero1:3 zero3:1", job)
    assert losses == pytest.approx(bare_loop(job, 6), abs=1e-5)


@pytest.mark.skipif(
    not os.environ.get("ZDOCTOR_TEST_NVME"),
    reason="set ZDOCTOR_TEST_NVME=1: it needs libaio-dev, and DeepSpeed compiles for minutes",
)
def test_nvme_offload_resumes_under_the_same_and_other_engines(on_ranks, tmp_path):
    # Only a buffer of a mebibyte or more goes to NVMe. Here the last one is smaller.
    nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    zero = {"stage": 3, "sub_group_size": 500_000, "offload_optimizer": nvme}
    zero["offload_param"] = {**nvme, "buffer_size": 2_000_000, "buffer_count": 12, "max_in_cpu": 0}
    keys = {"model": {"width": 512, "layers": 1}, "optimizer": {"lr": 3e-4}}
    plain, swapping, losses = (
        config_from(**keys),
        config_from(**keys, deepspeed={"zero_optimization": zero}),
        [],
    )
    for strategy, ranks, job in [("zero3", 2, swapping)] * 2 + [
        ("ddp", 1, plain),
        ("zero3", 1, swapping),
    ]:
        losses += curve(
            on_ranks(
                tmp_path / "run", strategy, ranks, range(len(losses) + 1, len(losses) + 4), job
            )
        )
    assert losses == pytest.approx(bare_loop(plain, 12), abs=1e-4)
    assert list((tmp_path / "run").rglob("exp_avg-*.swp"))
