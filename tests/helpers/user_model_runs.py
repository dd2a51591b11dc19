"""Configs for the models in own.py, and a plain loop to compare their losses with."""

import json

import numpy as np
import own
import torch
from torch.utils.data import default_collate
from training import config_from

from zdoctor.train.schedule import learning_rate

SGD = {"name": "sgd", "lr": 0.1, "clip_norm": 0.5, "weight_decay": 0.1}


def user_config(model=(), data=(), optimizer=SGD, **keys):
    """Return a config that trains `own.Regressor` on `own.points`."""
    return config_from(
        model={"factory": "own:Regressor", "loss": "own:error", **dict(model)},
        data={"factory": "own:points", "global_batch": 12, "micro_batch": 2, **dict(data)},
        optimizer=optimizer,
        **keys,
    )


def plain_loop(job, steps):
    """Train on `own.points` in a plain loop, and return the losses and the model."""
    torch.manual_seed(job.seed)
    model, points, settings, losses = (
        own.Regressor(**job.model.arguments),
        own.points(),
        job.optimizer,
        [],
    )
    passes = (np.random.default_rng([0, n]).permutation(37) for n in range(job.data.epochs or 9))
    order = [int(index) for each in passes for index in each]
    spared = settings.weight_decay_on == "matrices"
    groups = [
        {
            "params": [each],
            "weight_decay": 0 if spared and each.dim() < 2 else settings.weight_decay,
        }
        for each in model.parameters()
    ]
    if settings.name == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(
            groups, betas=(settings.beta1, settings.beta2), eps=settings.eps
        )
    for step in range(1, steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(job, step)
        loss = own.error(model, default_collate([points[i] for i in order[12 * step - 12 :][:12]]))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses, model


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
