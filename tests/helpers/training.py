"""Runs the trainer on real ranks that start from one shared fork server."""

import contextlib
import json
from dataclasses import replace

import pytest
import torch
from support import faulty

from zdoctor.environment import devices
from zdoctor.frontends.trainer_config.config import load_config
from zdoctor.model.train_config import STRATEGIES, DataSettings, ModelSettings, TrainConfig
from zdoctor.train import launcher, session
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.data import RandomWindowLoader
from zdoctor.train.gpt import GPT
from zdoctor.train.schedule import learning_rate
from zdoctor.train.user_code import UserCode

# Neither 2 nor 4 ranks divide this width, so every sharded engine needs padding.
CONFIG = TrainConfig(model=ModelSettings(1, 21, 3, 9), data=DataSettings(None, 12, 2))


@contextlib.contextmanager
def trainer(logs, on_gpu=False):
    """Yield a function that trains on new ranks. Its `task` attribute runs any other task.

    `plan` returns a config with what depends on its data, and the lines of its plan.
    With `on_gpu`, the ranks share one GPU.
    """
    all_devices = devices.choose(2, None, share_gpu=True) if on_gpu else devices.choose(None, 2)

    def train(output, strategy, ranks, steps, job=CONFIG, **settings):
        job, folder = replace(job, strategy=strategy, **settings), RunDir(output)
        rank_devices = replace(all_devices, count=ranks)
        return launcher.run_training(
            supervisor,
            "train",
            job,
            rank_devices,
            folder,
            steps,
            save_last=True,
            on_event=lambda _: None,
        )

    def task(name, strategy, ranks, job, **arguments):
        job, rank_devices = replace(job, strategy=strategy), replace(all_devices, count=ranks)
        return launcher.run_task(supervisor, name, name, job, rank_devices, UserCode(), arguments)

    def plan(output, job, ranks=2):
        rank_devices = replace(all_devices, count=ranks)
        return session.planned(job, UserCode(), RunDir(output), rank_devices, supervisor)

    train.task, train.plan = task, plan

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**faulty("cpu-has-fp16=True"), "OMP_NUM_THREADS": "1"}.items():
            patch.setenv(name, value)
        supervisor = launcher.new_supervisor(all_devices, logs, STRATEGIES)
    supervisor.workers.preload += ["transformers.models.llama.modeling_llama", "own"]
    supervisor.workers.preload += ["zdoctor.train.models.lora", "zdoctor.train.data.tokenizing"]
    with supervisor:
        yield train


def config_from(**keys):
    """Return the TrainConfig for a config with these keys."""
    return load_config(keys)


def train_along(on_ranks, folder, route, job, steps_each=2):
    """Return the losses of a run that is resumed along a route such as "ddp:1 zero3:2"."""
    losses = []
    for strategy, ranks in (leg.split(":") for leg in route.split()):
        steps = range(len(losses) + 1, len(losses) + steps_each + 1)
        losses += curve(on_ranks(folder, strategy, int(ranks), steps, job))
    return losses


def usage_error(outcome):
    """Return the message of the UsageError that stopped the ranks."""
    return outcome.of_kind("usage-error")[0]["message"]


def curve(outcome):
    """Return the losses of a run, which must have succeeded."""
    assert outcome.failure is None, outcome.logs[0].read_text()[-3000:]
    return list(launcher.step_losses(outcome).values())


def bare_loop(job, steps):
    """Return the built-in GPT's losses from a plain loop, with none of the trainer's engines."""
    torch.manual_seed(job.seed)
    model, batches, settings, losses = (
        GPT(job.model),
        RandomWindowLoader(job, 0, 1),
        job.optimizer,
        [],
    )
    decay = {"weight_decay": settings.weight_decay}
    if settings.name == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), momentum=settings.momentum, **decay)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **decay)
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = learning_rate(job, step)
        loss = model(torch.cat(batches.micro_batches(step)))
        optimizer.zero_grad()
        loss.backward()
        if settings.clip_value:
            torch.nn.utils.clip_grad_value_(model.parameters(), settings.clip_value)
        if settings.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses


@contextlib.contextmanager
def editing_checkpoint(folder):
    """Yield the run's only checkpoint, then drop the sizes and checksums from its manifest."""
    [path] = folder.rglob("zdoctor.json")
    yield path.parent
    path.write_text(json.dumps({**json.loads(path.read_text()), "files": {}, "crc32": {}}))
