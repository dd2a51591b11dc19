"""Loading a checkpoint never runs code from its pickles."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint.format_utils
from training import editing_checkpoint

from zdoctor.model.errors import UsageError
from zdoctor.train.checkpoint.export import export
from zdoctor.train.checkpoint.readers import distcp
from zdoctor.train.checkpoint.readers.distcp import SafeReader
from zdoctor.train.checkpoint.run_dir import find_checkpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint"
)


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(("strategy", "file"), [("ddp", ".metadata"), ("zero2", "*rank_1*.pt")])
def test_code_in_a_checkpoint_is_not_run(on_ranks, saved_by, strategy, file, tmp_path):
    shutil.copytree(saved_by(strategy), tmp_path, dirs_exist_ok=True)
    with (
        editing_checkpoint(tmp_path) as checkpoint,
        open(next(checkpoint.rglob(file)), "wb") as stream,
    ):
        (pickle.dump if strategy == "ddp" else torch.save)(
            CreatesFileWhenUnpickled(tmp_path / "ran"), stream
        )
    assert "UnpicklingError" in on_ranks(tmp_path, strategy, 2, range(4, 5)).failure.detail
    with pytest.raises(UsageError, match="more than tensors and plain data"):
        export(find_checkpoint(tmp_path, print), tmp_path / "gpt.safetensors")
    assert not (tmp_path / "ran").exists()


def test_code_among_a_checkpoints_plain_values_is_not_run(tmp_path):
    state = {"scale": CreatesFileWhenUnpickled(tmp_path / "ran")}
    torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(BaseException, match="Weights only load failed"):
        distcp.load({"scale": 0}, distcp.SafeReader(tmp_path), no_dist=True)
    assert not (tmp_path / "ran").exists()


def test_metadata_may_name_an_enum_member_through_getattr_and_nothing_else(tmp_path):
    def read(name):
        owner = b"ctorch.distributed.checkpoint.metadata\n_MEM_FORMAT_ENCODING\n"
        (tmp_path / ".metadata").write_bytes(b"cbuiltins\ngetattr\n(%bV%b\ntR." % (owner, name))
        return SafeReader(tmp_path).metadata

    assert read(b"TORCH_CHANNELS_LAST").name == "TORCH_CHANNELS_LAST"
    with pytest.raises(pickle.UnpicklingError, match="would read the attribute __class__"):
        read(b"__class__")
