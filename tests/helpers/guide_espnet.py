"""Runs ESPnet's own DeepSpeedTrainer on train.yaml and a toy model, inside a replayed rank.

ESPnet is installed without its dependencies. What the trainer needs of them only checks types,
words times and draws plots, and is left out, as are its moves to CUDA.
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
    """As ESPnet's ASR models do, it returns a mean loss, statistics and the batch size."""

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


def watch(trainer, first_batch, untrained):
    """Notes each epoch's losses, and the first gradient as a share of the mean loss's own."""
    seen, real = guide_ranks.SEEN, trainer.train_one_epoch
    untrained(first_batch, None)[0].backward()
    true_norm = nn.utils.get_total_norm(each.grad for each in untrained.parameters())

    def train_one_epoch(model, iterator, reporter, options):
        real(model=model, iterator=iterator, reporter=reporter, options=options)
        seen["losses"] += [float(each.value) for each in reporter.stats["loss"]]
        seen["rates"] += [float(each.value) for each in reporter.stats["learning_rate"]]
        norm = reporter.stats["grad_norm"][model.gradient_accumulation_steps() - 1].value
        seen.setdefault("gradient_share", float(norm / true_norm))
        seen.update(clipping=model.gradient_clipping(), steps=model.global_steps)
        seen["dtype"] = str(model.module.layer.weight.dtype).removeprefix("torch.")

    trainer.train_one_epoch = train_one_epoch


def main():
    guide_ranks.SEEN["missing"] = None
    with open("train.yaml") as file:
        given = {"resume": False, "log_interval": None, "seed": 0, **yaml.safe_load(file)}
    arguments = argparse.Namespace(**given, output_dir="exp", train_dtype="float32")
    torch.manual_seed(0)
    model, speech = Model(), torch.randn(arguments.batch_size, 4)
    own = speech[dist.get_rank() :: dist.get_world_size()]
    batches = SimpleNamespace(build_iter=lambda _: [([], {"speech": own}) for _ in range(BATCHES)])
    trainer = import_trainer()
    watch(trainer, speech, copy.deepcopy(model))
    try:
        trainer.run(model, batches, batches, trainer.build_options(arguments))
    except FileNotFoundError as error:
        # Rank 0 averages alone. Raising would leave the other waiting, and cost a new nursery.
        guide_ranks.SEEN["missing"] = os.path.basename(error.filename)
