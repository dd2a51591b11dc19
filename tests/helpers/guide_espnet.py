"""Run ESPnet's DeepSpeedTrainer on train.yaml and a toy model, inside a rank.

ESPnet is installed without its dependencies. The trainer only uses them to check types, format
durations and draw plots, so they are replaced with stubs. Its transfers to CUDA are patched out.
"""

import argparse
import copy
import os
import sys
from importlib import import_module
from types import SimpleNamespace

import guide_ranks
import torch
import torch.distributed as dist
import yaml
from torch import nn

BATCHES = 10


class Model(nn.Module):
    """Returns a mean loss, statistics and the batch size, like ESPnet's ASR models."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, speech, utt_id):
        loss = (self.layer(speech) - speech).float().square().mean()[None]
        return loss, {"loss": loss.detach()}, torch.tensor([len(speech)])


def import_trainer():
    sys.path.append(f"{sys.prefix}/sources")
    sys.modules["typeguard"] = SimpleNamespace(typechecked=lambda function: function)
    sys.modules["humanfriendly"] = SimpleNamespace(format_timespan=str)
    plots = SimpleNamespace(calculate_all_attentions=None)
    sys.modules["espnet2.main_funcs.calculate_all_attentions"] = plots
    module = import_module("espnet2.train.deepspeed_trainer")
    module.Reporter.matplotlib_plot = lambda *_: None
    to_device = module.to_device
    module.to_device = lambda batch, _, dtype: to_device(batch, "cpu", dtype)
    torch.Tensor.cuda = lambda self: self
    return module.DeepSpeedTrainer


def record_training(trainer, first_batch, untrained):
    """Patch `trainer` to record its losses and settings after each epoch.

    `gradient_ratio` is the norm of the first gradient, divided by the norm of the gradient of the
    mean loss on the same batch.
    """
    observed, real = guide_ranks.OBSERVED, trainer.train_one_epoch
    untrained(first_batch, None)[0].backward()
    true_norm = nn.utils.get_total_norm(each.grad for each in untrained.parameters())

    def train_one_epoch(model, iterator, reporter, options):
        real(model=model, iterator=iterator, reporter=reporter, options=options)
        observed["losses"] += [float(each.value) for each in reporter.stats["loss"]]
        observed["learning_rates"] += [
            float(each.value) for each in reporter.stats["learning_rate"]
        ]
        norm = reporter.stats["grad_norm"][model.gradient_accumulation_steps() - 1].value
        observed.setdefault("gradient_ratio", float(norm / true_norm))
        observed.update(clipping=model.gradient_clipping(), steps=model.global_steps)
        observed["dtype"] = str(model.module.layer.weight.dtype).removeprefix("torch.")

    trainer.train_one_epoch = train_one_epoch


def main():
    guide_ranks.OBSERVED["missing"] = None
    with open("train.yaml") as file:
        options = {"resume": False, "log_interval": None, "seed": 0, **yaml.safe_load(file)}
    arguments = argparse.Namespace(**options, output_dir="exp", train_dtype="float32")
    torch.manual_seed(0)
    model, speech = Model(), torch.randn(arguments.batch_size, 4)
    local_batch = speech[dist.get_rank() :: dist.get_world_size()]
    batches = SimpleNamespace(
        build_iter=lambda _: [([], {"speech": local_batch}) for _ in range(BATCHES)]
    )
    trainer = import_trainer()
    record_training(trainer, speech, copy.deepcopy(model))
    try:
        trainer.run(model, batches, batches, trainer.build_options(arguments))
    except FileNotFoundError as error:
        # Only rank 0 averages checkpoints. If it raised, the other rank would keep waiting, and the
        # fork server would have to be restarted.
        guide_ranks.OBSERVED["missing"] = os.path.basename(error.filename)
