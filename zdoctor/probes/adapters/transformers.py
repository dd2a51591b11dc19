"""Run a probe under the Transformers Trainer."""

from __future__ import annotations

import json
import os
import time
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import SequentialSampler
from transformers.trainer_callback import ExportableState

from zdoctor.instrument.pickle_check import unpicklable
from zdoctor.instrument.recorders import checkpoint_state
from zdoctor.launch.events import emit
from zdoctor.model.train_config import UNSHARDED, zero_stage
from zdoctor.model.trainer_spec import EPOCH_STEPS
from zdoctor.probes.adapters import transformers_fsdp
from zdoctor.probes.adapters.base import AdapterContext
from zdoctor.train.engines.base import Unsupported

_SUMMARY = "callbacks.json"


def fit(context: AdapterContext) -> None:
    """Build the Trainer with the user's callbacks, and train or resume for `context.steps`."""
    size, is_single_process = context.world.size, context.config.strategy == UNSHARDED
    if is_single_process:
        for name in ("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
    else:
        # Accelerate requires these variables even though the process group already exists.
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", "0")
    arguments = transformers.TrainingArguments(**_arguments(context))
    if is_single_process:
        # Otherwise the Trainer would use DataParallel on every visible GPU.
        arguments._n_gpu = min(arguments.n_gpu, 1)
    model: nn.Module = _Model(context)
    if context.config.model.lora:
        vars(model)["_no_split_modules"] = [each.__name__ for each in context.block_classes]
        inject = import_module("zdoctor.train.models.lora").inject
        model = inject(model, context.config, as_peft_model=True)
    trainer = _Trainer(
        model,
        arguments,
        data_collator=lambda records: {"batch": records[0]},
        # Accelerate assigns records round-robin, so repeating each gives every rank its own list.
        train_dataset=[batch for batch in context.batches for _ in range(size)],
        eval_dataset=[context.common_batch] * size,
        callbacks=context.user_callbacks,
    )
    # Transformers 4 does not look inside a PeftModel for the argument `return_loss`.
    trainer.context, trainer.can_return_loss = context, True
    trainer.add_callback(_Observer(context, trainer))
    emit("phase", name="loading" if context.resumes_from else "set-up")
    trainer.train(str(context.resumes_from) if context.resumes_from else None)
    context.end()


def _arguments(context: AdapterContext) -> dict[str, Any]:
    config, settings = context.config, context.config.optimizer
    on_cpu, is_zero = context.world.device.type == "cpu", zero_stage(config.strategy) is not None
    if on_cpu and config.precision == "fp16" and not is_zero:
        raise Unsupported("Accelerate does not support fp16 on CPU ranks; try --precision bf16")
    if settings.clip_value:
        raise Unsupported("the Transformers Trainer clips only by norm")
    arguments = {
        "output_dir": str(context.output),
        "use_cpu": on_cpu,
        "ddp_backend": "gloo" if on_cpu and config.strategy != UNSHARDED else None,
        "bf16": config.precision == "bf16",
        "fp16": config.precision == "fp16",
        "max_steps": config.steps,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": context.accumulation,
        "max_grad_norm": settings.clip_norm,
        "learning_rate": settings.lr,
        "adam_epsilon": settings.eps,
        "warmup_steps": settings.warmup_steps,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": EPOCH_STEPS,
        "metric_for_best_model": "loss",
        "prediction_loss_only": True,
        "save_strategy": "steps" if config.checkpoint.every else "no",
        "save_steps": config.checkpoint.every or EPOCH_STEPS,
        "report_to": [],
        "disable_tqdm": True,
        "remove_unused_columns": False,
        **context.spec.arguments,
    }
    if is_zero:
        arguments["deepspeed"] = context.deepspeed_config()
    elif config.strategy.startswith("fsdp"):
        arguments.update(transformers_fsdp.arguments(context))
    return arguments


def _verify_settings(context: AdapterContext, trainer: Any) -> None:
    asked = {key.removeprefix("ddp_"): value for key, value in context.spec.arguments.items()}
    in_force = {}
    if not trainer.is_deepspeed_enabled:
        in_force["precision"] = trainer.accelerator.mixed_precision.replace("no", "fp32")
    if context.config.strategy.startswith("fsdp") and trainer.is_fsdp_enabled:
        asked |= transformers_fsdp.asked(context)
        in_force |= transformers_fsdp.plugin_settings(trainer.accelerator.state.fsdp_plugin)
    context.verify_settings(trainer.model_wrapped, asked, in_force)


class _Model(nn.Module):
    """Wraps the probe's model in the interface that the Trainer expects, and records its losses."""

    # Accelerate 1.6 expects this attribute of Transformers' own models, and `dtype`.
    _no_split_modules = None

    def __init__(self, context: AdapterContext) -> None:
        super().__init__()
        self.root, self._context = context.model.root, context
        hooked: Any = self
        hooked.register_state_dict_post_hook(lambda _, state, *__: _untie(state))

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, batch: Any, return_loss: bool = True) -> dict[str, torch.Tensor]:
        loss = self.root(batch)
        if self.training:
            self._context.add_loss(loss)
        else:
            self._context.validation_loss = loss.item()
        return {"loss": loss}


