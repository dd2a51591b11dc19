"""Builds a Setup from a live Lightning Trainer, its module and its data."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.lightning import hyperparameters
from zdoctor.frontends.lightning.optimization import read_optimizers
from zdoctor.frontends.live.convert import is_a
from zdoctor.frontends.live.reader import LiveReader, as_instance
from zdoctor.frontends.live.sources import package_of
from zdoctor.frontends.torch import data as loaders
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.objects import Arguments, External, Instance
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Location, Unknown, convert, known_or
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, UnknownNode

_PACKAGES = ("lightning", "pytorch_lightning")
_LOSS_SCALE = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis")
# A strategy subclass that overrides none of these methods is treated as its base class.
_CHANGES_TRAINING = re.compile("clip|optimizer|checkpoint|state_dict|config|backward|_step|^setup$")
_SAME_SAMPLES = Unknown(
    "the first batch of each rank, which the Preflight callback compares at run time"
)


class LightningReader(LiveReader):
    """Replays a live Trainer's construction and `fit` through the Lightning stub."""

    def __init__(self, at: Location, workspace: Workspace) -> None:
        super().__init__(at, LaunchContext(), workspace)

    def describe(self, trainer: Any, model: Any, data: Any, is_running: bool) -> Setup:
        """Return the Setup. `is_running` is true inside `fit`, where Preflight calls this."""
        interpreter, stub = self.program.interpreter, self.stubs.lightning
        arguments = self.converter.keywords(self._arguments(trainer))
        instance = as_instance(interpreter.call(External("lightning.Trainer"), arguments))
        module = self.model(model, is_wrapped=False)
        if isinstance(module, Instance):
            self._add_lightning_state(model, module)
        given = [module, *([] if data is None else [self.converter.node(data)])]
        setup = stub.fit(instance, Arguments(self.at, given))
        self.finish(setup, model)

        setup.traits.pop("unguarded-main", None)
        if "configure_optimizers" in vars(model):
            # Replaced on the instance, as LightningCLI does for the optimizer in its config.
            needs = "the result of configure_optimizers, which was replaced on the module instance"
            read_optimizers(UnknownNode(self.at, needs), setup)
        if not is_running and isinstance(setup.code_optimizer, Unknown):
            self._read_live_optimizers(model.configure_optimizers, setup)
        self._update_same_samples(setup)
        return setup

    def update_from_running(self, setup: Setup, trainer: Any, has_same_batch: bool | None) -> None:
        """Update `setup` with the optimizers and the DataLoader that exist at the first batch."""
        setup.saved_modules = []
        if isinstance(setup.code_optimizer, Unknown):
            optimizers = trainer.optimizers
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            if is_a(engine := trainer.model, "DeepSpeedEngine"):
                optimizers = [engine.client_optimizer] if engine.client_optimizer else []
                schedulers = [engine.client_lr_scheduler] if engine.client_lr_scheduler else []
            self._read_live_optimizers(
                lambda: (optimizers, schedulers) if optimizers else None, setup
            )
        if isinstance(setup.loader, Unknown):
            setup.loader = loaders.describe(
                self.converter.node(trainer.train_dataloader), self.program
            )
            if isinstance(setup.micro_batch, Unknown) and isinstance(setup.loader, Known):
                setup.micro_batch = setup.loader.value.batch_size
        self._update_same_samples(setup, has_same_batch)

    def _update_same_samples(self, setup: Setup, has_same_batch: bool | None = None) -> None:
        """Decide from the ranks' first batches whether they see the same data, or leave it unknown.

        A live dataset may already be one rank's shard, which its class does not show.
        """
        if not isinstance(setup.loader, Known):
            return
        if known_or(setup.loader.value.is_same_on_all_ranks, True):
            same = _SAME_SAMPLES if has_same_batch is None else Known(has_same_batch)
            setup.loader = convert(setup.loader, lambda it: it._replace(is_same_on_all_ranks=same))

    def _read_live_optimizers(self, configure: Callable[[], Any], setup: Setup) -> None:
        try:
            result = self.converter.node(configure())
        except Exception as error:
            needs = f"a running Trainer, because configure_optimizers raised {error!r} without one"
            result = UnknownNode(self.at, needs)
        read_optimizers(result, setup)

    def _add_lightning_state(self, model: Any, module: Instance) -> None:
        """Copy the model's `hparams` and `automatic_optimization` to its interpreter value."""
        saved = Map(self.at)
        for name, value in model.hparams.items():
            saved.slots[name] = Entry(self.at, self.converter.node(value))
        locations = self.converter.sources.attribute_locations(module.cls)
        at = getattr(module.method("__init__"), "at", self.at)
        hyperparameters.save(module, Arguments(at, [saved]), self.program.interpreter, False)
        if not model.automatic_optimization:
            at = locations.get("automatic_optimization", self.at)
            module.slots["automatic_optimization"] = Entry(at, Scalar(False, at))

    def _arguments(self, trainer: Any) -> dict[str, Any]:
        """Return the Trainer's constructor arguments, leaving out most that have their defaults."""
        flags, workspace = trainer._accelerator_connector, self.program.workspace
        with_defaults = {
            "gradient_clip_val": (trainer.gradient_clip_val, None),
            "gradient_clip_algorithm": (trainer.gradient_clip_algorithm, None),
            "accumulate_grad_batches": (trainer.accumulate_grad_batches, 1),
            "precision": (trainer.precision, "32-true"),
            "num_nodes": (trainer.num_nodes, 1),
            "max_steps": (trainer.max_steps, -1),
            "use_distributed_sampler": (flags.use_distributed_sampler, True),
            "sync_batchnorm": (flags._layer_sync is not None, False),
            "fast_dev_run": (trainer.fast_dev_run, False),
            "enable_checkpointing": (bool(trainer.checkpoint_callbacks), True),
        }
        found = {
            name: value for name, (value, default) in with_defaults.items() if value != default
        }
        # If `gpus` is given, the job will run elsewhere and this machine's devices do not apply.
        if not workspace.gpus:
            found["devices"] = trainer.num_devices
        if not is_a(trainer.strategy, "SingleDeviceStrategy"):
            found["strategy"] = self._strategy(trainer.strategy)
        callbacks = [each for each in trainer.callbacks if package_of(type(each)) != "zdoctor"]
        return {**found, "callbacks": callbacks, "plugins": [trainer.precision_plugin]}

    def _strategy(self, strategy: Any) -> Node:
        at, lineage = self.converter.locator.of("strategy"), type(strategy).__mro__
        base = next(cls for cls in lineage if package_of(cls) in _PACKAGES)
        overrides = [name for cls in lineage[: lineage.index(base)] for name in vars(cls)]
        if changed := next(filter(_CHANGES_TRAINING.search, overrides), None):
            return UnknownNode(
                at, f"to know how {type(strategy).__name__}.{changed} changes {base.__name__}"
            )
        options = self.converter.keywords(_OPTIONS.get(base.__name__, lambda _: {})(strategy), at)
        name = f"lightning.pytorch.strategies.{base.__name__}"
        return self.program.interpreter.call(External(name), options)


