"""A model and helpers for the rule examples that use torch.distributed directly."""

import torch
import torch.distributed as dist
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Block(), Block(), Block()])
        self.head = nn.Linear(8, 8)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def sample(self, x):
        return self.forward(x).argmax(-1)


def batch():
    """Return a batch that differs on each rank."""
    return torch.full((4, 8), 1.0 + dist.get_rank())


def train(model, optimizer):
    """Train for three steps, and print whether the loss changed."""
    losses = []
    for _ in range(3):
        loss = model(batch()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print("loss changes:", losses[0] != losses[-1])


def same_on_all_ranks(value):
    """Print whether `value` is equal on every rank."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    print("same on all ranks:", all(each == values[0] for each in values))
