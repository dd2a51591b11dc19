"""Writes zdoctor/facts/*.json from the installed frameworks. A test fails when they are stale."""

import inspect
import json
import os
import typing
from importlib.metadata import version
from pathlib import Path

FACTS = Path(__file__).parent.parent / "zdoctor" / "facts"
# Sections that DeepSpeed reads key by key, so that it never sees a key that it does not know.
LENIENT = (
    "activation_checkpointing",
    "aio",
    "data_types",
    "flops_profiler",
    "optimizer",
    "scheduler",
    "torch_autocast",
)
# Read outside DeepSpeedConfig: by deepspeed.initialize.
READ_ELSEWHERE = ("sequence_parallel_size", "data_parallel_size")


class Recorder(dict):
    """A config section that notes every key that is looked up in it."""

    def __init__(self, **entries):
        super().__init__(**entries)
        self.asked = set()

    def get(self, key, default=None):
        self.asked.add(key)
        return super().get(key, default)

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)

    def keys(self):
        return self

    def __copy__(self):
        return self


def strict_sections(name, model):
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
    found = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in found if p.name != "self" and p.kind != p.VAR_KEYWORD}


def deepspeed_facts():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.runtime import config, lr_schedules

    lenient = {name: Recorder() for name in LENIENT}
    lenient["optimizer"]["type"], lenient["scheduler"]["type"] = "Adam", "WarmupLR"
    top = Recorder(train_batch_size=1, **lenient)
    parsed = config.DeepSpeedConfig(top)
    removed = [*config._REMOVED_TOP_LEVEL_CONFIG_KEYS]
    removed += [f"zero_optimization.{key}" for key in config._REMOVED_ZERO_CONFIG_KEYS]

    sections = {"": {"strict": False, "keys": sorted({*top.asked, *READ_ELSEWHERE} - {*removed})}}
    sections |= {name: {"strict": False, "keys": sorted(r.asked)} for name, r in lenient.items()}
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
        "schedulers": {
            name: {
                key: None if default is inspect.Parameter.empty else default
                for key, default in [*parameters(getattr(lr_schedules, name).__init__).items()][1:]
            }
            for name in lr_schedules.VALID_LR_SCHEDULES
        },
    }


def lightning_facts():
    from lightning.pytorch import Trainer, strategies

    def simple(values):
        return {
            k: v if isinstance(v, bool | int | float | str) else None for k, v in values.items()
        }

    return {
        "version": version("lightning"),
        "trainer": sorted(parameters(Trainer.__init__)),
        "deepspeed_strategy": simple(parameters(strategies.DeepSpeedStrategy.__init__)),
        "registry": {
            name: {"class": entry["strategy"].__name__, "arguments": simple(entry["init_params"])}
            for name, entry in strategies.StrategyRegistry.items()
        },
    }


def torch_facts():
    from torch import nn

    def has_weights(cls):
        own = [base for base in cls.__mro__ if base not in (nn.Module, object)]
        inits = [inspect.unwrap(base.__init__) for base in own if "__init__" in vars(base)]
        makers = {"Parameter", "UninitializedParameter", "Linear", "_get_clones"}
        return any(makers & set(init.__code__.co_names) for init in inits)

    layers = [getattr(nn, name) for name in nn.modules.__all__]
    weighted = [cls.__name__ for cls in layers if has_weights(cls)]
    return {
        "version": version("torch").partition("+")[0],
        # Instance norm has weights only when asked; Transformer has them through its layers.
        "layers_with_weights": sorted(
            {n for n in weighted if "InstanceNorm" not in n} | {"Transformer"}
        ),
    }


def render():
    facts = {"deepspeed": deepspeed_facts, "lightning": lightning_facts, "torch": torch_facts}
    return {
        FACTS / f"{name}.json": json.dumps(dump(), indent=1, sort_keys=True) + "\n"
        for name, dump in facts.items()
    }


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
