"""A model's tensors by name. Each checkpoint has it, since the engines' files leave parts out."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import Tensor, nn

_FILE = "model.json"


@dataclass(frozen=True)
class ModelLayout:
    shapes: dict[str, list[int]]
    # Each further name of a tensor, with its first.
    tied: dict[str, str]
    # The optimizer's parameter groups: those "decayed", and those "spared" weight decay.
    groups: dict[str, list[str]]

    @classmethod
    def from_model(cls, root: nn.Module, decay_only_matrices: bool) -> ModelLayout:
        state = root.state_dict(keep_vars=True)
        tensors = {name: each for name, each in state.items() if isinstance(each, Tensor)}
        first_name = {id(tensor): name for name, tensor in reversed(tensors.items())}
        groups: dict[str, list[str]] = {}
        for name, parameter in root.named_parameters():
            if parameter.requires_grad:
                skips_decay = decay_only_matrices and parameter.dim() < 2
                groups.setdefault("spared" if skips_decay else "decayed", []).append(name)
        return cls(
            {name: [*tensor.shape] for name, tensor in tensors.items()},
            {
                name: first_name[id(each)]
                for name, each in tensors.items()
                if first_name[id(each)] != name
            },
            groups,
        )

    @classmethod
    def read(cls, folder: Path) -> ModelLayout | None:
        """Before format 3 there is none: the model was the built-in GPT."""
        file = folder / _FILE
        return cls(**json.loads(file.read_bytes())) if file.exists() else None

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    def difference(self, saved: ModelLayout) -> str | None:
        """Why a checkpoint with the layout `saved` does not fit this model."""
        for name in {**self.shapes, **saved.shapes}:
            saved_shape, shape = (each.shapes.get(name, "missing") for each in (saved, self))
            if saved_shape != shape:
                return f"{public_name(name)} is {saved_shape} there, and {shape} here"
        return None


def public_name(name: str) -> str:
    """As in the user's own module, which an `Objective` holds."""
    return name.removeprefix("network.")
