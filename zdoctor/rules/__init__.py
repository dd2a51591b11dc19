"""Functions from a Setup to findings, a module for each topic."""

from zdoctor.rules import (
    accelerate,
    auto_values,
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
    rendezvous,
    schedules,
    slurm,
    transformers,
    versions,
    zero,
)
from zdoctor.rules.base import Rule

_TOPICS = (
    *(keys, files, versions, deepspeed_values, zero, batch, precision, clipping, optimizers),
    *(optimizer_choice, schedules, overrides, pickling, checkpoints, collectives, loops, data),
    *(ddp, fsdp, fsdp_options, lightning_strategies, lightning_hooks, auto_values, transformers),
    *(accelerate, espnet, launchers, deepspeed_launcher, rendezvous, devices, slurm),
)
RULES: dict[str, Rule] = {
    rule.name: rule for topic in _TOPICS for rule in vars(topic).values() if isinstance(rule, Rule)
}
