"""Merges a checkpoint's shards into one safetensors file, in this process and on the CPU."""

import json
import os
import pickle
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.distributed.checkpoint.api import CheckpointException

from zdoctor.model.errors import UsageError
from zdoctor.train.saved import open_state
from zdoctor.train.store import Checkpoint


def export(checkpoint: Checkpoint, output: Path) -> int:
    """Returns the number of weights. `output` appears only once it is whole."""
    try:
        state = open_state(checkpoint)
        tensors = {name: state.weight(name) for name in state.names}
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{checkpoint.path} holds more than tensors and plain data, and was not loaded."
        ) from error
    # Format 1 has no checksums, so damage can get this far.
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, CheckpointException) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise UsageError(f"{checkpoint.path} cannot be read ({cause}).") from error
    about = {
        "format": "pt",
        "step": str(checkpoint.step),
        "job": json.dumps(asdict(checkpoint.job)),
    }
    temporary = output.with_name(f".{output.name}.{os.getpid()}.tmp")
    try:
        temporary.touch()
        # safetensors would leave the file readable by its owner alone.
        mode = temporary.stat().st_mode
        save_file(tensors, temporary, about)
        temporary.chmod(mode)
        temporary.replace(output)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise UsageError(f"cannot write {output}: {cause}.") from error
    finally:
        if temporary.exists():
            temporary.unlink()
    return sum(tensor.numel() for tensor in tensors.values())
