"""The baseline of step_time.py: a minimal training step for the built-in GPT on each engine."""

import contextlib

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from zdoctor.train.engines.zero_config import deepspeed_config
from zdoctor.train.gpt import GPT, Block


def new_model(job):
    model = GPT(job.model)
    for block in model.blocks if job.compile else ():
        block.compile()
    return model


def new_optimizer(model, job):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=job.optimizer.fused or None)


def new_step(job, device):
    """Return a function that runs one optimizer step on random bytes already on the device."""
    ranks = torch.distributed.get_world_size()
    micro_batch, accumulation = job.split_batch(ranks)
    shape = accumulation, micro_batch, job.model.context + 1
    batches = torch.randint(256, shape, device=device)
    if job.strategy.startswith("zero"):
        return _deepspeed_step(job, ranks, batches)

    half = torch.bfloat16 if job.precision == "bf16" else None
    model = _wrap(new_model(job).to(device), job.strategy, half, device, ranks)
    optimizer = new_optimizer(model, job)

    def step():
        for number, batch in enumerate(batches, 1):
            defers = job.strategy == "ddp" and number < accumulation
            with model.no_sync() if defers else contextlib.nullcontext():
                with torch.autocast(device.type, half, half is not None):
                    loss = model(batch)
                (loss / accumulation).backward()
        if job.strategy == "fsdp1":
            model.clip_grad_norm_(1.0)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _wrap(model, strategy, half, device, ranks):
    if strategy == "ddp":
        return DistributedDataParallel(model)
    if strategy == "fsdp1":
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy({Block}),
            mixed_precision=MixedPrecision(half),
            device_id=device,
            use_orig_params=True,
        )
    mesh = init_device_mesh(device.type, (ranks,))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(half))
    return model


def _deepspeed_step(job, ranks, batches):
    import deepspeed

    model = new_model(job)
    config = deepspeed_config(job, ranks, sum(each.numel() for each in model.parameters()))
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=new_optimizer(model, job), config=config
    )

    def step():
        for batch in batches:
            engine.backward(engine(batch))
            engine.step()

    return step
