"""Describes a model's tensors in `model.json`, since the engines' own files omit some of it."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor, nn

_FILE = "model.json"


@dataclass(frozen=True)
class ModelLayout:
    """The names and shapes of a model's tensors, which are tied, and the optimizer's groups."""

    shapes: dict[str, list[int]]
    # Maps each additional name of a tied tensor to its first name.
    tied: dict[str, str]
    # Parameter names by optimizer group: "decayed" has weight decay, and "spared" has none.
    groups: dict[str, list[str]]
    # The frozen tensors of a model with an adapter, which a checkpoint does not hold.
    left_out: list[str] = field(default_factory=list)

    @classmethod
    def from_model(
        cls, root: nn.Module, decay_only_matrices: bool, has_adapter: bool = False
    ) -> ModelLayout:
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
            [
                name
                for name, each in tensors.items()
                if has_adapter and isinstance(each, nn.Parameter) and not each.requires_grad
            ],
        )

    @classmethod
    def read(cls, folder: Path) -> ModelLayout | None:
        """Return the layout saved in a checkpoint.

        Returns None before format 3, where the model is always the built-in GPT.
        """
        file = folder / _FILE
        return cls(**json.loads(file.read_bytes())) if file.exists() else None

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    def summary(self) -> str:
        """Say how many parameters train, for the plan."""
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        trained = sum(sizes[name] for names in self.groups.values() for name in names)
        total = sum(size for name, size in sizes.items() if name not in self.tied)
        return f"Trainable parameters: {trained:,} of {total:,} ({100 * trained / total:.3g}%)."

    def difference(self, saved: ModelLayout) -> str | None:
        """Describe the first tensor that differs from the checkpoint's layout `saved`, if any."""
        for name in {**self.shapes, **saved.shapes}:
            saved_shape, shape = (each.shapes.get(name, "missing") for each in (saved, self))
            if saved_shape != shape:
                return (
                    f"{public_name(name)} is {saved_shape} in the checkpoint, "
                    f"but {shape} in the configured model"
                )
        return None


def public_name(name: str) -> str:
    """Return a tensor's name in the user's module, without the prefix from `ModelWithLoss`."""
    return name.removeprefix("network.")
