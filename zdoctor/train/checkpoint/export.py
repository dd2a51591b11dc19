"""Merges a checkpoint's shards into a safetensors file, in this process and on the CPU."""

import contextlib
import json
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from zdoctor.model.errors import UsageError
from zdoctor.train.checkpoint.layout import public_name
from zdoctor.train.checkpoint.readers import open_state
from zdoctor.train.checkpoint.run_dir import ADAPTER, PRETRAINED, Checkpoint


def export(checkpoint: Checkpoint, output: Path) -> int:
    """Write the weights to `output` atomically, and return the parameter count."""
    tensors, parameter_count = _read(checkpoint, with_tied=True)
    _write(tensors, checkpoint, output)
    return parameter_count


def export_pretrained(checkpoint: Checkpoint, folder: Path) -> int:
    """Write a folder that `from_pretrained` can load, and return the parameter count.

    Other files in the folder are left alone.
    """
    tensors, parameter_count = _read(checkpoint, with_tied=False)
    with _writing(folder):
        _write(tensors, checkpoint, folder / "model.safetensors")
        shutil.copytree(checkpoint.path / PRETRAINED, folder, dirs_exist_ok=True)
    return parameter_count


def export_adapter(checkpoint: Checkpoint, folder: Path) -> int:
    """Write a folder that PEFT can load, and return the adapter's parameter count."""
    lora = import_module("zdoctor.train.models.lora")
    tensors = lora.in_peft_names(_read(checkpoint, with_tied=True)[0])
    with _writing(folder):
        _write(tensors, checkpoint, folder / lora.WEIGHTS)
        shutil.copytree(checkpoint.path / ADAPTER, folder, dirs_exist_ok=True)
        # With the model's config.json, Transformers would look for its weights here.
        if (source := checkpoint.path / PRETRAINED).is_dir():
            own = shutil.ignore_patterns("config.json")
            shutil.copytree(source, folder, ignore=own, dirs_exist_ok=True)
    return sum(tensor.numel() for tensor in tensors.values())


def export_merged(checkpoint: Checkpoint, folder: Path) -> int:
    """Add the adapter to the model's fp32 weights, and write them like `export_pretrained`."""
    # A checkpoint may come from anyone, so it must not turn on trust_remote_code, for example.
    settings = checkpoint.config.model
    safe = {
        key: each for key, each in settings.arguments.items() if key in ("revision", "subfolder")
    }
    settings = replace(settings, arguments={**safe, "dtype": torch.float32}, context=0)
    base = import_module("zdoctor.train.models.pretrained").load_model(settings)
    with tempfile.TemporaryDirectory() as adapter:
        export_adapter(checkpoint, Path(adapter))
        merged = import_module("zdoctor.train.models.lora").merged(base, Path(adapter))
    with _writing(folder):
        merged.save_pretrained(folder)
        own = shutil.ignore_patterns("config.json")
        shutil.copytree(checkpoint.path / PRETRAINED, folder, ignore=own, dirs_exist_ok=True)
    return sum(parameter.numel() for parameter in merged.parameters())


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(exist_ok=True)
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot write {folder}: {cause}.") from error


def _read(checkpoint: Checkpoint, with_tied: bool) -> tuple[dict[str, Tensor], int]:
    """Return the full tensors under the user's names, and the parameter count."""
    try:
        state = open_state(checkpoint)
        names = [name for name in state.names if with_tied or name not in state.tied]
        tensors = {name: state.weight(name).contiguous() for name in names}
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{checkpoint.path} contains more than tensors and plain data, so it was not loaded."
        ) from error
    # Format 1 has no checksums, so a damaged file may be noticed only here.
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
        # safetensors would leave the file readable only by its owner.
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
