"""Generate zdoctor/facts/*.json by inspecting the installed frameworks.

These files have what only running a framework shows, for the release that the rules were tested on.
What differs by release comes from write_history.py. `make generate` runs this script, and a test
fails if the files are out of date.
"""

import ast
import enum
import inspect
import json
import os
import re
import sys
import typing
from importlib.metadata import distributions
from pathlib import Path

FACTS = Path(__file__).parent.parent / "zdoctor" / "facts"
# Config sections that DeepSpeed reads one key at a time, so it silently ignores unknown keys.
LENIENT = (
    "activation_checkpointing",
    "aio",
    "data_types",
    "flops_profiler",
    "optimizer",
    "scheduler",
    "torch_autocast",
)
# Top-level keys that `deepspeed.initialize` reads itself, outside of `DeepSpeedConfig`.
READ_ELSEWHERE = ("sequence_parallel_size", "data_parallel_size")


class KeyRecorder(dict):
    """A config section that records every key that DeepSpeed looks up."""

    def __init__(self, **entries):
        super().__init__(**entries)
        self.accessed = set()

    def get(self, key, default=None):
        self.accessed.add(key)
        return super().get(key, default)

    def __contains__(self, key):
        self.accessed.add(key)
        return super().__contains__(key)

    def keys(self):
        return self

    def __copy__(self):
        return self


def strict_sections(name, model):
    """Yield the name and keys of each section of a pydantic model that rejects unknown keys."""
    from pydantic import BaseModel

    keys = set()
    for key, field in model.model_fields.items():
        keys |= {key, field.alias or key}
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from strict_sections(f"{name}.{field.alias or key}", kind)
    if model.model_config.get("extra") == "forbid":
        yield name, {"strict": True, "keys": sorted(keys)}


def parameters(function):
    """Map each of a function's parameters to its default, except `self` and `**kwargs`."""
    found = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in found if p.name != "self" and p.kind != p.VAR_KEYWORD}


def deepspeed_facts():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.runtime import config, lr_schedules
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    lenient = {name: KeyRecorder() for name in LENIENT}
    lenient["optimizer"]["type"], lenient["scheduler"]["type"] = "Adam", "WarmupLR"
    top = KeyRecorder(train_batch_size=1, **lenient)
    parsed = config.DeepSpeedConfig(top)
    removed = [*config._REMOVED_TOP_LEVEL_CONFIG_KEYS]
    removed += [f"zero_optimization.{key}" for key in config._REMOVED_ZERO_CONFIG_KEYS]

    sections = {
        "": {"strict": False, "keys": sorted({*top.accessed, *READ_ELSEWHERE} - {*removed})}
    }
    sections |= {name: {"strict": False, "keys": sorted(r.accessed)} for name, r in lenient.items()}
    monitor = parsed.monitor_config
    models = {
        "fp16": parsed.float16_config,
        "bf16": parsed.bfloat16_config,
        "bfloat16": parsed.bfloat16_config,
        "zero_optimization": parsed.zero_config,
        "comms_logger": parsed.comms_config.comms_logger,
        "compile": parsed.compile_config,
        "hybrid_engine": parsed.hybrid_engine,
        "tensor_parallel": parsed.tensor_parallel_config,
        **{name: getattr(monitor, name) for name in type(monitor).model_fields},
    }
    for name, model in models.items():
        sections.update(strict_sections(name, type(model)))

    adams = (FusedAdam, DeepSpeedCPUAdam, torch.optim.AdamW)
    adam_keys = {key for adam in adams for key in [*parameters(adam.__init__)][1:]}
    return {
        "version": version("deepspeed"),
        "sections": sections,
        "removed": sorted(removed),
        "adam_parameters": sorted({*adam_keys, config.TORCH_ADAM_PARAM}),
        "optimizers": sorted(config.DEEPSPEED_OPTIMIZERS),
        "zero_optimizers": sorted(cls.__name__ for cls in ZERO_SUPPORTED_OPTIMIZERS),
        "scheduler_requires": {
            name: [
                key
                for key, default in [*parameters(getattr(lr_schedules, name).__init__).items()][1:]
                if default is inspect.Parameter.empty
            ]
            for name in lr_schedules.VALID_LR_SCHEDULES
        },
        "schedulers": {
            name: {
                key: None if default is inspect.Parameter.empty else default
                for key, default in [*parameters(getattr(lr_schedules, name).__init__).items()][1:]
            }
            for name in lr_schedules.VALID_LR_SCHEDULES
        },
    }


def json_scalars(values):
    """Replace each enum by its value, and anything else that is not a JSON scalar by None."""
    plain = {k: v.value if isinstance(v, enum.Enum) else v for k, v in values.items()}
    return {k: v if isinstance(v, bool | int | float | str) else None for k, v in plain.items()}


