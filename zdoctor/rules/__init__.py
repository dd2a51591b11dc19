"""Functions from a Setup to findings, a module for each topic."""

from zdoctor.rules import (
    accelerate,
    batch,
    checkpoints,
    clipping,
    collectives,
    data,
    ddp,
    deepspeed_values,
    espnet,
    files,
    fsdp,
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
    schedules,
    slurm,
    transformers,
    zero,
)
from zdoctor.rules.base import Rule

_TOPICS = (
    *(keys, files, releases, deepspeed_values, zero, batch, precision, clipping, optimizers),
    *(
        optimizer_choice,
        schedules,
        overrides,
        pickling,
        checkpoints,
        collectives,
        loops,
        data,
        ddp,
        fsdp,
    ),
    *(lightning_strategies, lightning_hooks, transformers, accelerate, espnet, launchers, slurm),
)
RULES: dict[str, Rule] = {
    rule.name: rule for topic in _TOPICS for rule in vars(topic).values() if isinstance(rule, Rule)
}
