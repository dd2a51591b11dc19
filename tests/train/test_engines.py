"""Each of the trainer's settings under each engine, against a bare loop.

SGD is used where it can be, since Adam would hide a gradient of the wrong size.
"""

from dataclasses import replace

import pytest
import torch
from training import JOB, along, bare_loop, curve

from zdoctor.model.train_config import STRATEGIES, OffloadSettings, OptimizerSettings
from zdoctor.train import launcher
from zdoctor.train.checkpoint.readers import distcp
from zdoctor.train.checkpoint.readers.zero import open_files
from zdoctor.train.gpt import GPT

SGD = OptimizerSettings(name="sgd", lr=0.3, clip_norm=0.5, decay="linear")


def follows_the_bare_loop(on_ranks, folder, route, **settings):
    losses = []
    for strategy, ranks in route:
        steps = range(len(losses) + 1, len(losses) + 4)
        losses += curve(on_ranks(folder, strategy, ranks, steps, **settings))
    assert losses == pytest.approx(bare_loop(replace(JOB, **settings), len(losses)), abs=1e-5)
    return losses


def test_sgd_and_recomputed_activations_under_every_engine(on_ranks, tmp_path):
    route = [(strategy, 2) for strategy in (*STRATEGIES, "fsdp1")]
    follows_the_bare_loop(on_ranks, tmp_path, route, optimizer=SGD, activation_checkpointing=True)


def test_an_optimizer_without_state_resumes(on_ranks, tmp_path):
    route = [("fsdp1", 2), ("fsdp2", 2), ("zero2", 2), ("zero3", 1), ("ddp", 1), ("fsdp1", 2)]
    follows_the_bare_loop(on_ranks, tmp_path, route, optimizer=replace(SGD, momentum=0))


def test_a_fused_optimizer_with_loss_scaling(on_ranks, tmp_path):
    job = replace(JOB, optimizer=OptimizerSettings(fused=True), precision="fp16")
    losses = along(on_ranks, tmp_path, "zero3:2 fsdp1:2 fsdp2:2 zero0:2", job)
    assert losses == pytest.approx(bare_loop(JOB, 8), abs=5e-3)


@pytest.mark.slow
def test_compiled_blocks(on_ranks, tmp_path):
    follows_the_bare_loop(on_ranks, tmp_path, [("fsdp2", 2)], compile=True)


def test_clipping_by_value(on_ranks, tmp_path):
    route, clipped = [("ddp", 2), ("fsdp1", 2), ("fsdp2", 2)], replace(SGD, clip_value=0.01)
    losses = follows_the_bare_loop(on_ranks, tmp_path, route, optimizer=clipped)
    assert losses != pytest.approx(bare_loop(replace(JOB, optimizer=SGD), 9), abs=1e-2)


@pytest.mark.parametrize(
    ("offload", "route"),
    [
        (OffloadSettings(True, False), [("zero1", 2), ("zero2", 2), ("zero2", 2), ("zero3", 2)]),
        (OffloadSettings(True, True), [("zero3", 2), ("zero3", 2), ("zero3", 1)]),
    ],
    ids=["optimizer", "both"],
)
def test_offload(on_ranks, tmp_path, offload, route):
    follows_the_bare_loop(on_ranks, tmp_path, route, optimizer=SGD, offload=offload)
    files = dict(open_files(max((tmp_path / "checkpoints").iterdir())))
    used = next(saved for name, saved in files.items() if "model" in name)["ds_config"]
    assert "offload_optimizer" in used["zero_optimization"]
    assert ("offload_param" in used["zero_optimization"]) == offload.parameters


def test_hybrid_sharding_splits_each_weight_within_a_group(on_ranks, tmp_path):
    follows_the_bare_loop(on_ranks, tmp_path, [("fsdp2", 4)] * 2, optimizer=SGD, shard_ranks=2)
    stored = distcp.SafeReader(
        max((tmp_path / "checkpoints").iterdir())
    ).metadata.state_dict_metadata
    assert len(stored["model.head.weight"].chunks) == 2


@pytest.mark.parametrize(
    ("strategy", "sentence"), [("fsdp2", "must divide 2 ranks"), ("ddp", "only fsdp2")]
)
def test_a_setting_that_cannot_be_honoured_is_not_ignored(on_ranks, strategy, sentence, tmp_path):
    assert sentence in launcher.unsupported(
        on_ranks(tmp_path, strategy, 2, range(1, 2), shard_ranks=3)
    )


def test_recomputing_keeps_fewer_activations():
    def kept(recomputes):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            GPT(replace(JOB.model, layers=8), recomputes)(torch.zeros(8, 10, dtype=torch.long))
        return sum(sizes)

    assert kept(True) < kept(False) / 3
