"""Resuming checkpoints across engines and world sizes, on real CPU ranks."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint.format_utils
from training import CONFIG, bare_loop, curve, editing_checkpoint

from zdoctor.model.errors import UsageError
from zdoctor.train.checkpoint.readers import open_state
from zdoctor.train.checkpoint.run_dir import find_checkpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint"
)


def state_in(folder):
    return open_state(find_checkpoint(folder, print))


@pytest.mark.parametrize(
    ("precision", "tolerance", "route"),
    [
        (
            "fp32",
            1e-5,
            "zero2:2 zero2:3 fsdp2:4 zero3:2 zero3:4 fsdp1:2 zero1:4 ddp:1 zero0:2 zero3:1 fsdp2:1",
        ),
        ("bf16", 2e-2, "zero1:2 zero0:1 zero3:2 fsdp2:2 zero2:1"),
        ("fp16", 5e-3, "ddp:1 zero3:2 zero0:2 zero2:1 fsdp1:2"),
    ],
    ids=["fp32", "bf16", "fp16"],
)
def test_resuming_across_engines_keeps_the_loss_curve(
    on_ranks, tmp_path, precision, tolerance, route
):
    losses = []
    for leg in route.split():
        strategy, ranks = leg.split(":")
        steps = range(len(losses) + 1, len(losses) + 3)
        losses += curve(
            on_ranks(tmp_path / "run", strategy, int(ranks), steps, precision=precision)
        )
        state = state_in(tmp_path / "run")
        assert {state.optimizer_state(name)["step"].item() for name in state.names} == {len(losses)}
    expected = bare_loop(CONFIG, len(losses))
    assert losses == pytest.approx(expected, abs=tolerance)


def test_the_loss_scale_and_master_weights_survive_a_change_of_engine(on_ranks, tmp_path):
    curve(on_ranks(tmp_path, "ddp", 1, range(1, 2), precision="fp16"))
    # A scale this high overflows, so no step after this one moves a weight.
    with editing_checkpoint(tmp_path) as checkpoint:
        torch.distributed.checkpoint.format_utils.dcp_to_torch_save(checkpoint, tmp_path / "whole")
        whole = torch.load(tmp_path / "whole")
        whole["scaler"]["scale"] = 2.0**40
        torch.distributed.checkpoint.save(whole, checkpoint_id=checkpoint, no_dist=True)
    for step, strategy in enumerate(["zero2", "zero3", "fsdp2"], 2):
        curve(on_ranks(tmp_path, strategy, 2, range(step, step + 1), precision="fp16"))
        state = state_in(tmp_path)
        assert 2.0**37 <= state.loss_scale <= 2.0**40
        assert all(torch.equal(state.weight(name), whole["model"][name]) for name in whole["model"])


def test_a_flipped_bit_is_noticed(saved_by, tmp_path):
    shutil.copytree(saved_by("zero2"), tmp_path, dirs_exist_ok=True)
    shard = next(tmp_path.rglob("*rank_1*optim_states.pt"))
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    for folder in (tmp_path, shard.parent.parent):
        with pytest.raises(UsageError, match=f"{shard.name} has changed since it was saved"):
            find_checkpoint(folder, print)


@pytest.mark.parametrize("strategy", ["zero2", "fsdp2"])
def test_a_checkpoint_of_format_1_resumes(on_ranks, saved_by, strategy, tmp_path):
    shutil.copytree(saved_by("zero2"), tmp_path, dirs_exist_ok=True)
    [path] = tmp_path.rglob("zdoctor.json")
    manifest = json.loads(path.read_text())
    job = manifest["job"]
    del manifest["crc32"], job["activation_checkpointing"], job["shard_ranks"], job["offload"]
    for key in ("clip_value", "name", "momentum", "decay"):
        del job["optimizer"][key]
    path.write_text(json.dumps({**manifest, "format": 1}))
    assert find_checkpoint(tmp_path, print).config == replace(CONFIG, strategy="zero2")
    resumed = curve(on_ranks(tmp_path, strategy, 2, range(4, 6)))
    expected = bare_loop(CONFIG, 5)
    assert resumed == pytest.approx(expected[3:], abs=1e-5)
