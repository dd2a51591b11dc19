"""Example user models, datasets, losses and callbacks, which tests name by import path."""

import json
import multiprocessing
import os
import random
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import zdoctor


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(7, 7), nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.dropout(self.linear(hidden).tanh())


class Regressor(nn.Module):
    """A model with what the built-in GPT lacks: frozen and tied parameters, and buffers."""

    def __init__(self, dropout=0.0, layers=2, spare=False):
        super().__init__()
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(layers))
        self.first, self.again = nn.Linear(7, 7), nn.Linear(7, 7)
        self.again.weight = self.first.weight
        self.head = nn.Linear(7, 1)
        self.spare = nn.Linear(2, 2) if spare else None
        self.register_buffer("shift", torch.rand(5))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, features):
        self.calls += self.training
        hidden = self.first(self.frozen(features + self.shift.to(features.dtype)))
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(self.again(hidden)).squeeze(-1)


def error(model, batch):
    return functional.smooth_l1_loss(model(batch[0]), batch[1])


def answers(model, batch):
    return model(batch[0])


def points(count=37, seed=0):
    features = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(features, features.sum(1).sin())


class NoisyPoints:
    """A dataset that uses the global random generators of Python, NumPy and torch."""

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.randn(5) + random.random(), torch.tensor(np.random.rand())


def shuffled_points(count=23):
    order = list(range(count))
    random.shuffle(order)
    yield from map(points(count).__getitem__, order)


def uneven_points(counts):
    rank = int(os.environ["RANK"])
    yield from points(counts[rank], seed=rank)


def failing_points(after):
    yield from points(after)
    raise OSError("the disk has gone")


def stack(on_meta):
    with torch.device("meta" if on_meta else "cpu"):
        layers = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)
        return nn.Sequential(*layers, nn.Flatten(0))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))


def bare_meta_parameter():
    return nn.ParameterList([nn.Parameter(torch.empty(3, device="meta"))])


class Recorder(zdoctor.Callback):
    """Records losses and hook calls. Its state becomes unsavable after `spoil_at` steps."""

    def __init__(self, stop_at=None, spoil_at=None):
        self.losses, self.stop_at, self.spoil_at, self.hooks = [], stop_at, spoil_at, []

    def on_start(self, run):
        self.hooks.append(f"start {run.step}")

    def on_step(self, run):
        self.losses.append(run.loss)
        if run.step == self.stop_at and run.rank == run.world_size - 1:
            run.stop()

    def on_validation(self, run):
        self.hooks.append(f"validation {run.step}")

    def on_checkpoint(self, run, path):
        self.hooks.append(f"checkpoint {json.loads((path / 'zdoctor.json').read_text())['step']}")

    def on_end(self, run):
        (run.output / f"hooks{run.rank}.json").write_text(json.dumps(self.hooks))

    def state_dict(self):
        is_unsavable = self.spoil_at is not None and len(self.losses) >= self.spoil_at
        return {"losses": self.losses, "more": [1, {"key": lambda: 0} if is_unsavable else 2]}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Served:
    """A dataset that gets each sample from a process of its own."""

    def __init__(self):
        self.connection, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=self.serve, args=[theirs]).start()

    def serve(self, connection):
        while True:
            connection.send([connection.recv() % 7] * 5)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.connection.send(index)
        return self.connection.recv()


class Talks(zdoctor.Callback):
    def on_step(self, run):
        print("step", run.step, flush=True)


class CountsOpenedFiles(zdoctor.Callback):
    """Writes how many different checkpoint files its rank has opened before the first step."""

    def __init__(self):
        self.opened = set()
        sys.addaudithook(lambda event, values: event == "open" and self.opened.add(str(values[0])))

    def on_start(self, run):
        count = sum(name.endswith((".distcp", "_states.pt")) for name in self.opened)
        (run.output / f"opened-{run.rank}").write_text(str(count))
