"""Gives a PEFT adapter random weights that fit the shrunken model, in place of its real ones."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zdoctor.instrument.job import context
from zdoctor.instrument.job.frames import user_line
from zdoctor.instrument.job.patching import around, when_imported
from zdoctor.instrument.pretrained import records

Original = Callable[..., Any]
_CONFIG = "adapter_config.json"
# The models and adapter names of the `load_adapter` calls in progress.
_loading: list[tuple[Any, str]] = []


def random_file(model: Any, adapter: str, name: str, folder: Path) -> Path | None:
    """Return a file to load in place of the adapter's weights, or None to load those."""
    if _fits(folder):
        return None
    from safetensors.torch import save_file

    weights = _random_weights(model, adapter, name)
    file = Path(context.plan().shared, f"adapter-{os.getpid()}-{os.urandom(4).hex()}.safetensors")
    save_file(weights, file, metadata={"format": "pt"})
    return file


def _fits(folder: Path) -> bool:
    if records.is_saved_by_job(folder / _CONFIG):
        return True
    return not records.was_shrunk() and any(folder.glob("adapter_model.*"))


def _random_weights(model: Any, adapter: str, name: str) -> dict[str, Any]:
    torch = sys.modules["torch"]
    generator = torch.Generator().manual_seed(0)
    state = {}
    for key, parameter in model.named_parameters():
        # ZeRO-3 leaves a partitioned parameter empty.
        shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
        is_scale = len(shape) == 1 and "bias" not in key
        if adapter in key.split(".") or "bias" in key:
            values = torch.randn(shape, generator=generator, device="cpu") * 0.02 + is_scale
            state[key] = values.to(parameter.dtype)
    context.changed(f"the adapter {name} has random weights", user_line())
    select = sys.modules["peft"].get_peft_model_state_dict
    return dict(select(model, state, adapter_name=adapter, save_embedding_layers=False))


@when_imported("peft.config")
def _patch_config(module: Any) -> None:
    @around(module.PeftConfigMixin, "save_pretrained")
    def save(original: Original, config: Any, save_directory: Any, **kwargs: Any) -> Any:
        result = original(config, save_directory, **kwargs)
        records.note_saved(Path(save_directory, _CONFIG))
        return result


@when_imported("peft.peft_model")
def _patch_model(module: Any) -> None:
    around(module.PeftModel, "load_adapter")(_load_adapter)


@when_imported("transformers.integrations.peft")
def _patch_integration(module: Any) -> None:
    # Before Transformers 5, this too reads the file through PEFT.
    around(module.PeftAdapterMixin, "load_adapter")(_load_adapter)


def _load_adapter(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    name = args[1] if len(args) > 1 else kwargs.get("adapter_name")
    _loading.append((model, name or "default"))
    try:
        return original(model, *args, **kwargs)
    finally:
        _loading.pop()


@when_imported("peft", "peft.peft_model")
def _patch_weights(module: Any) -> None:
    @around(module, "load_peft_weights")
    def load_weights(original: Original, model_id: Any, *args: Any, **kwargs: Any) -> Any:
        if not _loading or _fits(Path(model_id, kwargs.get("subfolder") or "")):
            return original(model_id, *args, **kwargs)
        return _random_weights(*_loading[-1], str(model_id))