def lightning_facts():
    from lightning import fabric, pytorch
    from lightning.fabric.plugins.precision import precision

    def strategies(module, registry):
        return {
            "deepspeed_strategy": json_scalars(parameters(module.DeepSpeedStrategy.__init__)),
            "registry": {
                name: {
                    "class": entry["strategy"].__name__,
                    "arguments": json_scalars(entry["init_params"]),
                }
                for name, entry in registry.items()
            },
        }

    precisions = [typing.get_args(kind) for kind in typing.get_args(precision._PRECISION_INPUT)]
    return {
        "version": version("lightning"),
        "trainer": sorted(parameters(pytorch.Trainer.__init__)),
        "precisions": sorted({str(name) for names in precisions for name in names}),
        **strategies(pytorch.strategies, pytorch.strategies.StrategyRegistry),
        "fabric": strategies(fabric.strategies, fabric.strategies.STRATEGY_REGISTRY),
    }


def flags(parser):
    """Map each flag of `parser` to its `dest`, with "=" appended if the flag takes a value."""
    return {
        flag: f"{action.dest}{'=' * (action.nargs != 0)}"
        for action in parser._actions
        for flag in action.option_strings
    }


def launcher_facts():
    import argparse
    from unittest import mock

    from accelerate.commands.launch import launch_command_parser
    from deepspeed.launcher import runner
    from torch.distributed import run

    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda self, args: self):
        deepspeed = runner.parse_args()
    return {
        "torchrun": flags(run.get_args_parser()),
        "deepspeed": flags(deepspeed),
        "accelerate": flags(launch_command_parser()),
    }


def espnet_facts():
    """Parse ESPnet's options from its source, since its tasks import dozens of speech packages."""
    keys, own_trainer = {"config"}, []
    for path in sorted(package_dir("espnet", "espnet2").glob("**/*.py")):
        if path.parent.name not in ("tasks", "train"):
            continue
        for call in (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Call)):
            arguments = [*call.args, *(k.value for k in call.keywords if k.arg == "name")]
            texts = [str(each.value) for each in arguments if isinstance(each, ast.Constant)]
            if getattr(call.func, "attr", "") == "add_argument":
                keys.update(text[2:].replace("-", "_") for text in texts if text.startswith("--"))
            elif getattr(call.func, "id", "") == "ClassChoices":
                keys.update(name for text in texts[:1] for name in (text, f"{text}_conf"))
        if path.parent.name == "tasks" and re.search(r"  trainer = \w+Trainer", path.read_text()):
            own_trainer.append(path.stem)
    return {"version": version("espnet"), "keys": sorted(keys), "own_trainer": own_trainer}


def distribution(name):
    """Find an installed distribution.

    This also searches the `sources` folder of the virtual environment, where `make install` puts
    the packages that are read but never imported.
    """
    return next(iter(distributions(name=name, path=[*sys.path, f"{sys.prefix}/sources"])))


def version(name):
    return distribution(name).version


def package_dir(name, folder=None):
    return Path(distribution(name).locate_file(folder or name))


def torch_facts():
    import torch
    from torch import nn
    from torch.distributed.fsdp import FullyShardedDataParallel

    def has_parameters(cls):
        bases = [base for base in cls.__mro__ if base not in (nn.Module, object)]
        inits = [inspect.unwrap(base.__init__) for base in bases if "__init__" in vars(base)]
        constructors = {"Parameter", "UninitializedParameter", "Linear", "_get_clones"}
        return any(constructors & set(init.__code__.co_names) for init in inits)

    def is_torchs(name):
        """Transformers adds a method to nn.Module when it builds a model."""
        origin = getattr(getattr(nn.Module, name, None), "__module__", "torch")
        return not name.startswith("_") and origin.startswith("torch")

    layers = [getattr(nn, name) for name in nn.modules.__all__]
    weighted = [cls.__name__ for cls in layers if has_parameters(cls)]
    return {
        "version": version("torch").partition("+")[0],
        "ddp_arguments": sorted(parameters(nn.parallel.DistributedDataParallel.__init__)),
        "fsdp_arguments": sorted(parameters(FullyShardedDataParallel.__init__)),
        "optimizers": [name for name in torch.optim.__all__ if name[0].isupper()],
        "schedulers": torch.optim.lr_scheduler.__all__,
        "module_attributes": sorted(filter(is_torchs, dir(nn.Module()))),
        # InstanceNorm has parameters only with `affine=True`. Transformer has them in its layers.
        "layers_with_weights": sorted(
            {n for n in weighted if "InstanceNorm" not in n} | {"Transformer"}
        ),
    }


def render():
    """Return the text of each facts file, keyed by its path."""
    facts = {
        "deepspeed": deepspeed_facts,
        "lightning": lightning_facts,
        "torch": torch_facts,
        "transformers": lambda: {"version": version("transformers")},
        "accelerate": lambda: {"version": version("accelerate")},
        "launchers": launcher_facts,
        "espnet": espnet_facts,
    }
    return {
        FACTS / f"{name}.json": json.dumps(dump(), indent=1, sort_keys=True) + "\n"
        for name, dump in facts.items()
    }


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
