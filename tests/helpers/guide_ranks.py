"""Run one of the guide's examples inside a rank, and record its behavior in observed.json."""

import json
import os
import runpy
import shlex
import sys

import deepspeed
import lightning as L
import replay
import replay_launch
import torch
import torch.distributed as dist
import transformers

OBSERVED = {"losses": [], "learning_rates": []}


def run(folder, script):
    os.chdir(folder)
    sys.path.insert(0, folder)
    # The logger, progress bar and model summary would take a third of the run time.
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    _add_callback(L.Trainer, lambda trainer: _LightningRecorder(), **quiet)
    _record_transformers()
    try:
        for command in _commands(script):
            names = _execute(command)
            replay.KEEP_ALIVE.append(names)
            if script == "infer.py":
                OBSERVED["outputs"] = _outputs(names["model"])
    finally:
        if dist.get_rank() == 0:
            with open("observed.json", "w") as file:
                json.dump(OBSERVED, file)


def save_base_model(folder):
    """Save the tiny GPT-2 that the Transformers examples load as `base-model`."""
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 16, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(f"{folder}/base-model")


def _commands(script):
    if script.endswith(".py"):
        return [["python", script]]
    with open(script) as file:
        return [shlex.split(line) for line in file.read().replace("\\\n", " ").splitlines()]


def _execute(command):
    """Run `command` in this process instead of a new one, and return the script's globals."""
    match command:
        case ["torchrun", *rest]:
            return _execute(["python", *replay_launch.by_torchrun(rest)])
        case ["accelerate", *rest]:
            return _execute(["python", "-m", "accelerate.commands.accelerate_cli", *rest])
        case ["python", "-m", module, *rest]:
            sys.argv = [module, *rest]
            return runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["python", path, *rest]:
            sys.argv = [path, *rest]
            return runpy.run_path(path, run_name="__main__")
    raise AssertionError(f"unsupported command: {command}")


def _add_callback(trainer, create_callback, **overrides):
    """Patch a Trainer class so that each instance gets one more callback, and `overrides`."""
    real = trainer.__init__

    def init(self, *args, callbacks=(), **kwargs):
        real(self, *args, callbacks=[*callbacks, create_callback(self)], **kwargs, **overrides)

    trainer.__init__ = init


def _record_transformers():
    _add_callback(transformers.Trainer, _TransformersRecorder)
    real = transformers.Trainer.training_step

    def training_step(self, model, batch, *rest):
        OBSERVED["batch_size"] = len(batch["input_ids"])
        return real(self, model, batch, *rest)

    transformers.Trainer.training_step = training_step


class _LightningRecorder(L.Callback):
    def on_train_start(self, trainer, module):
        self.first = [each.clone() for each in _local_shards(module.parameters())]
        module.head.register_forward_hook(
            lambda head, *_: OBSERVED.update(forward_dtype=_dtype_name(head.weight.dtype))
        )

    def on_after_backward(self, trainer, module):
        OBSERVED.setdefault("gradients", _count(each.grad for each in module.parameters()))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        loss = outputs["loss"].float() * trainer.accumulate_grad_batches
        dist.all_reduce(loss)
        OBSERVED["losses"].append(loss.item() / dist.get_world_size())
        OBSERVED["learning_rates"].append(trainer.optimizers[0].param_groups[0]["lr"])
        OBSERVED["batch_size"] = len(batch)

    def on_train_end(self, trainer, module):
        pairs = zip(self.first, _local_shards(module.parameters()), strict=True)
        OBSERVED["changed"] = sum(int((first != last).sum()) for first, last in pairs)
        _record_final_state(trainer.model, trainer.optimizers[0])


class _TransformersRecorder(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_begin(self, *_, **__):
        # Under DeepSpeed, the Trainer may log the learning rate of the next step.
        OBSERVED["learning_rates"].append(self.trainer.optimizer.param_groups[0]["lr"])

    def on_step_end(self, args, state, control, **_):
        control.should_log = True

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            OBSERVED["losses"].append(logs["loss"])

    def on_train_end(self, *_, **__):
        _record_final_state(self.trainer.model_wrapped, self.trainer.optimizer)


def _record_final_state(model, optimizer):
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    OBSERVED["optimizer"] = type(optimizer).__name__
    OBSERVED["moments"] = _count(state.get("exp_avg") for state in optimizer.state.values())
    OBSERVED["adam_steps"] = max(
        int(state.get("step", 0)) for state in [{}, *optimizer.state.values()]
    )
    OBSERVED["weight_decays"] = [group["weight_decay"] for group in optimizer.param_groups]
    OBSERVED["parameters"] = _count(model.parameters())
    OBSERVED["dtype"] = _dtype_name(next(model.parameters()).dtype)
    if isinstance(model, deepspeed.DeepSpeedEngine):
        OBSERVED["clipping"] = model.gradient_clipping()
        OBSERVED["skipped"] = model.skipped_steps
    OBSERVED["outputs"] = _outputs(model)


def _local_shards(tensors):
    """Return this rank's part of each tensor, unwrapping FSDP2 and ZeRO-3 shards."""
    local = [getattr(each, "_local_tensor", each) for each in tensors if each is not None]
    return [getattr(each, "ds_tensor", each) for each in local]


def _count(tensors):
    return sum(each.numel() for each in _local_shards(tensors))


def _dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


@torch.no_grad()
def _outputs(model):
    output = model(torch.arange(8)[None])
    return getattr(output, "logits", output).flatten().tolist()
