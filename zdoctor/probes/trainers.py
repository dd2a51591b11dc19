"""Chooses the trainer for a setup, and tells the user all that is not their own in its runs."""

from __future__ import annotations

from zdoctor.model.train_config import TrainConfig
from zdoctor.model.trainer_spec import TITLES, TrainerSpec
from zdoctor.probes import ops, trainer_spec
from zdoctor.probes.translation import Translation


def choose_trainer_spec(
    config: Translation, job: TrainConfig, strategies: list[str], on_cpu: bool, notes: list[str]
) -> TrainerSpec | None:
    """None stands for the reference trainer."""
    setup, left_out, spec = config.setup, [*config.left_out], None
    package = trainer_spec.package_of(setup)
    lacking = trainer_spec.lacking(package) if package else []
    if package and not lacking:
        spec = trainer_spec.spec_of(setup, job, on_cpu, left_out)
        title = TITLES[spec.framework]
        notes.append(f"{title[0].upper()}{title[1:]} ran with this setup's settings.")
        is_pure = spec.precisions.get("fp16") == "16-true" and "zero" not in job.strategy
        if is_pure and job.optimizer.name != "sgd":
            notes.append("Warning: in 16-true, Adam's squared gradients underflow; use 16-mixed.")
        lifted = ["fsdp1", "zero"] if spec.framework == "lightning" else ["fsdp"]
        if on_cpu and any(name.startswith(tuple(lifted)) for name in strategies):
            refuser = "Lightning" if spec.framework == "lightning" else "Accelerate"
            notes.append(f"{refuser} refuses this strategy on the CPU; that one check was lifted.")
    else:
        trainer = TITLES.get(setup.framework or "", "your training code")
        why = f", since this Python lacks {' and '.join(lacking)}" * bool(lacking)
        notes.append(
            f"The reference trainer ran with this setup's settings; {trainer} did not run{why}."
        )
        if job.strategy.startswith("fsdp"):
            named = [key for key in (*setup.fsdp, *setup.strategy_arguments) if "." not in key]
            left_out.append("FSDP's own options" + f" ({', '.join(named)})" * bool(named))
    if (on_cpu or not spec) and set(ops.needed_by(setup)) - {"AsyncIO"}:
        left_out.append("DeepSpeed's own optimizer, for torch's")
    own = ["the model", "the data"] * job.model.is_built_in
    own += ["the batch size", "the optimizer's rate, schedule and options", "loggers and folders"]
    notes.append(f"These are the probe's own: {'; '.join(own)}.")
    notes += [f"Left out: {'; '.join(left_out)}."] * bool(left_out)
    notes += [f"The files do not tell: {'; '.join(config.unread)}."] * bool(config.unread)
    return spec
