"""Execute a probe's runs and their unsharded references, and check the results."""

from __future__ import annotations

import math
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zdoctor.environment.devices import Devices
from zdoctor.launch.outcome import Outcome
from zdoctor.model.errors import UsageError
from zdoctor.model.probe import ProbeCheck, RunResult
from zdoctor.model.train_config import UNSHARDED, TrainConfig
from zdoctor.model.trainer_spec import TrainerSpec
from zdoctor.probes import agreement, causes, checks
from zdoctor.probes.downscale import STEPS
from zdoctor.probes.plan import SAVE_AT, Plan
from zdoctor.probes.task_runner import TaskRunner
from zdoctor.probes.tasks import ADAPTER_TASKS, REFERENCE_TASKS, RankTask
from zdoctor.train import launcher
from zdoctor.train.checkpoint.run_dir import RunDir

_ALL_STEPS = range(1, STEPS + 1)
_REOPENED_STEPS = range(SAVE_AT + 1, SAVE_AT + 4)
_RESUMED_STEPS = range(SAVE_AT + 1, STEPS + 1)
_DIVIDED_TWICE = (
    "Warning: Lightning and DeepSpeed each divide the loss by accumulate_grad_batches, so the "
    "gradients are too small by that factor. Adam is not affected, but clipping is looser and SGD "
    "is slower by the same factor. The probe scaled its reference run in the same way."
)
_ADAPTER_NOT_LOADED = (
    "Under FSDP1, PEFT 0.22 does not recognize the wrapped model's names, so a resume silently "
    "starts again with an untrained adapter. FSDP2 and DeepSpeed are not affected."
)


