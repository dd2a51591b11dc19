"""One `zdoctor evaluate`, `predict` or `export`: a checkpoint put to use."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from zdoctor.environment.devices import Devices, not_installed
from zdoctor.launch.outcome import Outcome
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.model.training import Evaluation
from zdoctor.train import launcher
from zdoctor.train.checkpoint.run_dir import PRETRAINED, Checkpoint, find_checkpoint
from zdoctor.train.text import readable
from zdoctor.train.user_code import UserCode

Say = Callable[[str], None]


def saved_settings(folder: Path) -> dict[str, Any]:
    """The config that a checkpoint was saved with, as far as running the model needs it.

    A checkpoint may come from anyone, so it is never taken at its word on what to import.
    """
    job = find_checkpoint(folder, lambda line: None, verify=False).job
    model = job.model
    named = (model.factory, model.arguments, model.loss, model.weight, model.predict)
    if any((*named, job.validation.factory, job.data.collate)):
        raise UsageError(
            f"the run in {folder} has code or model arguments of its own, which are not taken "
            "from a checkpoint; pass its config with --config."
        )
    data = {key: getattr(job.data, key) for key in ("micro_batch", "tokenizer", "field")}
    return {
        "strategy": job.strategy,
        "precision": job.precision,
        "model": asdict(model),
        "data": data,
        "validation": {"path": job.validation.path, "samples": job.validation.samples},
    }


def evaluate(
    job: TrainConfig, code: UserCode, folder: Path, chosen: Devices, say: Say
) -> Evaluation:
    if not job.validation.has_data:
        raise UsageError("there is no data to evaluate on; give --data, or set validation.path.")
    step, outcome = _run("evaluate", job, code, folder, chosen, {}, say)
    score = outcome.of_kind("score")[0]
    is_tokens = not job.model.weight and bool(job.validation.path or not job.model.factory)
    return Evaluation(
        step, score["loss"], score["samples"], int(score["weight"]) if is_tokens else None
    )


def predict(
    job: TrainConfig,
    code: UserCode,
    folder: Path,
    chosen: Devices,
    prompts: list[str] | Path | None,
    max_new_tokens: int,
    output: Path,
    say: Say,
) -> None:
    """Writes JSON Lines to `output`, on the node of rank 0."""
    if prompts is None and not job.validation.factory:
        raise UsageError(
            "there is nothing to predict; give --prompt or --input, or set validation.factory."
        )
    if isinstance(prompts, Path):
        readable("--input", str(prompts))
    arguments = {"prompts": prompts, "max_new_tokens": max_new_tokens, "output": output}
    _run("predict", job, code, folder, chosen, arguments, say)


def export(folder: Path, output: Path, force: bool, say: Say) -> tuple[Checkpoint, int]:
    """Returns the checkpoint that was taken, and its number of weights."""
    if missing := not_installed("export", ("torch", "numpy", "safetensors")):
        raise UsageError(missing)
    if output.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise UsageError(f"--output is {output}, and must end in .safetensors.")
    is_file = output.suffix == ".safetensors"
    is_taken = any(output.iterdir()) if output.is_dir() and not is_file else output.exists()
    if is_taken and not force:
        raise UsageError(f"{output} exists; pass --force to replace it.")
    checkpoint = find_checkpoint(folder, say)
    if not (is_file or (checkpoint.path / PRETRAINED).is_dir()):
        raise UsageError(
            f"--output is {output}, and must end in .safetensors: only a run with model.pretrained "
            "exports to a folder."
        )
    writers = import_module("zdoctor.train.checkpoint.export")
    return checkpoint, (writers.export if is_file else writers.export_pretrained)(
        checkpoint, output
    )


def _run(
    task: str,
    job: TrainConfig,
    code: UserCode,
    folder: Path,
    chosen: Devices,
    arguments: dict[str, Any],
    say: Say,
) -> tuple[int, Outcome]:
    # Nothing is accumulated, so any number of ranks will do.
    data = replace(job.data, global_batch=job.data.micro_batch * chosen.count)
    job = replace(job, data=data, tensorboard=False, activation_checkpointing=False)
    with launcher.refusing_for_all(job, chosen):
        launcher.require_packages(job)
        if job.validation.path and task == "evaluate":
            readable("validation.path", job.validation.path)
        if chosen.leads:
            checkpoint = find_checkpoint(folder, say)
            arguments = {**arguments, "checkpoint": checkpoint.path.absolute()}
            say(f"Loading {checkpoint.path}: {job.strategy} on {chosen.description}.")
    # The run's own folder may be read-only. The logs stay if there is a failure to look into.
    logs = Path(tempfile.mkdtemp(prefix=f"zdoctor-{task}-"))
    with launcher.new_supervisor(chosen, logs, [job.strategy]) as supervisor:
        outcome = launcher.run_task(supervisor, task, task, job, chosen, code, arguments)
    if not outcome.failure or outcome.of_kind("refused"):
        shutil.rmtree(logs)
    launcher.require_finished(outcome, "Evaluation" if task == "evaluate" else "Prediction")
    return outcome.of_kind("loaded")[0]["step"], outcome
