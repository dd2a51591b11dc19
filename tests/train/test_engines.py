"""Each of the trainer's settings under each engine, compared with a plain loop.

SGD is used where possible, since Adam would hide a wrongly scaled gradient.
"""

import contextlib
from dataclasses import replace

import pytest
import torch
from training import CONFIG, bare_loop, config_from, curve, train_along

from zdoctor.instrument.world import World
from zdoctor.model.train_config import STRATEGIES, UNSHARDED, OffloadSettings, OptimizerSettings
from zdoctor.train import engines, launcher, models
from zdoctor.train.checkpoint.readers import distcp
from zdoctor.train.checkpoint.readers.zero import open_files
from zdoctor.train.data import RandomWindowLoader
from zdoctor.train.user_code import UserCode

SGD = OptimizerSettings(name="sgd", lr=0.3, clip_norm=0.5, decay="linear")


def assert_matches_plain_loop(on_ranks, folder, route, **settings):
    losses = []
    for strategy, ranks in route:
        steps = range(len(losses) + 1, len(losses) + 4)
        losses += curve(on_ranks(folder, strategy, ranks, steps, **settings))
    assert losses == pytest.approx(bare_loop(replace(CONFIG, **settings), len(losses)), abs=1e-5)
    return losses


@pytest.mark.older
def test_sgd_and_activation_checkpointing_under_every_engine(on_ranks, tmp_path):
    route = [(strategy, 2) for strategy in (*STRATEGIES, "fsdp1")]
    assert_matches_plain_loop(
        on_ranks, tmp_path, route, optimizer=SGD, activation_checkpointing=True
    )


def test_an_optimizer_without_state_resumes(on_ranks, tmp_path):
    route = [("fsdp1", 2), ("fsdp2", 2), ("zero2", 2), ("zero3", 1), ("ddp", 1), ("fsdp1", 2)]
    assert_matches_plain_loop(on_ranks, tmp_path, route, optimizer=replace(SGD, momentum=0))


def test_a_fused_optimizer_with_loss_scaling(on_ranks, tmp_path):
    job = replace(CONFIG, optimizer=OptimizerSettings(fused=True), precision="fp16")
    losses = train_along(on_ranks, tmp_path, "zero3:2 fsdp1:2 fsdp2:2 zero0:2", job)
    assert losses == pytest.approx(bare_loop(CONFIG, 8), abs=5e-3)


@pytest.mark.slow
def test_compiled_blocks(on_ranks, tmp_path):
    assert_matches_plain_loop(on_ranks, tmp_path, [("fsdp2", 2)], compile=True)


def test_clipping_by_value(on_ranks, tmp_path):
    route, clipped = [("ddp", 2), ("fsdp1", 2), ("fsdp2", 2)], replace(SGD, clip_value=0.01)
    losses = assert_matches_plain_loop(on_ranks, tmp_path, route, optimizer=clipped)
    assert losses != pytest.approx(bare_loop(replace(CONFIG, optimizer=SGD), 9), abs=1e-2)


@pytest.mark.parametrize(
    ("offload", "route"),
    [
        (OffloadSettings(True, False), [("zero1", 2), ("zero2", 2), ("zero2", 2), ("zero3", 2)]),
        (OffloadSettings(True, True), [("zero3", 2), ("zero3", 2), ("zero3", 1)]),
    ],
    ids=["optimizer", "both"],
)
def test_offload(on_ranks, tmp_path, offload, route):
    assert_matches_plain_loop(on_ranks, tmp_path, route, optimizer=SGD, offload=offload)
    files = dict(open_files(max((tmp_path / "checkpoints").iterdir())))
    used = next(saved for name, saved in files.items() if "model" in name)["ds_config"]
    assert "offload_optimizer" in used["zero_optimization"]
    assert ("offload_param" in used["zero_optimization"]) == offload.parameters


@pytest.mark.requires("deepspeed>=0.15.2,<0.19")
def test_an_offload_that_would_drop_micro_batches_is_refused(on_ranks, tmp_path):
    outcome = on_ranks(tmp_path, "zero2", 2, range(1, 2), offload=OffloadSettings(True, False))
    assert "first and last micro-batch" in launcher.unsupported_reason(outcome)


def test_hybrid_sharding_splits_each_weight_within_a_group(on_ranks, tmp_path):
    assert_matches_plain_loop(on_ranks, tmp_path, [("fsdp2", 4)] * 2, optimizer=SGD, shard_ranks=2)
    stored = distcp.SafeReader(
        max((tmp_path / "checkpoints").iterdir())
    ).metadata.state_dict_metadata
    assert len(stored["model.head.weight"].chunks) == 2


@pytest.mark.parametrize(
    ("strategy", "message"),
    [("fsdp2", "must divide the number of ranks, 2"), ("ddp", "only fsdp2")],
)
def test_an_unsupported_setting_is_not_ignored(on_ranks, strategy, message, tmp_path):
    assert message in launcher.unsupported_reason(
        on_ranks(tmp_path, strategy, 2, range(1, 2), shard_ranks=3)
    )


def test_a_step_reads_nothing_from_the_device(monkeypatch):
    """A meta tensor has no values, so any read of one would raise."""
    monkeypatch.setattr(torch, "autocast", lambda *_: contextlib.nullcontext())
    world = World(0, 1, torch.device("meta"))
    job = config_from(optimizer={"clip_value": 0.1})
    job = replace(job, strategy=UNSHARDED)
    engine = engines.create(models.build(job, UserCode(), None), job, world)
    loss = engine.accumulate(RandomWindowLoader(job, 0, 1).micro_batches(1)[0], 1.0, True)
    assert (loss.is_meta, engine.step(0.1)) == (True, True)
