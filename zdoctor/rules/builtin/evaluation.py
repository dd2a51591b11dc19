"""Rules on what the Transformers Trainer evaluates, and on the length of its run."""

import math
from collections.abc import Iterator

from zdoctor.model.defaults import SCHEDULER_HOOKS
from zdoctor.model.run_length import WITHOUT_WARMUP
from zdoctor.model.setup import Setup
from zdoctor.model.values import ABSENT, Absent, Known, Unknown, Value, known_or
from zdoctor.rules.base import (
    Label,
    Violation,
    absent,
    equals,
    holds,
    known,
    label,
    matches,
    present,
    rule,
    version_at_least,
)

_CHANGES_EVALUATION = ("evaluate", "_evaluate", "_maybe_log_save_evaluate", "get_eval_dataloader")
_MAY_ADD_METRICS = (*_CHANGES_EVALUATION, "evaluation_loop", "log", "on_evaluate", "on_log")
_TIMINGS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")
# The metrics that each trainer reports by itself. TRL's other trainers report many more.
_OWN_METRICS = {
    "transformers.Trainer": ("loss", *_TIMINGS),
    "transformers.Seq2SeqTrainer": ("loss", *_TIMINGS),
    "trl.SFTTrainer": (
        *("loss", "mean_token_accuracy", "entropy", "num_tokens", "aux_loss"),
        *_TIMINGS,
    ),
}
# The trainers that take one step for each global batch of the dataset's rows.
_STEPS_BY_ROWS = (*_OWN_METRICS, "trl.DPOTrainer", "trl.RewardTrainer")


def evaluation_strategy(setup: Setup) -> Value[str]:
    """Return `eval_strategy`, or absent if it is "no", which YAML reads as false."""
    strategy = setup.arguments.text("eval_strategy")
    return ABSENT if known_or(strategy, "").lower() in ("no", "false") else strategy


@rule("error", "transformers")
def evaluation_without_dataset(setup: Setup) -> Iterator[Violation]:
    """The Trainer is asked to evaluate, but has no `eval_dataset`.

    From Transformers 4.46 it raises as it is created. Earlier versions raise at the first
    evaluation.
    """
    has_set, strategy = setup.data.has_evaluation_set, evaluation_strategy(setup)
    calls = [each for each in setup.did("evaluate") if not each.details.get("is_given_data", True)]
    calls = [each for each in calls if not each.guards]
    if not (present(strategy) is True or calls) or not holds(equals(has_set, False)):
        return
    # A job that uses the strategy's old name was written for a version that raises late.
    is_early = (
        present(strategy) is True
        and version_at_least(setup, "transformers 4.46")
        and present(setup.arguments["evaluation_strategy"]) is not True
    )
    if not is_early and (
        setup.hooks.keys() & _CHANGES_EVALUATION or not holds(_never_assigned(setup))
    ):
        return
    trainer: list[Label] = [*label(has_set, "this is None"), (setup.at, "the Trainer")]
    if isinstance(strategy, Known) and (is_early or setup.trains):
        yield Violation(
            f"The evaluation strategy is {strategy.value!r}, but the Trainer has no eval_dataset. "
            f"It raises a ValueError {'as it is created' if is_early else 'when it evaluates'}.",
            'pass eval_dataset to the Trainer, or set the strategy to "no".',
            [*label(strategy, "evaluation is turned on here"), *trainer],
        )
    elif calls:
        yield Violation(
            "evaluate is called without a dataset, and the Trainer has no eval_dataset. It raises "
            "a ValueError.",
            "pass eval_dataset to the Trainer or to evaluate.",
            [(calls[0].at, "the call"), *trainer],
        )


def _never_assigned(setup: Setup) -> bool | Unknown:
    """Test that the code does not give the Trainer an `eval_dataset` after creating it."""
    created = [call for call in setup.calls("*") if call.at == setup.at]
    return absent(setup.uses("eval_dataset=", after=created[-1] if created else None))


