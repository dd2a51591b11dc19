"""Merge a framework's checkpoint into full weights, with the tools that a user would use."""

import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

_WEIGHT_KEYS = ("state_dict", "model")


def merged_weights(checkpoint: Path, scratch: Path) -> Any:
    """Return the full state dict of a DeepSpeed, safetensors, single-file or DCP checkpoint."""
    if (checkpoint / "latest").exists():
        return _deepspeed_weights(checkpoint)
    if (file := checkpoint / "model.safetensors").exists():
        return import_module("safetensors.torch").load_file(file)
    if checkpoint.is_file():
        return _weights_in(checkpoint)
    shards = next(checkpoint.glob("pytorch_model_fsdp_0"), checkpoint)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        dcp_to_torch_save(shards, file := Path(folder, "merged.pt"))
        return _weights_in(file)


def _deepspeed_weights(checkpoint: Path) -> Any:
    tag = checkpoint / (checkpoint / "latest").read_text().strip()
    if not any(tag.glob("*_optim_states.pt")):
        # At stage 0, nothing is sharded.
        return torch.load(tag / "mp_rank_00_model_states.pt", "cpu", weights_only=False)["module"]
    tools = import_module("deepspeed.utils.zero_to_fp32")
    return tools.get_fp32_state_dict_from_zero_checkpoint(str(checkpoint))


def _weights_in(file: Path) -> Any:
    # Unpickling is safe because this probe wrote the file.
    content = torch.load(file, "cpu", weights_only=False)
    return next((content[key] for key in _WEIGHT_KEYS if key in content), content)
