"""Fixes for keys that are misspelled, misplaced or removed."""

from __future__ import annotations

from zdoctor.facts import removals
from zdoctor.model.autofix import Autofix, assign, autofix, move, put_beside, remove
from zdoctor.model.settings import flag, number
from zdoctor.model.setup import RemovedKey, Setup, UnknownKey
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Absent, Known, Value, known_or
from zdoctor.rules.autofix.base import correct_typo

# Keys that users write in place of a valid key, and whose value can be kept when renaming.
_ALIASES_WITH_SAME_VALUES = ("stage", "fsdp_cpu_offload", "offload_params")
# Removed keys whose value can move to another key, besides those that were only renamed.
_SUCCESSORS = {
    "checkpoint_callback": "enable_checkpointing",
    "dispatch_batches": "accelerator_config.dispatch_batches",
    "fsdp_min_num_params": "fsdp_config.min_num_params",
    "fsdp_transformer_layer_cls_to_wrap": "fsdp_config.transformer_layer_cls_to_wrap",
    "split_batches": "accelerator_config.split_batches",
}
# The value at which each removed key had no effect. For other keys, that is any falsy value.
_NO_OP_VALUES = {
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
_FALSY_HAS_AN_EFFECT = ("gpus", "prepare_data_per_node", "progress_bar_refresh_rate")
_STRATEGY_SUCCESSORS = {"fsdp_native": "fsdp", "ddp_sharded": "fsdp", "dp": "ddp"}


def unknown_key(unknown: UnknownKey, guess: str | None, only_affects_logs: bool) -> Autofix | None:
    """Return a fix that moves or renames an unknown key, or None if the intent is unclear.

    Correcting a rejected key is safe, because the job could not start. Correcting an ignored key
    makes it take effect, which changes the job and is normally unsafe.
    """
    dotted = f"{unknown.section}.{unknown.name}".lstrip(".")
    is_safe = unknown.fate != "ignored" or only_affects_logs or guess in unknown.siblings
    if unknown.belongs_in is not None:
        edit = move(unknown.at, dotted, f"{unknown.belongs_in}.{unknown.name}".lstrip("."))
        destination = f"into {unknown.belongs_in}" if unknown.belongs_in else "to the top level"
        return autofix(f"move {unknown.name} {destination}", edit, safe=is_safe)
    if guess is None or (unknown.meant and unknown.name not in _ALIASES_WITH_SAME_VALUES):
        return None
    if not unknown.meant and guess != correct_typo(unknown.name, unknown.valid):
        others = (name for name in unknown.valid if name != guess)
        # A prefix of a valid key probably means that key, but it is not certain.
        if not guess.startswith(unknown.name) or nearest(unknown.name, others):
            return None
        is_safe = False
    edit = move(unknown.at, unknown.name, guess)
    return autofix(f"rename {unknown.name} to {guess}", edit, safe=is_safe)


def removed_key(key: RemovedKey, setup: Setup) -> Autofix | None:
    """Return a fix that replaces a removed key by its successor or deletes it, if one applies."""
    # If the version is only assumed, the job's real version may still use the key.
    is_version_known = not (key.history and key.history.is_assumed)
    # Restoring the effect of a key that is now ignored changes the job.
    is_version_known &= not (key.history and key.history.is_ignored)
    name, at = key.name, key.at
    if name.startswith("The strategy"):
        old = name.split('"')[1]
        new = _STRATEGY_SUCCESSORS.get(old)
        edits = [assign(at, "strategy", new)] if new else []
        return autofix(
            f"change {old} to {new}", *edits, safe=is_version_known and old == "fsdp_native"
        )

    settings = setup.deepspeed if key.package == "deepspeed" else setup.arguments
    value = settings[name] if name in settings.values else None
    new = _SUCCESSORS.get(name) if key.package != "accelerate" else None
    renamed = removals.RENAMED.get(key.package, {}).get(name)
    new = renamed if key.advice == f"use {renamed}" else new
    if new and not isinstance(value, Absent):
        if name == "checkpoint_callback" and flag(known_or(value or Absent(), None)) is None:
            return None
        return autofix(f"rename {name} to {new}", move(at, name, new), safe=is_version_known)
    is_certain = is_version_known and key.is_certain
    is_no_op = value is not None and _is_no_op(name, value, settings[f"{name}.enabled"])
    if is_no_op or key.advice == removals.DELETE:
        is_harmless = is_no_op or name == "overwrite_output_dir"
        return autofix(f"remove {name}", remove(at, name), safe=is_certain and is_harmless)
    if name == "warmup_ratio" and (value is None or (number(known_or(value, 1)) or 1) < 1):
        edit = move(at, name, "warmup_steps")
        return autofix(
            f"rename {name} to warmup_steps", edit, safe=is_certain and value is not None
        )
    if name == "group_by_length" and isinstance(value, Known):
        edits = [put_beside(at, name, "train_sampling_strategy", name), remove(at, name)]
        return autofix(f"replace {name} by train_sampling_strategy", *edits, safe=is_certain)
    if name == "gpus" and isinstance(value, Known) and value.value and value.value != "0":
        edits = [move(at, name, "devices")]
        if known_or(setup.arguments["accelerator"], "auto") == "auto":
            edits.insert(0, put_beside(at, name, "accelerator", "gpu"))
        elif known_or(setup.arguments["accelerator"], None) not in ("gpu", "cuda"):
            return None
        return autofix("replace gpus by accelerator and devices", *edits, safe=is_certain)
    return None


def _is_no_op(name: str, value: Value[object], enabled: Value[object]) -> bool:
    """Return whether a removed key had no effect at this value, so that deleting it is harmless."""
    if not isinstance(value, Known):
        return isinstance(value, Absent)
    if name in _NO_OP_VALUES:
        return value.value == _NO_OP_VALUES[name]
    return (not value.value and name not in _FALSY_HAS_AN_EFFECT) or known_or(
        enabled, None
    ) is False
