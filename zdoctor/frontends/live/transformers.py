"""Builds a Setup from a live Transformers Trainer."""

from __future__ import annotations

import os
import sys
from typing import Any

from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.live.reader import LiveReader, as_instance
from zdoctor.frontends.live.sources import package_of
from zdoctor.frontends.release_stub import PARSED
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.objects import Class, External, Instance
from zdoctor.model.launch import Launcher
from zdoctor.model.settings import Settings
from zdoctor.model.setup import NamedLocation, Setup
from zdoctor.model.spec import DataSpec
from zdoctor.model.values import ABSENT, Known, Location, convert
from zdoctor.parsers.tree import Entry, Map, Scalar, Slots

_SAVES = ("save_model", "save_pretrained", "push_to_hub")
# TrainingArguments adds these to `fsdp_config`, before transformers 5.10 even without FSDP.
_ADDED_TO_FSDP_CONFIG = ("min_num_params", "xla", "xla_fsdp_v2", "xla_fsdp_grad_ckpt")
# The environment variables in which `accelerate launch` passes its options to the ranks.
_FSDP_VARIABLES = {
    "fsdp_version": "FSDP_VERSION",
    "fsdp_auto_wrap_policy": "FSDP_AUTO_WRAP_POLICY",
    "fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "fsdp_state_dict_type": "FSDP_STATE_DICT_TYPE",
    "fsdp_use_orig_params": "FSDP_USE_ORIG_PARAMS",
    "fsdp_activation_checkpointing": "FSDP_ACTIVATION_CHECKPOINTING",
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
}


class TransformersReader(LiveReader):
    """Replays a live Trainer's construction and `train` through the Transformers stub."""

    def __init__(self, at: Location, workspace: Workspace, trainer: Any) -> None:
        super().__init__(
            at, _launch_context(at, trainer, workspace.gpus or trainer.args.world_size), workspace
        )

    def describe(self, trainer: Any, model: Any, data: Any, is_running: bool) -> Setup:
        """Return the Setup. `is_running` is true inside `train`, where Preflight calls this."""
        converter, stub = self.converter, self.stubs.transformers
        options = converter.keywords({**_non_default_arguments(trainer), PARSED: True})
        given = {
            "model": self.model(model, is_running),
            "args": self.program.interpreter.call(
                External("transformers.TrainingArguments"), options
            ),
            "callbacks": [c for c in trainer.callback_handler.callbacks if _is_user_callback(c)],
        }
        if not is_running and (trainer.optimizer or trainer.lr_scheduler):
            given["optimizers"] = trainer.optimizer, trainer.lr_scheduler
        instance = Instance(External("transformers.Trainer"), self.at)
        if isinstance(converter.sources.definition(type(trainer)), Class):
            instance = as_instance(converter.node(trainer))
        instance.arguments = converter.keywords(given)
        stub.constructed(instance)
        converter.replay_call(instance, "train")
        setup = self.program.setups[-1]
        self.finish(setup, model)

        # The process has already been launched, so the launcher rules do not apply.
        setup.launcher = None
        # The constructor's other arguments are not replayed, and it has already accepted them.
        setup.trainer_class, setup.data = ABSENT, DataSpec()
        if trainer.args.save_strategy != "no":
            setup.checkpoints = Known("full", converter.locator.of("save_strategy"))
        elif trainer.args.push_to_hub:
            setup.checkpoints = Known("weights", converter.locator.of("push_to_hub"))
        else:
            setup.checkpoints = convert(setup.uses(*_SAVES), lambda _: "weights")
        if not is_running:
            self._inspect_model(model, setup)
        elif setup.missing_wrap_classes:
            setup.missing_wrap_classes = []
        return setup

    def compare_output_dirs(self, setup: Setup, folders: list[str]) -> None:
        """Flag the setup if `folders`, the `output_dir` of each rank, are not all the same."""
        if len(set(folders)) > 1:
            setup.traits["output-by-chance"] = Known(True, self.converter.locator.of("output_dir"))

    def _inspect_model(self, model: Any, setup: Setup) -> None:
        """Update `setup` with the live model's layers, device map and ZeRO-3 partitioning."""
        if setup.missing_wrap_classes and isinstance(
            listed := setup.fsdp["transformer_layer_cls_to_wrap"], Known
        ):
            names = listed.value if isinstance(listed.value, list) else str(listed.value).split(",")
            present = {type(layer).__name__ for layer in model.modules()}
            setup.missing_wrap_classes = [
                Known(NamedLocation(name, listed.at))
                for name in names
                if name.strip() not in present
            ]
        if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            setup.traits["device-map"] = Known("auto", self.converter.locator.of("device_map"))
        is_loaded = bool(getattr(model, "name_or_path", ""))
        if is_loaded and not any(hasattr(each, "ds_id") for each in model.parameters()):
            setup.traits["loaded-before-arguments"] = Known(True, self.at)


def _is_user_callback(callback: Any) -> bool:
    return package_of(type(callback)) not in ("transformers", "zdoctor")


def _non_default_arguments(trainer: Any) -> dict[str, Any]:
    """Return the TrainingArguments that differ from their defaults, without access tokens."""
    given = vars(trainer.args)
    fields = sys.modules["transformers"].TrainingArguments.__dataclass_fields__
    found = {
        name: given[name]
        for name, field in fields.items()
        if field.init and name in given and not name.endswith("token")
        # An empty list or dict stands for an argument that was left out.
        if given[name] not in (field.default, [], {})
    }
    options = dict(found.pop("fsdp_config")) if isinstance(found.get("fsdp_config"), dict) else {}
    if options := {k: v for k, v in options.items() if v or k not in _ADDED_TO_FSDP_CONFIG}:
        found["fsdp_config"] = options
    config = given.get("deepspeed")
    is_as_written = isinstance(config, dict) or (config and os.path.isfile(config))
    if trainer.is_deepspeed_enabled and not is_as_written:
        found["deepspeed"] = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    return found


def _launch_context(at: Location, trainer: Any, ranks: int) -> LaunchContext:
    """Reconstruct the launch from the rank count and Accelerate's environment variables."""
    none = Settings()
    launcher = Launcher(
        "other" if ranks > 1 else "python", None, none, ABSENT, none, none, none, True
    )
    options = None
    if trainer.is_fsdp_enabled and not trainer.args.fsdp:
        values = {key: os.environ.get(name) for key, name in _FSDP_VARIABLES.items()}
        values["distributed_type"] = "FSDP"
        options = Map(at, Slots((k, Entry(at, Scalar(v, at))) for k, v in values.items() if v))
    return LaunchContext(launcher, world_size=Known(ranks), accelerate=options)
