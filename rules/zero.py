"""A plain DeepSpeed training loop, shared by the rule examples."""

import deepspeed
import torch
from torch import nn


def train(config, net=None, optimizer=None, scheduler=None):
    """Train for four steps, and print the settings that took effect."""
    net = nn.Linear(8, 8) if net is None else net
    engine, *_ = deepspeed.initialize(
        model=net,
        model_parameters=net.parameters(),
        optimizer=optimizer,
        lr_scheduler=scheduler,
        config=config,
    )
    for _ in range(4):
        engine.backward(loss_of(engine))
        engine.step()
    report(engine)
    return engine


def loss_of(engine):
    inputs = torch.ones(4, 8, dtype=engine.get_data_types()[0])
    return engine(inputs).float().square().mean()


def report(engine):
    """Print the engine's effective settings, for `prints` in an evidence.yaml to match."""
    optimizer = engine.optimizer
    print("stage:", int(engine.zero_optimization_stage()))
    print("weights:", engine.get_data_types()[0])
    print("optimizer:", type(engine.basic_optimizer).__name__)
    print("lr:", round(optimizer.param_groups[0]["lr"], 8))
    print("scheduler:", type(engine.lr_scheduler).__name__)
    print("clipping:", float(engine.gradient_clipping()))
    print("accumulation:", engine.gradient_accumulation_steps())
    print("updates:", engine.global_steps)
    offloads = getattr(optimizer, "cpu_offload", False) or getattr(
        optimizer, "offload_optimizer", False
    )
    print("optimizer offloaded:", bool(offloads))
    print("parameters offloaded:", bool(getattr(optimizer, "offload_param", False)))
