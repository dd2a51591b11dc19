"""Runs one of the guide's examples inside a replayed rank, and writes down what it really did."""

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

SEEN = {"losses": [], "rates": []}


def run(folder, script):
    os.chdir(folder)
    sys.path.insert(0, folder)
    # The logger and the displays would take a third of the time.
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    _add_callback(L.Trainer, lambda trainer: _LightningWatch(), **quiet)
    _watch_transformers()
    try:
        for command in _commands(script):
            names = _execute(command)
            replay.KEEP_ALIVE.append(names)
            if script == "infer.py":
                SEEN["outputs"] = _outputs(names["model"])
    finally:
        if dist.get_rank() == 0:
            with open("seen.json", "w") as file:
                json.dump(SEEN, file)


def save_base_model(folder):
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
    """This process stands in for the one that the command would start."""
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
    raise AssertionError(f"nothing here runs {command}")


def _add_callback(trainer, watch, **more):
    real = trainer.__init__

    def init(self, *given, callbacks=(), **named):
        real(self, *given, callbacks=[*callbacks, watch(self)], **named, **more)

    trainer.__init__ = init


def _watch_transformers():
    _add_callback(transformers.Trainer, _TransformersWatch)
    real = transformers.Trainer.training_step

    def training_step(self, model, batch, *rest):
        SEEN["batch"] = len(batch["input_ids"])
        return real(self, model, batch, *rest)

    transformers.Trainer.training_step = training_step


class _LightningWatch(L.Callback):
    def on_train_start(self, trainer, module):
        self.first = [each.clone() for each in _held(module.parameters())]
        module.head.register_forward_hook(
            lambda head, *_: SEEN.update(forward_dtype=_name(head.weight.dtype))
        )

    def on_after_backward(self, trainer, module):
        SEEN.setdefault("gradients", _count(each.grad for each in module.parameters()))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        loss = outputs["loss"].float() * trainer.accumulate_grad_batches
        dist.all_reduce(loss)
        SEEN["losses"].append(loss.item() / dist.get_world_size())
        SEEN["rates"].append(trainer.optimizers[0].param_groups[0]["lr"])
        SEEN["batch"] = len(batch)

    def on_train_end(self, trainer, module):
        pairs = zip(self.first, _held(module.parameters()), strict=True)
        SEEN["moved"] = sum(int((first != last).sum()) for first, last in pairs)
        _note_end(trainer.model, trainer.optimizers[0])


class _TransformersWatch(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_begin(self, *_, **__):
        # Under DeepSpeed, the rate that the Trainer logs may be the next step's.
        SEEN["rates"].append(self.trainer.optimizer.param_groups[0]["lr"])

    def on_step_end(self, args, state, control, **_):
        control.should_log = True

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            SEEN["losses"].append(logs["loss"])

    def on_train_end(self, *_, **__):
        _note_end(self.trainer.model_wrapped, self.trainer.optimizer)


def _note_end(model, optimizer):
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    SEEN["optimizer"] = type(optimizer).__name__
    SEEN["moments"] = _count(state.get("exp_avg") for state in optimizer.state.values())
    SEEN["adam_steps"] = max(int(state.get("step", 0)) for state in [{}, *optimizer.state.values()])
    SEEN["decays"] = [group["weight_decay"] for group in optimizer.param_groups]
    SEEN["weights"] = _count(model.parameters())
    SEEN["dtype"] = _name(next(model.parameters()).dtype)
    if isinstance(model, deepspeed.DeepSpeedEngine):
        SEEN["clipping"] = model.gradient_clipping()
        SEEN["skipped"] = model.skipped_steps
    SEEN["outputs"] = _outputs(model)


def _held(tensors):
    """This rank's part of each, under FSDP2 and ZeRO-3 too."""
    local = [getattr(each, "_local_tensor", each) for each in tensors if each is not None]
    return [getattr(each, "ds_tensor", each) for each in local]


def _count(tensors):
    return sum(each.numel() for each in _held(tensors))


def _name(dtype):
    return str(dtype).removeprefix("torch.")


@torch.no_grad()
def _outputs(model):
    output = model(torch.arange(8)[None])
    return getattr(output, "logits", output).flatten().tolist()
