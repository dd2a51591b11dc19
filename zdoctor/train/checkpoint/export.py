"""Merges a checkpoint's shards into safetensors, in this process and on the CPU."""

import json
import os
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from zdoctor.model.errors import UsageError
from zdoctor.train.checkpoint.layout import public_name
from zdoctor.train.checkpoint.readers import open_state
from zdoctor.train.checkpoint.run_dir import PRETRAINED, Checkpoint


def export(checkpoint: Checkpoint, output: Path) -> int:
    """Returns the number of weights. `output` appears only once it is whole."""
    tensors, parameter_count = _read(checkpoint, with_tied=True)
    _write(tensors, checkpoint, output)
    return parameter_count


def export_pretrained(checkpoint: Checkpoint, folder: Path) -> int:
    """A folder that `from_pretrained` opens. Other files in it are left alone."""
    tensors, parameter_count = _read(checkpoint, with_tied=False)
    try:
        folder.mkdir(exist_ok=True)
        _write(tensors, checkpoint, folder / "model.safetensors")
        shutil.copytree(checkpoint.path / PRETRAINED, folder, dirs_exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror or error}.") from error
    return parameter_count


def _read(checkpoint: Checkpoint, with_tied: bool) -> tuple[dict[str, Tensor], int]:
    try:
        state = open_state(checkpoint)
        names = [name for name in state.names if with_tied or name not in state.tied]
        tensors = {name: state.weight(name).contiguous() for name in names}
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{checkpoint.path} holds more than tensors and plain data, and was not loaded."
        ) from error
    # Format 1 has no checksums, so damage can get this far.
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, CheckpointException) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise UsageError(f"{checkpoint.path} cannot be read ({cause}).") from error
    parameter_count = sum(
        tensor.numel() for name, tensor in tensors.items() if name not in state.tied
    )
    return {public_name(name): tensor for name, tensor in tensors.items()}, parameter_count


def _write(tensors: dict[str, Tensor], checkpoint: Checkpoint, output: Path) -> None:
    metadata = {
        "format": "pt",
        "step": str(checkpoint.step),
        "job": json.dumps(asdict(checkpoint.config)),
    }
    temporary = output.with_name(f".{output.name}.{os.getpid()}.tmp")
    try:
        temporary.touch()
        # safetensors would leave the file readable by its owner alone.
        mode = temporary.stat().st_mode
        save_file(tensors, temporary, metadata)
        temporary.chmod(mode)
        temporary.replace(output)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise UsageError(f"cannot write {output}: {cause}.") from error
    finally:
        if temporary.exists():
            temporary.unlink()
