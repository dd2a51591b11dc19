"""Functions from a Setup to findings, a module for each topic."""

from zdoctor.rules import (
    accelerate,
    batch,
    checkpoints,
    clipping,
    collectives,
    data,
    ddp,
    deepspeed_launcher,
    deepspeed_values,
    devices,
    espnet,
    files,
    filling,
    fsdp,
    fsdp_options,
    keys,
    launchers,
    lightning_hooks,
    lightning_strategies,
    loops,
    optimizer_choice,
    optimizers,
    overrides,
    pickling,
    precision,
    releases,
    rendezvous,
    schedules,
    slurm,
    transformers,
    zero,
)
from zdoctor.rules.base import Rule

_TOPICS = (
    *(keys, files, releases, deepspeed_values, zero, batch, precision, clipping, optimizers),
    *(optimizer_choice, schedules, overrides, pickling, checkpoints, collectives, loops, data),
    *(ddp, fsdp, fsdp_options, lightning_strategies, lightning_hooks, filling, transformers),
    *(accelerate, espnet, launchers, deepspeed_launcher, rendezvous, devices, slurm),
)
RULES: dict[str, Rule] = {
    rule.name: rule for topic in _TOPICS for rule in vars(topic).values() if isinstance(rule, Rule)
}
