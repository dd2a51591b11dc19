"""Builders of small, complete jobs for each framework, as mappings of file name to content."""

import textwrap

import yaml
from support import script

MICRO = "train_micro_batch_size_per_gpu"
AUTO = {
    **dict.fromkeys(
        (MICRO, "train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    ),
    "zero_optimization": {"stage": 2},
}
TORCHRUN = "torchrun --nproc_per_node 2 train.py"
IMPORTS = """\
import deepspeed
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler, IterableDataset, random_split
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments
"""


def program(*parts):
    """Return a script that consists of the common imports and then each of `parts`."""
    return script(IMPORTS + "\n".join(map(textwrap.dedent, parts)))


def zero(stage, **more):
    """Return a DeepSpeed config with only a `zero_optimization` section."""
    return {"zero_optimization": {"stage": stage, **more}}


def _without_none(config):
    return {key: value for key, value in config.items() if value is not None}


def alone(config):
    """Return a DeepSpeed config file with no script that uses it."""
    return {"ds.json": config}


def plain(config, optimizer="None", then=""):
    """Return a job that calls `deepspeed.initialize` with `config`, and then runs `then`."""
    start = f"""
        net = nn.Linear(8, 8)
        engine, *_ = deepspeed.initialize(
            model=net, model_parameters=net.parameters(), optimizer={optimizer}, config="ds.json"
        )
    """
    ds_config = config if isinstance(config, str) else _without_none({MICRO: 4, **config})
    return {"train.py": program(start, then), "ds.json": ds_config}


def lightning(arguments, body="pass", run="fit(Mine())"):
    """Return a Lightning job with these Trainer `arguments` and this module class `body`."""
    module = "class Mine(Net):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    return {"train.py": program(module, f"trainer = L.Trainer({arguments}); trainer.{run}")}


def torch_loop(wrapping, in_loop="pass", then=""):
    """Return a torchrun job. The code in `wrapping` must define `model` and `optimizer`."""
    loop = "for step in range(100):\n    loss = model(torch.ones(8)).sum()\n    loss.backward()\n"
    loop += textwrap.indent(textwrap.dedent(in_loop), "    ") + "\n    optimizer.step()"
    start = "dist.init_process_group('nccl'); net = nn.Linear(8, 8)"
    return {"train.py": program(start, wrapping, loop, then), "run.sh": TORCHRUN}


def trainer(config, arguments="", then=""):
    """Return a Transformers job, which uses DeepSpeed if a `config` is given."""
    code = f"""
        args = TrainingArguments("out", {"deepspeed='ds.json'," if config else ""} {arguments})
        trainer = Trainer(model=AutoModelForCausalLM.from_pretrained("gpt2"), args=args)
        trainer.train()
    """
    files = {"train.py": program(code, then), "run.sh": TORCHRUN}
    return {**files, "ds.json": _without_none(config)} if config else files


def accelerate(kind, sections=None, arguments="", optimizer="AdamW", flags="", then="", before=""):
    """Return an `accelerate launch` job whose `distributed_type` is `kind`."""
    code = f"""
        accelerator = Accelerator({arguments})
        {before}
        net = nn.Linear(8, 8)
        loader = DataLoader(torch.ones(64, 8), batch_size=4)
        model, optimizer, loader = accelerator.prepare(net, {optimizer}(net.parameters()), loader)
        for inputs in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(inputs).sum())
                optimizer.step()
    """
    return {
        "train.py": program(code, then),
        "run.sh": f"accelerate launch --config_file accelerate.yaml {flags} train.py",
        "accelerate.yaml": yaml.dump(
            {"distributed_type": kind, "num_processes": 2, **(sections or {})}
        ),
    }