def _deepspeed(strategy: Any) -> dict[str, Any]:
    config = dict(strategy.config)
    if strategy._config_initialized:
        # Lightning added this key, not the user.
        config.pop("gradient_accumulation_steps", None)
    if (aio := config.get("aio")) and aio.get("thread_count") == 1:
        # Lightning's default, under a key that DeepSpeed has removed.
        config["aio"] = {key: value for key, value in aio.items() if key != "thread_count"}
    scale = {} if "fp16" in config else {name: getattr(strategy, name) for name in _LOSS_SCALE}
    return {"config": config, **scale, "load_full_weights": strategy.load_full_weights}


def _fsdp(strategy: Any) -> dict[str, Any]:
    options = dict(strategy.kwargs)
    if classes := getattr(options.get("auto_wrap_policy"), "_module_classes", None):
        options["auto_wrap_policy"] = set(classes)
    return {
        **options,
        "sharding_strategy": strategy.sharding_strategy,
        "state_dict_type": strategy._state_dict_type,
        "cpu_offload": strategy.cpu_offload.offload_params,
    }


_OPTIONS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "DeepSpeedStrategy": _deepspeed,
    "FSDPStrategy": _fsdp,
    "DDPStrategy": lambda it: {**it._ddp_kwargs, "start_method": it._start_method},
    "ModelParallelStrategy": lambda it: {
        "data_parallel_size": it._data_parallel_size,
        "tensor_parallel_size": it._tensor_parallel_size,
    },
}
