"""Makes a batch for a Transformers model, from its config and the arguments of its `forward`."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor

from zdoctor.estimation.trace import Run
from zdoctor.model.errors import UsageError

# The audio samples, or the frames of a spectrogram, for each label of a CTC loss.
_INPUTS_PER_LABEL = {"input_values": 1280, "input_features": 16}
_FEATURE_KEYS = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")


def number(config: Any, *keys: str) -> int:
    """Return the first of these settings that is a whole number, or else 0."""
    for key in keys:
        # A setting that differs between the layers raises an error of its own.
        with contextlib.suppress(Exception):
            if isinstance(value := getattr(config, key), int):
                return value
    return 0


def main_input(cls: Any) -> str:
    name = getattr(cls, "main_input_name", "input_ids")
    return str(name if isinstance(name, str) else name[0])


def length_unit(cls: Any, config: Any) -> str:
    """Return what the sequence length counts, or "" if the model takes only images."""
    name = main_input(cls)
    if name == "pixel_values" and not config.is_encoder_decoder:
        return "tokens" * ("input_ids" in inspect.signature(cls.forward).parameters)
    # Whisper takes only windows of 30 seconds, so the length is that of its labels.
    if name == "input_features" and config.model_type != "whisper":
        return "frames"
    return "audio samples" if name == "input_values" else "tokens"


def new_batch(model: Any, run: Run) -> dict[str, Tensor]:
    config, rows, length = model.config, run.batch, run.sequence_length or 0
    name, accepted = main_input(model), inspect.signature(model.forward).parameters
    batch = {}
    if name != "input_ids":
        batch[name] = torch.empty(rows, *_sample_shape(model, length), dtype=model.dtype)
    if name == "input_ids" or (name == "pixel_values" and "input_ids" in accepted):
        batch["input_ids"] = _tokens(config, (rows, length))
    if length_unit(model, config) == "frames" and "attention_mask" in accepted:
        batch["attention_mask"] = torch.ones(rows, length, dtype=torch.long)
    if "start_positions" in accepted:
        return batch | dict.fromkeys(("start_positions", "end_positions"), torch.zeros(rows).long())
    return batch | (_labels(model, run) if "labels" in accepted else {})


def _sample_shape(model: Any, length: int) -> tuple[int, ...]:
    config, name = model.config, main_input(model)
    parts = (getattr(config, key, None) for key in ("vision_config", "encoder_config", "encoder"))
    encoder = next(filter(None, parts), config)
    if name == "pixel_values":
        size = getattr(encoder, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return (number(encoder, "num_channels") or 3, *sides)
    if name == "input_values":
        return (length,)
    if name == "input_features" and config.model_type == "whisper":
        return config.num_mel_bins, 2 * config.max_source_positions
    if name == "input_features" and (features := number(encoder, *_FEATURE_KEYS)):
        return length, features
    raise UsageError(
        f"{type(model).__name__} takes {name}, whose shape is not known; pass --model "
        "MODULE:FACTORY with a function that returns the model and a batch."
    )


def _tokens(config: Any, shape: tuple[int, ...]) -> Tensor:
    """Some models look for their special tokens, so a row ends with one and has no other."""
    special = {
        value for key, value in vars(config).items() if "token" in key and type(value) is int
    }
    tokens = torch.full(shape, min({*range(len(special) + 1)} - special))
    tokens[:, -1] = number(config, "eos_token_id") * config.is_encoder_decoder or tokens[0, 0]
    return tokens


def _labels(model: Any, run: Run) -> dict[str, Tensor]:
    config, cls, length = model.config, type(model).__name__, run.sequence_length or 0
    if cls.endswith("Classification") and "Token" not in cls:
        config.pad_token_id = number(config, "pad_token_id")
        config.problem_type = "single_label_classification"
        return {"labels": torch.zeros(run.batch, dtype=torch.long)}
    if cls.endswith("CTC"):
        length = run.target_length or max(length // _INPUTS_PER_LABEL.get(main_input(model), 1), 1)
    elif config.is_encoder_decoder:
        length = run.target_length or length
        length = min(length, number(config, "max_target_positions") or length)
        for key in ("decoder_start_token_id", "pad_token_id"):
            setattr(config, key, number(config, key))
    return {"labels": torch.ones(run.batch, length, dtype=torch.long)} if length else {}
