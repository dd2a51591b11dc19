"""Reads torch.distributed.checkpoint files safely. Torch's own reader unpickles anything."""

import io
import pickle
import warnings
from enum import Enum, EnumMeta
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

_ALLOWED_METADATA_GLOBALS = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(n for n, each in vars(torch).items() if isinstance(each, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def _enum_member(owner: object, name: str) -> Enum:
    if not (isinstance(owner, EnumMeta) and name in owner.__members__):
        raise pickle.UnpicklingError(f"loading .metadata would read the attribute {name}")
    member: Enum = owner[name]
    return member


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Some releases of Python 3.11 pickle an enum's member as a call of `getattr`.
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if name not in _ALLOWED_METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"loading .metadata would call {module}.{name}")
        return super().find_class(module, name)


class SafeReader(dcp.FileSystemReader):
    """A FileSystemReader that unpickles only the classes expected in `.metadata`."""

    @cached_property
    def metadata(self) -> Metadata:
        with open(Path(self.path, ".metadata"), "rb") as file:
            metadata: Metadata = _RestrictedUnpickler(file).load()
        return metadata

    def read_metadata(self, *_: object, **__: object) -> Metadata:
        return self.metadata


class _SafeLoadPlanner(dcp.DefaultLoadPlanner):
    """A load planner that accepts only plain data in entries that are not tensors."""

    def create_local_plan(self) -> LoadPlan:
        """Plan the load without torch's fallback for old checkpoints.

        If a rank has no shard of some tensor, the fallback assumes a checkpoint from torch 2.3.
        """
        assert self.metadata is not None
        return create_default_local_load_plan(self.state_dict, self.metadata)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        # This raises on anything but plain data, before torch's unguarded load of the same bytes.
        torch.load(value, weights_only=True)
        value.seek(0)
        super().load_bytes(read_item, value)


def load(state: dict[str, Any], reader: SafeReader, no_dist: bool = False) -> None:
    """Load into `state` in place. All ranks must call this, unless `no_dist` is set."""
    # Read it first: torch treats any error here as a missing file, and hides the cause.
    reader.read_metadata()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        dcp.state_dict_loader.load(
            state, storage_reader=reader, planner=_SafeLoadPlanner(), no_dist=no_dist
        )


class DistcpState:
    """Full tensors from a checkpoint that DDP, FSDP1 or FSDP2 saved."""

    def __init__(self, folder: Path) -> None:
        self._reader = SafeReader(folder)
        self._stored = self._reader.metadata.state_dict_metadata
        self.names = [k.removeprefix("model.") for k in self._stored if k.startswith("model.")]
        self.loss_scale: float | None = None
        if "scaler.scale" in self._stored:
            self.loss_scale = float(self._read("scaler.scale"))

    def weight(self, name: str) -> torch.Tensor:
        weight: torch.Tensor = self._read(f"model.{name}")
        return weight

    def optimizer_state(self, name: str) -> dict[str, torch.Tensor]:
        prefix = f"optimizer.state.{name}."
        keys = (key for key in self._stored if key.startswith(prefix))
        return {key.removeprefix(prefix): self._read(key) for key in keys}

    def _read(self, key: str) -> Any:
        stored = self._stored[key]
        state: dict[str, Any] = {key: 0}
        if isinstance(stored, TensorStorageMetadata):
            state[key] = torch.empty(stored.size, dtype=stored.properties.dtype)
        load(state, self._reader, no_dist=True)
        return state[key]
