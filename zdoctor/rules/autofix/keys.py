"""Fixes for keys that are misspelled, misplaced or removed."""

from __future__ import annotations

from zdoctor.model.autofix import Autofix, assign, autofix, move, put_beside, remove
from zdoctor.model.settings import flag, number
from zdoctor.model.setup import RemovedKey, Setup, UnknownKey
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Absent, Known, Value, known_or
from zdoctor.rules.autofix.base import slip_of

# Of the keys that stand for one of another name, those that take the same values.
_SAME_VALUES = ("stage", "fsdp_cpu_offload", "offload_params")
# Removed keys whose successor takes the same value and does the same.
_SUCCESSORS = {
    "checkpoint_callback": "enable_checkpointing",
    "replace_sampler_ddp": "use_distributed_sampler",
    "dispatch_batches": "accelerator_config.dispatch_batches",
    "evaluation_strategy": "eval_strategy",
    "fsdp_min_num_params": "fsdp_config.min_num_params",
    "fsdp_transformer_layer_cls_to_wrap": "fsdp_config.transformer_layer_cls_to_wrap",
    "no_cuda": "use_cpu",
    "split_batches": "accelerator_config.split_batches",
}
# The value, beside null and false, at which a removed key asked for nothing.
_IDLE = {
    "amp_backend": "native",
    "fp16_backend": "auto",
    "fp16_opt_level": "O1",
    "half_precision_backend": "auto",
    "multiple_trainloader_mode": "max_size_cycle",
    "save_safetensors": True,
    "track_grad_norm": -1,
    "weights_summary": "top",
    "zero_optimization.mics_shard_size": -1,
}
_OFF_IS_A_WISH = ("gpus", "prepare_data_per_node", "progress_bar_refresh_rate")
_STRATEGIES = {"fsdp_native": "fsdp", "ddp_sharded": "fsdp", "dp": "ddp"}


def stray_key(stray: UnknownKey, guess: str | None, only_reports: bool) -> Autofix | None:
    """A refused key comes to do what it says. An ignored one wakes up, and changes the job."""
    here = f"{stray.section}.{stray.name}".lstrip(".")
    is_safe = stray.fate != "ignored" or only_reports or guess in stray.siblings
    if stray.belongs_in is not None:
        edit = move(stray.at, here, f"{stray.belongs_in}.{stray.name}".lstrip("."))
        home = f"into {stray.belongs_in}" if stray.belongs_in else "to the top level"
        return autofix(f"move {stray.name} {home}", edit, safe=is_safe)
    if guess is None or (stray.meant and stray.name not in _SAME_VALUES):
        return None
    if not stray.meant and guess != slip_of(stray.name, stray.valid):
        others = (name for name in stray.valid if name != guess)
        # A name that is cut short is likely, but not certain.
        if not guess.startswith(stray.name) or nearest(stray.name, others):
            return None
        is_safe = False
    edit = move(stray.at, stray.name, guess)
    return autofix(f"rename {stray.name} to {guess}", edit, safe=is_safe)


def removed_key(key: RemovedKey, setup: Setup) -> Autofix | None:
    # On a release that is only assumed, the key may still be in force.
    is_gone = setup.releases[key.package].source != "assumed"
    name, at = key.name, key.at
    if name.startswith("The strategy"):
        old = name.split('"')[1]
        new = _STRATEGIES.get(old)
        edits = [assign(at, "strategy", new)] if new else []
        return autofix(f"change {old} to {new}", *edits, safe=is_gone and old == "fsdp_native")

    settings = setup.deepspeed if key.package == "deepspeed" else setup.arguments
    value = settings[name] if name in settings.values else None
    if name in _SUCCESSORS and key.package != "accelerate" and not isinstance(value, Absent):
        new = _SUCCESSORS[name]
        if name == "checkpoint_callback" and flag(known_or(value or Absent(), None)) is None:
            return None
        return autofix(f"rename {name} to {new}", move(at, name, new), safe=is_gone)
    is_sure = is_gone and key.is_certain
    is_idle = value is not None and _is_idle(name, value, settings[f"{name}.enabled"])
    if is_idle or key.advice == "delete it":
        is_harmless = is_idle or name == "overwrite_output_dir"
        return autofix(f"remove {name}", remove(at, name), safe=is_sure and is_harmless)
    if name == "warmup_ratio" and (value is None or (number(known_or(value, 1)) or 1) < 1):
        edit = move(at, name, "warmup_steps")
        return autofix(f"rename {name} to warmup_steps", edit, safe=is_sure and value is not None)
    if name == "group_by_length" and isinstance(value, Known):
        edits = [put_beside(at, name, "train_sampling_strategy", name), remove(at, name)]
        return autofix(f"replace {name} by train_sampling_strategy", *edits, safe=is_sure)
    if name == "gpus" and isinstance(value, Known) and value.value and value.value != "0":
        edits = [move(at, name, "devices")]
        if known_or(setup.arguments["accelerator"], "auto") == "auto":
            edits.insert(0, put_beside(at, name, "accelerator", "gpu"))
        elif known_or(setup.arguments["accelerator"], None) not in ("gpu", "cuda"):
            return None
        return autofix("replace gpus by accelerator and devices", *edits, safe=is_sure)
    return None


def _is_idle(name: str, value: Value[object], switch: Value[object]) -> bool:
    if not isinstance(value, Known):
        return isinstance(value, Absent)
    if name in _IDLE:
        return value.value == _IDLE[name]
    return (not value.value and name not in _OFF_IS_A_WISH) or known_or(switch, None) is False