@rule("error", "transformers")
def best_metric_not_reported(setup: Setup) -> Iterator[Violation]:
    """`metric_for_best_model` names a metric that evaluation does not report.

    With a dict of evaluation sets, each metric has its set's name in front, as in
    `eval_math_loss`. So the default metric of `load_best_model_at_end`, "loss", does not exist.
    """
    arguments, sets = setup.arguments, setup.data.evaluation_sets
    metric = arguments.text("metric_for_best_model")
    load_best = arguments.flag("load_best_model_at_end")
    if isinstance(metric, Absent) and isinstance(load_best, Known) and load_best.value:
        metric = Known("loss", load_best.at)
    if not (
        isinstance(metric, Known)
        and setup.trains
        and matches(setup.data.has_evaluation_set) is True
        and present(evaluation_strategy(setup)) is True
        and known_or(setup.trainer_class, "").startswith(("transformers.", "trl."))
    ):
        return
    name, names = metric.value.removeprefix("eval_"), known_or(sets, ())
    # The readings of the name without a set's name in front.
    bare = [name[len(each) + 1 :] for each in names if name.startswith(f"{each}_")]
    bare = bare if names else [name]
    own = _OWN_METRICS.get(known(setup.trainer_class))
    metrics = setup.data.metrics
    reported = [*(own or ()), *(key.removeprefix("eval_") for key in known_or(metrics, ()))]
    if bare and (
        own is None
        or any(each in reported for each in bare)
        or (isinstance(sets, Unknown) and name.endswith(tuple(f"_{each}" for each in reported)))
    ):
        return
    hook = next((each for each in _MAY_ADD_METRICS if each in setup.hooks), None)
    unseen = (
        Unknown(f"to know whether {hook} at {setup.hooks[hook]} adds metrics") if hook else True
    )
    if not holds(unseen, not bare or present(metrics) is True or absent(metrics)):
        return
    prefix = f"{names[0]}_" if names else ""
    choices = [f"{prefix}{each}" for each in reported or ["loss"] if each not in _TIMINGS]
    yield Violation(
        f"The best model is chosen by eval_{name}, but evaluation does not report that metric"
        + (", since each metric has its set's name in front" if not bare else "")
        + ". The Trainer raises a KeyError after its first evaluation.",
        f"set metric_for_best_model to a metric that is reported: {', '.join(choices)}.",
        [
            *label(metric, "the metric"),
            *(label(sets, "the named evaluation sets") if names else []),
            *label(metrics, "compute_metrics", "its result"),
        ],
    )


@rule("warning", "transformers")
def warmup_longer_than_run(setup: Setup) -> Iterator[Violation]:
    """`warmup_steps` is more than the Trainer's number of steps.

    The learning rate never reaches `learning_rate`. The run's length is `max_steps`, or else it
    follows from the rows in the dataset's local files, the global batch size and the epochs. A run
    whose dataset is elsewhere is not checked.
    """
    warmup = setup.arguments.number("warmup_steps")
    if not (
        isinstance(warmup, Known)
        and warmup.value > 1
        and setup.framework == "transformers"
        and setup.trains
        and matches(setup.code_schedule, WITHOUT_WARMUP.__contains__) is not True
        and not setup.hooks.keys() & SCHEDULER_HOOKS
        and absent(setup.trait("own-optimizers")) is True
    ):
        return
    steps, labels = _run_length(setup)
    if steps and warmup.value > steps:
        yield Violation(
            f"warmup_steps is {warmup.value:g}, but the run has at most {steps} steps. The "
            f"learning rate silently stays below {steps / warmup.value:.0%} of learning_rate.",
            f"shorten the warm-up, for example to {math.ceil(steps / 10)} steps.",
            [*label(warmup, "the warm-up"), *labels],
        )


def _run_length(setup: Setup) -> tuple[int | None, list[Label]]:
    """Return an upper bound on the optimizer steps, or None, and the settings that give it."""
    limit, epochs = setup.arguments.integer("max_steps"), setup.arguments.number("num_train_epochs")
    if isinstance(limit, Known) and limit.value > 0:
        return limit.value, label(limit, "the run's length")
    factors = (setup.micro_batch, setup.accumulation, setup.data_parallel_size)
    if (
        isinstance(limit, Unknown)
        or not (isinstance(epochs, Known) and 0 < epochs.value < math.inf)
        or known_or(setup.trainer_class, "") not in _STEPS_BY_ROWS
        or "get_train_dataloader" in setup.hooks
        or matches(setup.arguments.flag("packing")) is not False
        or matches(setup.arguments.flag("auto_find_batch_size")) is not False
        or not isinstance(samples := setup.data.count_samples(), Known)
    ):
        return None, []
    batch = math.prod(max(known_or(each, 1), 1) for each in factors)
    return math.ceil(epochs.value * math.ceil(samples.value / batch)), [
        *label(samples, f"at most {samples.value} samples, in batches of {batch}", "their file"),
        *label(epochs, "the epochs"),
    ]
