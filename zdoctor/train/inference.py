"""Runs `zdoctor evaluate`, `predict` and `export` on a checkpoint, from outside the ranks."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from zdoctor.environment.devices import Devices, missing_packages_message
from zdoctor.launch.outcome import Outcome
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import OptimizerSettings, TrainConfig
from zdoctor.model.training import Evaluation
from zdoctor.train import launcher
from zdoctor.train.checkpoint.run_dir import PRETRAINED, Checkpoint, find_checkpoint
from zdoctor.train.text_files import require_readable
from zdoctor.train.user_code import UserCode

Log = Callable[[str], None]


def saved_settings(folder: Path) -> dict[str, Any]:
    """Return the part of a checkpoint's config that is needed to run its model.

    A checkpoint may come from anyone, so its import paths and model arguments are never trusted.
    Raises UsageError if it has any.
    """
    config = find_checkpoint(folder, lambda line: None, verify=False).config
    model = config.model
    custom = (model.factory, model.arguments, model.loss, model.weight, model.predict)
    if any((*custom, config.validation.factory, config.data.collate)):
        raise UsageError(
            f"the run in {folder} uses import paths or model.arguments, which are never loaded "
            "from a checkpoint; pass its config with --config."
        )
    keys = ("micro_batch", "tokenizer", "field", "chat", "path", "subset", "epochs")
    data = {key: getattr(config.data, key) for key in keys}
    validation = {key: getattr(config.validation, key) for key in ("path", "samples", "split")}
    return {
        "zdoctor": config.zdoctor,
        "strategy": config.strategy,
        "precision": config.precision,
        "model": {**asdict(model), "lora": asdict(model.lora) if model.lora else None},
        "seed": config.seed,
        "data": data,
        "validation": validation,
    }


def evaluate(
    config: TrainConfig, code: UserCode, folder: Path, devices: Devices, log: Log
) -> Evaluation:
    """Return the validation loss of the checkpoint in `folder`."""
    if not config.validation.has_data:
        raise UsageError("there is no data to evaluate on; pass --data, or set validation.path.")
    step, outcome = _run_on_ranks("evaluate", config, code, folder, devices, {}, log)
    result = outcome.of_kind("score")[0]
    counts_tokens = not config.model.weight and bool(
        not config.validation.factory or not config.model.factory
    )
    return Evaluation(
        step, result["loss"], result["samples"], int(result["weight"]) if counts_tokens else None
    )


def predict(
    config: TrainConfig,
    code: UserCode,
    folder: Path,
    devices: Devices,
    prompts: list[str] | Path | None,
    max_new_tokens: int,
    output: Path,
    log: Log,
) -> None:
    """Write predictions as JSON Lines to `output`, on the node of rank 0."""
    if prompts is None and not config.validation.factory:
        raise UsageError(
            "there is nothing to predict; pass --prompt or --input, or set validation.factory."
        )
    if isinstance(prompts, Path):
        require_readable("--input", str(prompts))
    arguments = {"prompts": prompts, "max_new_tokens": max_new_tokens, "output": output}
    _run_on_ranks("predict", config, code, folder, devices, arguments, log)


def export(
    folder: Path, output: Path, force: bool, log: Log, merge: bool = False
) -> tuple[Checkpoint, int]:
    """Export the checkpoint in `folder`, and return it with its parameter count."""
    if missing := missing_packages_message("export", ("torch", "numpy", "safetensors")):
        raise UsageError(missing)
    if output.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise UsageError(f"--output is {output}, but must end in .safetensors.")
    is_file = output.suffix == ".safetensors"
    is_occupied = any(output.iterdir()) if output.is_dir() and not is_file else output.exists()
    if is_occupied and not force:
        raise UsageError(f"{output} exists; pass --force to replace it.")
    checkpoint = find_checkpoint(folder, log)
    model = checkpoint.config.model
    if merge and (is_file or not (model.lora and model.pretrained)):
        raise UsageError(
            "--merge needs a run with model.pretrained and model.lora, and a folder as --output."
        )
    if model.lora and not is_file and (missing := missing_packages_message("export", ["peft"])):
        raise UsageError(missing)
    if not (is_file or model.lora or (checkpoint.path / PRETRAINED).is_dir()):
        raise UsageError(
            f"--output is {output}, but must end in .safetensors: only a run with model.pretrained "
            "can be exported to a folder."
        )
    writers = import_module("zdoctor.train.checkpoint.export")
    if is_file:
        write = writers.export
    elif model.lora:
        write = writers.export_merged if merge else writers.export_adapter
    else:
        write = writers.export_pretrained
    return checkpoint, write(checkpoint, output)


def _as_planned(config: TrainConfig, saved: TrainConfig) -> TrainConfig:
    """Complete `config` with what the run derived from its training data."""
    model = replace(config.model, context=config.model.context or saved.model.context)
    data = replace(config.data, chat=config.data.chat or saved.data.chat)
    return replace(config, model=model, data=data).with_steps(config.steps or saved.steps)


def _run_on_ranks(
    task: str,
    config: TrainConfig,
    code: UserCode,
    folder: Path,
    devices: Devices,
    arguments: dict[str, Any],
    log: Log,
) -> tuple[int, Outcome]:
    """Run `task` on the checkpoint in `folder`. Return the checkpoint's step and the outcome."""
    # Inference accumulates no gradients, so fit the global batch to the number of ranks.
    data = replace(config.data, global_batch=config.data.micro_batch * devices.count)
    optimizer = OptimizerSettings(weight_decay_on=config.optimizer.weight_decay_on)
    trackers: dict[str, Any] = dict.fromkeys(("tensorboard", "wandb", "mlflow"), False)
    config = replace(
        config, data=data, optimizer=optimizer, activation_checkpointing=False, **trackers
    )
    with launcher.broadcast_usage_errors(config, devices):
        launcher.require_packages(config, ["validation"] * (task == "evaluate"))
        if devices.is_main:
            checkpoint = find_checkpoint(folder, log)
            config = _as_planned(config, checkpoint.config)
            arguments = {**arguments, "checkpoint": checkpoint.path.absolute()}
            log(f"Loading {checkpoint.path}: {config.strategy} on {devices.description}.")
    # The run's folder may be read-only, so the logs go elsewhere. They are kept after a failure.
    logs = Path(tempfile.mkdtemp(prefix=f"zdoctor-{task}-"))
    with launcher.new_supervisor(devices, logs, [config.strategy]) as supervisor:
        outcome = launcher.run_task(supervisor, task, task, config, devices, code, arguments)
    if not outcome.failure or outcome.of_kind("usage-error"):
        shutil.rmtree(logs)
    launcher.require_finished(outcome, "Evaluation" if task == "evaluate" else "Prediction")
    return outcome.of_kind("loaded")[0]["step"], outcome
