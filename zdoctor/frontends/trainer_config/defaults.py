"""The trainer's defaults that depend on the config's format, and on its other keys."""

from __future__ import annotations

from typing import Any

from zdoctor.model.setup import Setup
from zdoctor.model.train_config import TrainConfig
from zdoctor.model.values import Known, known_or

_LORA_RANK = 8
_CHECKPOINT_MINUTES = 30.0
_FINE_TUNING_LR, _LORA_LR = 2e-5, 2e-4
_WARMUP_FRACTION = 0.03
# The defaults of format 1 that were chosen for the built-in GPT, and what they do to other models.
_HARMFUL = {
    "optimizer.lr": "which can ruin a pretrained model within a few steps",
    "model.context": "so every sample is cut to that many tokens",
    "steps": "whatever data.epochs asks for",
}


def complete(stated: dict[str, Any], format: int) -> TrainConfig:
    """Return the config that has the `stated` sections and keys, and defaults for the rest."""
    model, data, optimizer, checkpoint = (
        stated.setdefault(name, {}) for name in ("model", "data", "optimizer", "checkpoint")
    )
    if "lora" in model:
        model["lora"].setdefault("rank", _LORA_RANK)
    if format > 1:
        checkpoint.setdefault("background", True)
        if "every" not in checkpoint:
            checkpoint.setdefault("minutes", _CHECKPOINT_MINUTES)
        if model.get("pretrained"):
            optimizer.setdefault("lr", _LORA_LR if "lora" in model else _FINE_TUNING_LR)
            optimizer.setdefault("weight_decay_on", "matrices")
            model.setdefault("context", 0)
        if "lora" in model and stated.get("precision") == "bf16":
            model.setdefault("frozen_dtype", "bf16")
        if "steps" not in stated and (model.get("pretrained") or model.get("factory")):
            data["epochs"] = data.get("epochs") or 1
        if data.get("epochs"):
            stated.setdefault("steps", 0)
        optimizer.setdefault("warmup_steps", _WARMUP_FRACTION)
    return TrainConfig.from_dict({**stated, "zdoctor": format})


def format_1_warnings(config: TrainConfig, setup: Setup) -> list[str]:
    """Return a line for each default of format 1 that does not suit the pretrained model."""
    if config.zdoctor > 1 or not config.model.pretrained:
        return []
    keys = [key for key in _HARMFUL if key != "model.context" or not config.data.factory]
    return [
        f"Warning: {key} defaults to {known_or(value, '')} in config format 1, {_HARMFUL[key]}; "
        "set it, or change to 'zdoctor: 2'."
        for key in keys
        if isinstance(value := setup.arguments[key], Known) and value.at is None
    ]