def _untie(state: dict[str, Any]) -> None:
    """Clone tied weights in a state dict, because safetensors rejects shared tensors.

    Transformers' own models also remove the sharing before they save.
    """
    seen = set()
    for name, tensor in state.items():
        if type(tensor) is torch.Tensor and tensor.numel():
            state[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
            seen.add(tensor.data_ptr())


class _Trainer(transformers.Trainer):  # type: ignore[misc]
    """A Trainer that reads batches in order, and checks callback state before it saves."""

    context: AdapterContext

    def _get_train_sampler(self, *_: Any) -> Any:
        return SequentialSampler(self.train_dataset)

    def _save_checkpoint(self, *given: Any, **named: Any) -> None:
        emit("phase", name="saving")
        for name, callback in self.stateful().items():
            if not self.context.spec.saves_callbacks:
                callback.state = lambda: {"args": {}, "attributes": {}}
            checkpoint_state.require_savable(
                callback.state(), f"{name}.state()", unpicklable.dump_json
            )
        if self.is_world_process_zero() and self.state.global_step == self.args.save_steps:
            (self.context.output / _SUMMARY).write_text(json.dumps(self.summary()))
        super()._save_checkpoint(*given, **named)
        emit("phase", name="training")

    def stateful(self) -> dict[str, Any]:
        listed = self.callback_handler.callbacks
        return {type(each).__name__: each for each in listed if isinstance(each, ExportableState)}

    def summary(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, callback in self.stateful().items():
            found |= checkpoint_state.summary(callback.state, f"{name}.state()")
        return found


class _Observer(transformers.TrainerCallback):  # type: ignore[misc]
    """Reports each step and checks restored state. It runs after the user's callbacks."""

    def __init__(self, context: AdapterContext, trainer: _Trainer) -> None:
        self._context, self._trainer = context, trainer
        self._started = time.perf_counter()

    def on_train_begin(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        context = self._context
        restores = arguments.restore_callback_states_from_checkpoint
        if context.resumes_from and restores and context.world.rank == 0:
            saved = json.loads((context.output / _SUMMARY).read_text())
            if lost := checkpoint_state.first_mismatch(saved, self._trainer.summary()):
                emit("state-lost", message=lost)
        # Resuming appends recreated callbacks after this one, so move this one to the end.
        listed = self._trainer.callback_handler.callbacks
        self._trainer.callback_handler.callbacks = sorted(listed, key=lambda each: each is self)
        _verify_settings(context, self._trainer)
        context.begin()

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        self._prevent_early_stop(state, control)
        control.should_log = True
        # A resumed run must not save, or it could replace the checkpoint that it is testing.
        control.should_save &= not self._context.resumes_from

    def on_log(self, arguments: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if state.global_step > self._context.step:
            before, self._started = self._started, time.perf_counter()
            skipped = self._trainer.accelerator.optimizer_step_was_skipped
            self._context.end_step(logs.get("grad_norm"), self._started - before, skipped)
        self._prevent_early_stop(state, control)

    def on_evaluate(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        self._prevent_early_stop(state, control)

    def _prevent_early_stop(self, state: Any, control: Any) -> None:
        """Stop exactly at the last step, whatever the user's callbacks requested."""
        control.should_training_stop = state.global_step >= self._context.steps[-1]
        control.should_epoch_stop = False
