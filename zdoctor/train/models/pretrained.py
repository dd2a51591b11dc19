"""Loads Hugging Face causal language models and tokenizers, by name or folder."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import ModelSettings
from zdoctor.model.versions import at_least

transformers.utils.logging.disable_progress_bar()

_DTYPE = "dtype" if at_least(transformers.__version__, "4.56") else "torch_dtype"


def load_model(settings: ModelSettings) -> Any:
    # In the file's own dtype, the weights stay memory-mapped, and the ranks of a node share them.
    options = {"dtype": "auto", "trust_remote_code": False, **settings.arguments}
    options[_DTYPE] = options.pop("torch_dtype", options.pop("dtype"))
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = _load(load, "model.pretrained", settings.pretrained, options)
    if (limit := _positions(model.config)) and settings.context > limit:
        raise UsageError(
            f"model.context is {settings.context}, but {settings.pretrained} "
            f"has only {limit} positions."
        )
    return model


def positions(settings: ModelSettings) -> int | None:
    """Return the most tokens that the model takes, if its config says so."""
    options = {"trust_remote_code": False, **settings.arguments}
    load = transformers.AutoConfig.from_pretrained
    return _positions(_load(load, "model.pretrained", settings.pretrained, options))


def _positions(hf_config: Any) -> int | None:
    return getattr(hf_config.get_text_config(), "max_position_embeddings", None)


def load_tokenizer(key: str, name: str, settings: ModelSettings) -> Any:
    """Load the tokenizer `name`, which is the value of the config key `key`."""
    options = {"trust_remote_code": settings.arguments.get("trust_remote_code", False)}
    if key == "model.pretrained":
        shared = ("revision", "cache_dir", "subfolder")
        options |= {
            option: value for option, value in settings.arguments.items() if option in shared
        }
    tokenizer = _load(transformers.AutoTokenizer.from_pretrained, key, name, options)
    # For a folder without tokenizer files, Transformers creates a tokenizer with no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UsageError(f"{key} is {name}, which has no tokenizer; name one in data.tokenizer.")
    return tokenizer


def save_config_and_tokenizer(model: Any, tokenizer: Any, folder: Path) -> None:
    """Save everything that `from_pretrained` needs, except the weights."""
    hf_config = copy.deepcopy(model.config)
    hf_config.update({_DTYPE: "float32", "use_cache": True})
    hf_config.save_pretrained(folder)
    if model.can_generate():
        # `GenerationConfig.save_pretrained` rejects settings that published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _load(load: Callable[..., Any], key: str, name: str | None, options: dict[str, Any]) -> Any:
    try:
        return load(name, **options)
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(f"{key} is {name}, which cannot be loaded: {cause}.") from error
