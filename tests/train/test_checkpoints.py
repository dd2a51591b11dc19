"""Checkpoints across engines and rank counts, on real CPU ranks that fork from one process."""

import contextlib
import json
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint.format_utils
from safetensors.torch import load_file
from support import faulty, run
from training import JOB, bare_loop, curve

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import STRATEGIES
from zdoctor.train.checkpoint.export import export
from zdoctor.train.checkpoint.readers import distcp, open_state
from zdoctor.train.checkpoint.run_dir import find_checkpoint
from zdoctor.train.data import Batches
from zdoctor.train.gpt import GPT

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint"
)


@pytest.fixture(scope="module")
def saved_by(on_ranks, tmp_path_factory):
    """A run of three steps on two ranks, made once."""
    runs = {}

    def get(strategy):
        if strategy not in runs:
            runs[strategy] = tmp_path_factory.mktemp(strategy)
            curve(on_ranks(runs[strategy], strategy, 2, range(1, 4)))
        return runs[strategy]

    return get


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
def test_a_run_handed_from_engine_to_engine_keeps_its_curve(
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
    expected = bare_loop(JOB, len(losses))
    assert losses == pytest.approx(expected, abs=tolerance)


def test_the_loss_scale_and_the_master_weights_are_handed_on(on_ranks, tmp_path):
    curve(on_ranks(tmp_path, "ddp", 1, range(1, 2), precision="fp16"))
    # A scale this high overflows, so no step after this one moves a weight.
    with rewriting(tmp_path) as checkpoint:
        torch.distributed.checkpoint.format_utils.dcp_to_torch_save(checkpoint, tmp_path / "whole")
        whole = torch.load(tmp_path / "whole")
        whole["scaler"]["scale"] = 2.0**40
        torch.distributed.checkpoint.save(whole, checkpoint_id=checkpoint, no_dist=True)
    for step, strategy in enumerate(["zero2", "zero3", "fsdp2"], 2):
        curve(on_ranks(tmp_path, strategy, 2, range(step, step + 1), precision="fp16"))
        state = state_in(tmp_path)
        assert 2.0**37 <= state.loss_scale <= 2.0**40
        assert all(torch.equal(state.weight(name), whole["model"][name]) for name in whole["model"])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_exported_weights_give_the_next_steps_loss(saved_by, strategy, tmp_path):
    export(find_checkpoint(saved_by(strategy), print), tmp_path / "gpt.safetensors")
    model = GPT(JOB.model)
    model.load_state_dict(load_file(tmp_path / "gpt.safetensors"))
    loss = model(torch.cat(Batches(JOB, 0, 1).micro_batches(4))).item()
    expected = bare_loop(JOB, 4)[-1]
    assert loss == pytest.approx(expected, abs=1e-5)


def test_export_needs_no_deepspeed_and_replaces_nothing_unasked(saved_by, tmp_path):
    output = tmp_path / "gpt.safetensors"
    output.write_text("mine")
    command = ["export", saved_by("zero3"), "--output", output]
    refused = run(*command)
    assert (refused.returncode, "--force" in refused.stderr, output.read_text()) == (
        2,
        True,
        "mine",
    )
    done = run(*command, "--force", env=faulty("without-deepspeed"))
    assert (done.returncode, done.stderr, "of step 3" in done.stdout) == (0, "", True)
    assert load_file(output).keys() == GPT(JOB.model).state_dict().keys()
    assert list(tmp_path.iterdir()) == [output]


def test_a_file_that_cannot_be_written_is_named(saved_by, tmp_path):
    with pytest.raises(UsageError, match=r"gone/a\.safetensors: No such file"):
        export(find_checkpoint(saved_by("ddp"), print), tmp_path / "gone" / "a.safetensors")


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
    assert find_checkpoint(tmp_path, print).config == replace(JOB, strategy="zero2")
    resumed = curve(on_ranks(tmp_path, strategy, 2, range(4, 6)))
    expected = bare_loop(JOB, 5)
    assert resumed == pytest.approx(expected[3:], abs=1e-5)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@contextlib.contextmanager
def rewriting(folder):
    """The run's one checkpoint, whose manifest is then made to fit it again."""
    [path] = folder.rglob("zdoctor.json")
    yield path.parent
    path.write_text(json.dumps({**json.loads(path.read_text()), "files": {}, "crc32": {}}))


@pytest.mark.parametrize(("strategy", "file"), [("ddp", ".metadata"), ("zero2", "*rank_1*.pt")])
def test_code_in_a_checkpoint_is_not_run(on_ranks, saved_by, strategy, file, tmp_path):
    shutil.copytree(saved_by(strategy), tmp_path, dirs_exist_ok=True)
    with rewriting(tmp_path) as checkpoint, open(next(checkpoint.rglob(file)), "wb") as stream:
        (pickle.dump if strategy == "ddp" else torch.save)(Touches(tmp_path / "ran"), stream)
    assert "UnpicklingError" in on_ranks(tmp_path, strategy, 2, range(4, 5)).failure.detail
    with pytest.raises(UsageError, match="more than tensors and plain data"):
        export(find_checkpoint(tmp_path, print), tmp_path / "gpt.safetensors")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("strategy", "file"), [("fsdp2", "*.distcp"), ("zero2", "*rank_1*.pt")])
def test_damage_that_no_checksum_covers_is_still_named(saved_by, strategy, file, tmp_path):
    shutil.copytree(saved_by(strategy), tmp_path, dirs_exist_ok=True)
    with rewriting(tmp_path) as checkpoint:
        os.truncate(next(checkpoint.rglob(file)), 100)
    with pytest.raises(UsageError, match="step-00000003 cannot be read"):
        export(find_checkpoint(tmp_path, print), tmp_path / "gpt.safetensors")


def test_code_among_a_checkpoints_plain_values_is_not_run(tmp_path):
    state = {"scale": Touches(tmp_path / "ran")}
    torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(BaseException, match="Weights only load failed"):
        distcp.load({"scale": 0}, distcp.SafeReader(tmp_path), no_dist=True)
    assert not (tmp_path / "ran").exists()
