"""Test-serializes the parts of a Lightning checkpoint, in the order that the Trainer uses."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from zdoctor.instrument.pickle_check.unpicklable import attempt, find, parts
from zdoctor.model.pickle_check import HYPERPARAMETERS, SaveAttempt

_WRAPPERS = ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")


def attempts(trainer: Any, model: Any, data: Any, is_running: bool) -> Iterator[SaveAttempt]:
    """Yield the result of pickling each part of the checkpoint.

    All ranks must call this, because a user's hook may contain a collective.
    """
    if needs := _custom_writer(trainer.strategy):
        yield SaveAttempt("the checkpoint", trainer.strategy, True, [], needs)
        return
    writes = not is_running or _rank_writes(trainer)
    checkpoint: dict[str, Any] = {}
    results = [*_collect(checkpoint, trainer, model, data, is_running)]
    # An `on_save_checkpoint` hook may have removed an unpicklable value again.
    remaining = {id(each.value) for each in find(checkpoint, "")} if writes else set()
    for save_attempt in results:
        yield save_attempt._replace(
            unsavable=[c for c in save_attempt.unsavable if id(c.value) in remaining]
        )


def sent_to_ranks(trainer: Any, model: Any, data: Any) -> Iterator[SaveAttempt]:
    """Yield the result of pickling each object that `ddp_spawn` sends to its ranks."""
    for each in (model, data, *trainer.callbacks):
        name = type(each).__name__
        yield SaveAttempt(name, each, True, find(each, name))


def _collect(
    checkpoint: dict[str, Any], trainer: Any, model: Any, data: Any, is_running: bool
) -> Iterator[SaveAttempt]:
    """Fill `checkpoint` as Lightning would, and yield the result of pickling each part."""
    package = type(trainer._checkpoint_connector).__module__.partition(".")[0]
    checkpoint |= {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": sys.modules[package].__version__,
        "callbacks": {},
    }

    def part(
        holder: str, owner: Any, get: Callable[[], Any], key: str, into: Any = None
    ) -> SaveAttempt:
        is_always_saved = key != "lr_schedulers" and key != "optimizer_states" and into is None
        into = checkpoint if into is None else into
        return attempt(
            holder, owner, lambda: into.setdefault(key, get()), is_always_saved=is_always_saved
        )

    yield part(_holder_name(model), model, partial(_local_state_dict, trainer, model), "state_dict")
    loops = trainer._checkpoint_connector._get_loops_state_dict
    yield part("trainer.fit_loop.state_dict()", None, loops, "loops")
    is_full = not is_running or not all(
        getattr(saver, "save_weights_only", False) for saver in trainer.checkpoint_callbacks
    )
    callbacks = trainer.callbacks if is_full else []
    for each in callbacks:
        yield part(
            _holder_name(each), each, each.state_dict, each.state_key, checkpoint["callbacks"]
        )
    # Getting the real optimizer state would gather shards, and under FSDP2 take a step first.
    yield part("trainer.optimizers", None, partial(_param_groups, trainer), "optimizer_states")
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    states: dict[str, Any] = {}
    for number, each in enumerate(schedulers):
        yield part(_holder_name(each), each, each.state_dict, str(number), states)
    checkpoint["lr_schedulers"] = [*states.values()]

    # When `fit` starts, Lightning drops the hyperparameters that cannot be pickled at that time.
    checkpoint["hyper_parameters"] = saved = {
        key: value for key, value in model.hparams.items() if is_running or not find(value, "")
    }
    yield from (_hyperparameter(model, key, value) for key, value in saved.items())
    if hasattr(data, "CHECKPOINT_HYPER_PARAMS_KEY"):
        name = type(data).__qualname__
        yield part(
            f"{name}.hparams", data, lambda: dict(data.hparams), "datamodule_hyper_parameters"
        )
        yield part(_holder_name(data), data, data.state_dict, name)

    known = {each.path for each in find(checkpoint, "checkpoint")}
    for owner in (*callbacks, model):
        if type(owner).on_save_checkpoint.__module__.endswith(("callbacks.callback", "core.hooks")):
            continue
        given = (checkpoint,) if owner is model else (trainer, model, checkpoint)
        save_attempt = attempt(
            _holder_name(owner, "on_save_checkpoint"),
            owner,
            partial(_run_save_hook, owner.on_save_checkpoint, *given),
            is_always_saved=owner is model,
            path="checkpoint",
        )
        yield save_attempt._replace(
            unsavable=[each for each in save_attempt.unsavable if each.path not in known]
        )
        known.update(each.path for each in save_attempt.unsavable)


def _hyperparameter(model: Any, key: str, value: Any) -> SaveAttempt:
    path = f"{type(model).__name__}.hparams"
    has_layers = any(
        isinstance(each, torch.nn.Module) for each in (value, *dict(parts(value)).values())
    )
    fix = f'exclude {key} from the hyperparameters: save_hyperparameters(ignore=["{key}"]).'
    found = [each._replace(fix=fix) for each in find(value, f"{path}[{key!r}]")[:1]]
    return SaveAttempt(HYPERPARAMETERS if has_layers else path, model, True, found)


def _holder_name(owner: Any, method: str = "state_dict") -> str:
    return f"{type(owner).__name__}.{method}()"


def _run_save_hook(hook: Callable[..., None], *given: Any) -> Any:
    hook(*given)
    return given[-1]


def _local_state_dict(trainer: Any, model: torch.nn.Module) -> dict[str, Any]:
    """Return this rank's part of the model's state. FSDP's `state_dict` would gather all of it."""
    if not any(hasattr(each, "_fsdp_wrapped_module") for each in (trainer.model, *model.modules())):
        return model.state_dict()
    found: dict[str, Any] = {n: p.detach() for n, p in model.named_parameters()}
    found.update(model.named_buffers())
    for name, module in model.named_modules():
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            found[f"{name}._extra_state".lstrip(".")] = module.get_extra_state()
    for wrapper in _WRAPPERS:
        found = {name.replace(wrapper, ""): value for name, value in found.items()}
    return found


def _param_groups(trainer: Any) -> list[dict[str, Any]]:
    """Return each optimizer's state dict with only the options of its parameter groups."""
    return [
        {"state": {}, "param_groups": [{**group, "params": []} for group in each.param_groups]}
        for each in trainer.optimizers
    ]


def _rank_writes(trainer: Any) -> bool:
    """Return whether this rank saves: rank 0 does, and any rank that DeepSpeed gives a file."""
    return bool(getattr(trainer.model, "save_non_zero_checkpoint", trainer.is_global_zero))


def _custom_writer(strategy: Any) -> str | None:
    """Return why the checkpoint cannot be tested if `save_checkpoint` is overridden, else None."""
    plugin = strategy.checkpoint_io
    for each in (strategy, getattr(plugin, "checkpoint_io", plugin)):
        if "lightning" not in type(each).save_checkpoint.__module__.partition(".")[0]:
            return (
                f"a real checkpoint save, because {type(each).__name__} has its own save_checkpoint"
            )
    return None
