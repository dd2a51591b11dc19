"""Choose the trainer that runs a setup, and note every way in which it differs from the job."""

from __future__ import annotations

from zdoctor.model.train_config import TrainConfig
from zdoctor.model.trainer_spec import TITLES, TrainerSpec
from zdoctor.probes import ops, trainer_spec
from zdoctor.probes.translation import Translation


def choose_trainer_spec(
    translation: Translation,
    config: TrainConfig,
    strategies: list[str],
    precisions: list[str],
    on_cpu: bool,
    notes: list[str],
) -> TrainerSpec | None:
    """Return the spec of the framework's Trainer, or None to use the reference trainer.

    Everything that the probe replaces, leaves out or assumes is appended to `notes`.
    """
    setup, left_out, spec = translation.setup, [*translation.left_out], None
    package = trainer_spec.package_of(setup)
    whose = _whose_settings(translation, strategies, precisions)
    missing = trainer_spec.missing_packages(package) if package else []
    if package and not missing:
        spec = trainer_spec.build_spec(setup, config, on_cpu, left_out)
        title = TITLES[spec.framework]
        notes.append(f"{title[0].upper()}{title[1:]} ran {whose}.")
        is_pure_fp16 = spec.precisions.get("fp16") == "16-true" and "zero" not in config.strategy
        if is_pure_fp16 and config.optimizer.name != "sgd":
            notes.append("Warning: in 16-true, Adam's squared gradients underflow; use 16-mixed.")
        patched = ["fsdp1", "zero"] if spec.framework == "lightning" else ["fsdp"]
        if on_cpu and any(name.startswith(tuple(patched)) for name in strategies):
            framework = "Lightning" if spec.framework == "lightning" else "Accelerate"
            notes.append(
                f"{framework} rejects this strategy on CPUs, so the probe patched out that check."
            )
    else:
        trainer = TITLES.get(setup.framework or "", "your training code")
        why = f", because this environment is missing {' and '.join(missing)}" * bool(missing)
        notes.append(f"The reference trainer ran {whose}; {trainer} did not run{why}.")
        if config.strategy.startswith("fsdp"):
            keys = [key for key in (*setup.fsdp, *setup.strategy_arguments) if "." not in key]
            left_out.append("the FSDP options" + f" ({', '.join(keys)})" * bool(keys))
    if (on_cpu or not spec) and set(ops.needed_by(setup)) - {"AsyncIO"}:
        left_out.append("DeepSpeed's optimizer (replaced by torch's)")
    replaced = ["the model", "the data"] * config.model.is_built_in
    replaced += [
        "the batch size",
        "the learning rate, schedule and optimizer options",
        "loggers and directories",
    ]
    notes.append(f"The probe supplies these instead of yours: {'; '.join(replaced)}.")
    notes += [f"Left out of the probe: {'; '.join(left_out)}."] * bool(left_out)
    notes += [f"Could not be read from your files: {'; '.join(translation.assumed)}."] * bool(
        translation.assumed
    )
    return spec


def _whose_settings(translation: Translation, strategies: list[str], precisions: list[str]) -> str:
    """Say which settings are the setup's, and which come from flags or are the probe's defaults."""
    is_kept = {
        "strategy": strategies == [translation.strategy],
        "precision": precisions == [translation.config.precision],
    }
    kept = [name for name in translation.read if is_kept.get(name, True)]
    if all(is_kept.values()) and not translation.assumed:
        return "with this setup's settings"
    if not kept:
        return "with none of this setup's settings, so the result is only about the machine"
    return f"with only these of the setup's settings: {', '.join(kept)}"
