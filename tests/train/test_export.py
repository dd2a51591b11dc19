"""`zdoctor export`: merging a checkpoint into a safetensors file."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint.format_utils
from safetensors.torch import load_file
from support import faulty, run
from training import CONFIG, bare_loop, editing_checkpoint

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import STRATEGIES
from zdoctor.train.checkpoint.export import export
from zdoctor.train.checkpoint.run_dir import find_checkpoint
from zdoctor.train.data import RandomWindowLoader
from zdoctor.train.gpt import GPT

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint"
)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_exported_weights_give_the_next_steps_loss(saved_by, strategy, tmp_path):
    export(find_checkpoint(saved_by(strategy), print), tmp_path / "gpt.safetensors")
    model = GPT(CONFIG.model)
    model.load_state_dict(load_file(tmp_path / "gpt.safetensors"))
    loss = model(torch.cat(RandomWindowLoader(CONFIG, 0, 1).micro_batches(4))).item()
    expected = bare_loop(CONFIG, 4)[-1]
    assert loss == pytest.approx(expected, abs=1e-5)


def test_export_needs_no_deepspeed_and_overwrites_only_with_force(saved_by, tmp_path):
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
    assert (done.returncode, done.stderr, "from step 3" in done.stdout) == (0, "", True)
    assert load_file(output).keys() == GPT(CONFIG.model).state_dict().keys()
    assert list(tmp_path.iterdir()) == [output]


def test_an_unwritable_output_is_reported(saved_by, tmp_path):
    with pytest.raises(UsageError, match=r"gone/a\.safetensors: No such file"):
        export(find_checkpoint(saved_by("ddp"), print), tmp_path / "gone" / "a.safetensors")


@pytest.mark.parametrize(("strategy", "file"), [("fsdp2", "*.distcp"), ("zero2", "*rank_1*.pt")])
def test_damage_is_reported_without_checksums(saved_by, strategy, file, tmp_path):
    shutil.copytree(saved_by(strategy), tmp_path, dirs_exist_ok=True)
    with editing_checkpoint(tmp_path) as checkpoint:
        os.truncate(next(checkpoint.rglob(file)), 100)
    with pytest.raises(UsageError, match="step-00000003 cannot be read"):
        export(find_checkpoint(tmp_path, print), tmp_path / "gpt.safetensors")
