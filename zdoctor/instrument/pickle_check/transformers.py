"""Test-serializes the parts of a Transformers checkpoint."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from typing import Any

from zdoctor.instrument.pickle_check.unpicklable import attempt, dump_json, find, format_error
from zdoctor.model.pickle_check import SaveAttempt, UnpicklableValue

_WRITERS = ("_save_checkpoint", "save_model", "_save")


def attempts(trainer: Any, model: Any, data: Any, is_running: bool) -> Iterator[SaveAttempt]:
    """Yield the result of serializing each part of the checkpoint, on the ranks that save it."""
    if is_running and not trainer.args.should_save:
        return
    for callback in trainer.callback_handler.callbacks:
        if any(base.__name__ == "ExportableState" for base in type(callback).__mro__):
            holder = f"{type(callback).__name__}.state()"
            yield attempt(holder, callback, callback.state, is_always_saved=False, save=dump_json)
    if (scheduler := trainer.lr_scheduler) is not None and not trainer.args.save_only_model:
        holder = f"{type(scheduler).__name__}.state_dict()"
        yield attempt(holder, scheduler, scheduler.state_dict, is_always_saved=False)
    for name in _WRITERS:
        writer = getattr(type(trainer), name, None)
        if writer and writer.__module__.partition(".")[0] not in ("transformers", "trl"):
            needs = f"a real checkpoint save, because {type(trainer).__name__} overrides {name}"
            yield SaveAttempt("the checkpoint", trainer, True, [], needs)
            return
    yield from _model_attempts(trainer, trainer.accelerator.unwrap_model(model))


def _model_attempts(trainer: Any, model: Any) -> Iterator[SaveAttempt]:
    """Yield the results for the parts that `Trainer.save_model` writes."""
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_fsdp_enabled and "FULL" not in str(getattr(plugin, "state_dict_type", "")):
        # In this case the Trainer saves only the shards.
        return
    fix = "remove it from the training arguments, which are pickled into training_args.bin."
    unsavable = [each._replace(fix=fix) for each in find(trainer.args, "args")]
    yield SaveAttempt("args", trainer.args, True, unsavable)
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if hasattr(model, "peft_config"):
        pass  # PEFT saves only its adapters.
    elif hasattr(model, "save_pretrained") and hasattr(model, "can_generate"):
        yield _try_save_pretrained("model.config", model.config)
        if model.can_generate():
            yield _try_save_pretrained("model.generation_config", model.generation_config)
    elif not getattr(trainer.args, "save_safetensors", True):
        # Before transformers 5, this option made the Trainer pickle the state dict instead.
        if not is_sharded:
            yield attempt("model.state_dict()", model, model.state_dict, is_always_saved=True)
    elif not is_sharded:
        yield SaveAttempt("model.state_dict()", model, True, [*_rejected_by_safetensors(model)])
    # The Trainer has `processing_class` from transformers 4.46.
    name = "processing_class" if hasattr(trainer, "processing_class") else "tokenizer"
    if (processor := getattr(trainer, name)) is not None:
        yield _try_save_pretrained(name, processor)


def _try_save_pretrained(path: str, part: Any) -> SaveAttempt:
    """Save a config or a tokenizer to a temporary folder.

    These objects are small, and only their own `save_pretrained` knows what it rejects.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="zdoctor-") as folder:
            part.save_pretrained(folder)
    except OSError as error:
        return SaveAttempt(
            path, part, True, [], f"a temporary folder to save {path} in ({format_error(error)})"
        )
    except Exception as error:
        problem = f"cannot be saved ({format_error(error)})"
        whole = UnpicklableValue(
            path, f"a {type(part).__name__}", problem, part, f"correct {path}."
        )
        return SaveAttempt(path, part, True, _json_culprits(error, path, part) or [whole])
    return SaveAttempt(path, part, True, [])


def _json_culprits(error: Exception, path: str, part: Any) -> list[UnpicklableValue]:
    """Return the attributes of `part` for which `json.dumps` raises the same message as `error`."""
    fix = f"store only plain data in {path}, which is saved as JSON."
    return [
        each._replace(fix=fix)
        for name, value in vars(part).items()
        for each in find(value, f"{path}.{name}", dump_json)
        if _json_error(each.value) == str(error)
    ]


def _json_error(value: Any) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        return str(error)


def _rejected_by_safetensors(model: Any) -> Iterator[UnpicklableValue]:
    """Yield the entries of a plain `nn.Module`'s state dict that safetensors rejects.

    The Trainer writes the state dict unchanged unless the model is a PreTrainedModel.
    """
    from safetensors.torch import _find_shared_tensors

    state, path = model.state_dict(), "model.state_dict()"
    tensors = {name: value for name, value in state.items() if hasattr(value, "is_contiguous")}
    problem = "safetensors cannot save"
    for name, value in state.items():
        if name not in tensors:
            yield UnpicklableValue(f"{path}[{name!r}]", "a non-tensor value", problem, value)
        elif not value.is_contiguous():
            fix = "call .contiguous() on the tensor."
            yield UnpicklableValue(
                f"{path}[{name!r}]", "a non-contiguous tensor", problem, value, fix
            )
    for first, *others in map(sorted, _find_shared_tensors(tensors)):
        fix = "subclass PreTrainedModel and declare the tied weights, or keep only one of them."
        for name in others[:1]:
            what = f"a tensor that shares memory with {first}"
            yield UnpicklableValue(f"{path}[{name!r}]", what, problem, state[name], fix)
