"""Makes Transformers load a shrunken config and random weights, through its real loading code.

Only two things are replaced: the sizes in a config that is read, and the list of weight files.
So names, dtypes, tied weights, ZeRO-3 and the generation config behave as in the real job.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from zdoctor.instrument.job import context
from zdoctor.instrument.job.frames import caller_package, user_line
from zdoctor.instrument.job.patching import around, when_imported
from zdoctor.instrument.pretrained import (
    adapters,
    building,
    configs,
    quantization,
    records,
    shrinking,
)
from zdoctor.instrument.pretrained.sizes import Cut

Original = Callable[..., Any]
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
# A local model whose config looks small is only loaded if its files are small too.
_MAX_LOCAL_BYTES = 500_000_000
_reads_real_configs = False


@contextmanager
def real_configs() -> Iterator[None]:
    """Leave the configs that are read inside the block as they are."""
    global _reads_real_configs
    before, _reads_real_configs = _reads_real_configs, True
    try:
        yield
    finally:
        _reads_real_configs = before


@when_imported("transformers.configuration_utils")
def _patch_configs(module: Any) -> None:
    base = getattr(module, "PreTrainedConfig", None) or module.PretrainedConfig
    around(base, "from_pretrained")(_read_config)
    around(base, "from_json_file")(_read_config)

    @around(base, "to_json_file")
    def to_json_file(
        original: Original, config: Any, json_file_path: Any, *a: Any, **k: Any
    ) -> Any:
        result = original(config, json_file_path, *a, **k)
        if not building.is_building:
            records.note_saved(Path(json_file_path))
        return result


@when_imported("transformers.models.auto.configuration_auto")
def _patch_auto_config(module: Any) -> None:
    around(module.AutoConfig, "from_pretrained")(_read_config)


def _read_config(original: Original, cls: Any, *args: Any, **kwargs: Any) -> Any:
    if _reads_real_configs or building.is_building:
        return original(cls, *args, **kwargs)
    with real_configs():
        result = original(cls, *args, **kwargs)
    config = result[0] if isinstance(result, tuple) else result
    given = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    name = str(given or kwargs.get("json_file"))
    quantization.drop_from_config(config, name)
    folder = Path(name).parent if name.endswith(".json") else _folder(name, kwargs)
    if configs.is_large(config) and not configs.is_marked(config) and not _is_own_model(folder):
        configs.shrink(config, name, configs.planned_cut())
        if caller_package() not in ("transformers", "trl", "peft"):
            shrinking.report_config(config, name)
    return result


@when_imported("transformers.modeling_utils")
def _patch_models(module: Any) -> None:
    @around(module.PreTrainedModel, "from_pretrained")
    def from_pretrained(original: Original, cls: Any, *args: Any, **kwargs: Any) -> Any:
        _require_support(kwargs)
        given = kwargs.get("config")
        was_quantized = quantization.drop_from_arguments(kwargs)
        result = original(cls, *args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        if was_quantized:
            quantization.note_dropped(model)
        # Transformers copies the config, and the job may go on to read sizes from its own.
        mark = configs.mark_of(model.config)
        is_config = mark and hasattr(given, "attribute_map")
        if is_config and configs.changed_sizes(given) != configs.changed_sizes(model.config):
            configs.shrink(given, mark["name"], Cut(*mark["cut"]))
        return result

    @around(module, "_get_resolved_checkpoint_files")
    def weight_files(original: Original, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        # The function is not given the model or its config, so we take them from its caller.
        caller = _caller("from_pretrained", "load_adapter")
        if name is None or caller is None or building.is_building:
            return original(*args, **kwargs)
        options, known = kwargs.get("download_kwargs") or kwargs, caller.f_locals
        if caller.f_code.co_name == "load_adapter":
            folder = _folder(str(name), options)
            file = adapters.random_file(known["self"], known["adapter_name"], str(name), folder)
        else:
            file = _random_weights(known["cls"], known["config"], str(name), options)
        return ([str(file)], None) if file else original(*args, **kwargs)

    if not hasattr(module, "_get_resolved_checkpoint_files"):
        around(module, "_add_variant")(_name_of_weights)

    @around(module.PreTrainedModel, "__init__")
    def construct(original: Original, model: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if configs.MARK in getattr(config, "__dict__", ()) and not building.is_building:
            shrinking.before_construction(type(model), config)
        return original(model, config, *args, **kwargs)


def _name_of_weights(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Before Transformers 4.50, redirect `from_pretrained` by an absolute path as the file name."""
    caller = _caller("from_pretrained", "save_pretrained")
    if caller is None or caller.f_code.co_name != "from_pretrained" or building.is_building:
        return original(*args, **kwargs)
    known = caller.f_locals
    name = str(known["pretrained_model_name_or_path"])
    file = _random_weights(known["cls"], known["config"], name, known)
    return str(file) if file else original(*args, **kwargs)


@when_imported("transformers.conversion_mapping")
def _prepare_conversions(module: Any) -> None:
    # The first look-up compiles a thousand patterns. Here that happens once, in the fork server.
    if look_up := getattr(module, "get_checkpoint_conversion_mapping", None):
        look_up("")


def _require_support(arguments: dict[str, Any]) -> None:
    if arguments.get("gguf_file"):
        raise context.block(
            "The job loads a GGUF file, which zdoctor cannot shrink.",
            "Rehearse with the same model in the Transformers format.",
            user_line(),
        )


def _caller(*names: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name not in names:
        frame = frame.f_back
    return frame


def _random_weights(model_class: Any, config: Any, name: str, options: Any) -> Path | None:
    """Return the file to load in place of the checkpoint, or None to load the checkpoint."""
    folder = _folder(name, options)
    if records.is_saved_by_job(folder / "config.json") and (
        _weight_bytes(folder) or configs.is_marked(config)
    ):
        return None
    stored = _stored_config(config, name, options)
    if configs.is_marked(stored):
        return None
    is_small = not (configs.is_marked(config) or configs.is_large(stored))
    if is_small and 0 < _weight_bytes(folder) <= _MAX_LOCAL_BYTES:
        return None
    return shrinking.random_checkpoint(model_class, config, stored, name)


def _stored_config(config: Any, name: str, options: Any) -> Any:
    """Return the config that is stored with the checkpoint, without the job's overrides."""
    keys = ("subfolder", "revision", "cache_dir")
    where = {key: options[key] for key in keys if options.get(key)}
    values, _ = type(config).get_config_dict(name, **where)
    if not values:
        return configs.real_copy(config)
    known = sys.modules["transformers"].CONFIG_MAPPING
    kind = values.get("model_type")
    config_class = known[kind] if kind != config.model_type and kind in known else type(config)
    stored = config_class.from_dict(values)
    quantization.drop_from_config(stored, name)
    return stored


def _folder(name: str, options: Any) -> Path:
    return Path(name, options.get("subfolder") or "")


def _is_own_model(folder: Path) -> bool:
    return records.is_saved_by_job(folder / "config.json") and _weight_bytes(folder) > 0


def _weight_bytes(folder: Path) -> int:
    files = (file for pattern in _WEIGHT_FILES for file in folder.glob(pattern))
    return sum(file.stat().st_size for file in files if file.is_file())