@dataclass
class Prober:
    """Trains, resumes and reopens each run of a plan, and compares it with a cached reference.

    `storage` is the directory for the runs' checkpoints and metrics.
    """

    runner: TaskRunner
    storage: Path
    plan: Plan
    notes: list[str] = field(default_factory=list)
    _references: dict[tuple[float | None, ...], Outcome] = field(default_factory=dict)
    # The single-process run with the user's callbacks, if they change the training.
    _with_callbacks: Outcome | None = None

    def reference(self) -> Outcome:
        """Return the outcome of one unsharded fp32 process with the configured schedule."""
        outcome = self._unsharded(())
        for error in outcome.of_kind("usage-error"):
            raise UsageError(error["message"])
        return outcome

    def _reference_with_lrs_of(self, run: Outcome, precision: str, scale: float = 1.0) -> Outcome:
        """Return a reference that uses the learning rates of `run` and skips the same updates.

        `scale` multiplies the reference's gradients.
        """
        # Only fp16 has a loss scale; in any other precision, a skipped step is a bug.
        lrs = [
            None if event["skipped"] and precision == "fp16" else event["lr"]
            for event in run.of_kind("step")
        ]
        reference = self.reference()
        pairs = zip(lrs, reference.of_kind("step"), strict=False)
        has_same_lrs = all(lr is not None and math.isclose(lr, step["lr"]) for lr, step in pairs)
        if reference.failure or (has_same_lrs and scale == 1):
            return reference
        lrs += [0.0] * (STEPS - len(lrs))
        return self._unsharded((scale, *lrs), lrs=lrs, gradient_scale=scale)

    def _unsharded(self, key: tuple[float | None, ...], **arguments: Any) -> Outcome:
        if key not in self._references:
            name = f"unsharded{len(self._references) or ''}"
            self._references[key] = self.runner.run(
                self._task(name, self.plan.reference, None, **arguments)
            )
            self._discard(name)
        return self._references[key]

    def _reference_for(
        self, run: Outcome, config: TrainConfig, spec: TrainerSpec | None
    ) -> Outcome:
        """Return the reference for `run`, allowing for Lightning's double division under ZeRO."""
        reference = self._reference_with_lrs_of(run, config.precision)
        steps = config.split_batch(self.runner.devices.count)[1]
        if spec and spec.framework == "lightning" and "zero" in config.strategy and steps > 1:
            ratio = agreement.first_norm_ratio(run, reference)
            if math.isclose(ratio * steps, 1, rel_tol=0.1):
                self.notes.append(_DIVIDED_TWICE)
                return self._reference_with_lrs_of(run, config.precision, 1 / steps)
        return reference

    def screen_callbacks(self, spec: TrainerSpec) -> TrainerSpec:
        """Try the callbacks in one process; return `spec` without those that cannot be probed."""
        if not spec.callbacks:
            return spec
        config = replace(self.plan.runs[0], strategy=UNSHARDED, precision="fp32", deepspeed=None)
        outcome = self.runner.run(
            self._task("callback-screening", config, spec, task="screen_callbacks")
        )
        self._discard("callback-screening")
        why = {event["number"]: event["message"] for event in outcome.of_kind("left-out")}
        kept = [each for number, each in enumerate(spec.callbacks) if number not in why]
        if kept:
            self.notes.append(f"Your callbacks in the run: {', '.join(e.name for e in kept)}.")
        for number, cause in why.items():
            self.notes.append(f"The callback {spec.callbacks[number].name} was left out: {cause}.")
        if not outcome.failure and outcome.of_kind("step"):
            last = max(n for n, event in enumerate(outcome.events) if event["kind"] == "attempt")
            outcome.events = outcome.events[last:]
            plain, limits = (
                self._reference_with_lrs_of(outcome, "fp32"),
                self.plan.limits(config, self.reference()),
            )
            if checks.parity(outcome, plain, limits, config.optimizer.lr).status == "fail":
                self._with_callbacks = outcome
                self.notes.append(
                    "Your callbacks change the training, so the reference run used them too."
                )
        return replace(spec, callbacks=kept)

    def probe(
        self,
        configs: list[TrainConfig],
        spec: TrainerSpec | None,
        first: RankTask | None = None,
        is_last: bool = True,
    ) -> tuple[list[RunResult], Outcome]:
        """Train, resume and reopen each of `configs`, and return the checked results.

        One set of ranks trains them all, a new set resumes them, and a single rank reopens their
        checkpoints. The first set starts with the task `first`, whose outcome is returned with the
        results. `is_last` says that no other runs need time after these.
        """
        prefix = f"{spec.framework}-" if spec else ""
        names = [f"{prefix}{config.strategy}-{config.precision}" for config in configs]
        queue = [
            self._task(name, config, spec) for name, config in zip(names, configs, strict=True)
        ]
        trained = self.runner.run_all([*filter(None, [first]), *queue], is_last=is_last)
        first_outcome = trained.pop(0) if first else Outcome([])
        runs, by_name = (
            dict(zip(names, trained, strict=True)),
            dict(zip(names, configs, strict=True)),
        )
        problems = {name: self._checkpoint_problem(name, runs[name], spec) for name in names}
        saved = [name for name in names if not problems[name]]
        queue = [self._task(name, by_name[name], spec, _RESUMED_STEPS) for name in saved]
        resumed = dict(zip(saved, self.runner.run_all(queue, is_last=is_last), strict=True))
        single_rank = {name: replace(by_name[name], shard_ranks=0) for name in saved}
        queue = [
            self._task(name, single_rank[name], spec, _REOPENED_STEPS, "reopen") for name in saved
        ]
        reopened = dict(zip(saved, self.runner.run_all(queue, 1, is_last=is_last), strict=True))
        results = []
        for name, config in by_name.items():
            later = resumed.get(name, problems[name]), reopened.get(name)
            results.append(self._check_run(config, spec, runs[name], *later))
            if not any(check.status == "fail" for check in results[-1].checks):
                self._discard(name)
        return results, first_outcome

    def _check_run(
        self,
        config: TrainConfig,
        spec: TrainerSpec | None,
        run: Outcome,
        resumed: Outcome | str,
        reopened: Outcome | None,
    ) -> RunResult:
        result = empty_result(config, spec, self.runner.devices, [])
        if not (run.events or run.failure):
            why = "the time limit passed before this run began"
            if failure := self.reference().failure:
                why += f"; in the unsharded run, {failure.detail}"
            return replace(result, checks=checks.not_run("unknown", why))
        if reason := launcher.unsupported_reason(run):
            return replace(result, checks=checks.not_run("unknown", reason))
        if skipped := causes.skipped_steps(run):
            self.notes.append(f"Warning: under {config.strategy}, {skipped}.")
        with_callbacks = self._with_callbacks if spec else None
        reference = with_callbacks or self._reference_for(run, config, spec)
        limits, count = self.plan.limits(config, self.reference()), result.world_size
        expected_lr = 0.0 if with_callbacks else self.plan.peak_lr(config)
        outcomes = (each for each in (run, resumed, reopened) if isinstance(each, Outcome))
        round_trip = checks.round_trip(run, resumed, limits)
        is_peft_model = spec and spec.framework == "transformers" and config.model.lora
        if is_peft_model and config.strategy == "fsdp1" and round_trip.status == "fail":
            self.notes += [_ADAPTER_NOT_LOADED] * (not isinstance(resumed, str))
        return replace(
            result,
            checks=[
                checks.finished(run),
                checks.loss_falls(
                    run, with_callbacks or self.reference(), config, self.plan.has_user_model
                ),
                checks.parity(run, reference, limits, expected_lr, uses_run_lrs=not with_callbacks),
                round_trip,
                agreement.gradient_norm(run, reference, limits),
                agreement.replicas(run, count, limits),
                agreement.portable(run, reopened, count, limits, bool(with_callbacks)),
            ],
            losses=_losses(run),
            reference_losses=_losses(reference),
            resumed_losses=[] if isinstance(resumed, str) else _losses(resumed),
            resumed_at=None if isinstance(resumed, str) else SAVE_AT,
            duration_s=round(sum(each.seconds for each in outcomes), 2),
        )

    def _task(
        self,
        name: str,
        config: TrainConfig,
        spec: TrainerSpec | None,
        steps: range = _ALL_STEPS,
        task: str = "train",
        **arguments: Any,
    ) -> RankTask:
        """Prepare the directory of the run `name`, and return a task that runs `steps` in it."""
        suffix = "-reopened" if task == "reopen" else "-resumed" * (steps.start > 1)
        folder = RunDir(self.storage / name)
        folder.path.mkdir(exist_ok=True)
        folder.rewind_metrics(steps.start - 1)
        arguments.update(output=folder.path.absolute(), steps=steps)
        arguments.update({"spec": spec} if spec else {})
        tasks = ADAPTER_TASKS if spec else REFERENCE_TASKS
        return RankTask(name + suffix, tasks[task], config, arguments)

    def _checkpoint_problem(self, name: str, run: Outcome, spec: TrainerSpec | None) -> str:
        """Return why the run has no checkpoint to resume, or "" if it has one."""
        if run.failure or not run.events:
            return "the run did not finish"
        checkpoint, damaged = RunDir(self.storage / name).newest_checkpoint()
        if checkpoint or spec:
            return ""
        return damaged[0] if damaged else f"the checkpoint of step {SAVE_AT} is missing"

    def _discard(self, name: str) -> None:
        shutil.rmtree(self.storage / name, ignore_errors=True)


def empty_result(
    config: TrainConfig, spec: TrainerSpec | None, devices: Devices, made: list[ProbeCheck]
) -> RunResult:
    """Return a result for `config` that has no losses."""
    trainer = spec.framework if spec else "zdoctor"
    return RunResult(
        config.strategy, config.precision, devices.kind, devices.count, made, trainer=trainer
    )


def _losses(outcome: Outcome) -> list[float]:
    return list(launcher.step_losses(outcome).values())
