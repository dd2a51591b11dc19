"""The combinations of arguments that the trainers of Transformers and TRL reject, as tables."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zdoctor.model.defaults import SCHEDULER_HOOKS
from zdoctor.model.settings import Section, flag, number
from zdoctor.model.setup import Setup
from zdoctor.model.spec import SAME_AS_MODEL
from zdoctor.model.values import ABSENT, Known, Unknown, Value, known_or
from zdoctor.rules.base import Answer, Violation, label, rule, version_at_least
from zdoctor.rules.builtin.evaluation import evaluation_strategy

_TASK_TYPES = (
    *("CAUSAL_LM", "SEQ_CLS", "SEQ_2_SEQ_LM", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"),
)


class Condition(NamedTuple):
    """A test of one setting. `test` gets the setting's value, or None if it is not set."""

    label: str
    read: Callable[[Setup], Value[object]]
    test: Callable[[Any], object]

    def answer(self, setup: Setup) -> Answer:
        value = self.read(setup)
        return value if isinstance(value, Unknown) else bool(self.test(known_or(value, None)))


class Conflict(NamedTuple):
    """Settings that make a trainer raise if they all hold."""

    name: str
    # The first one must be known to hold. If another is unknown, the rule is undecided.
    conditions: tuple[Condition, ...]
    problem: str
    fix: str
    # TRL's trainers that raise, without "Trainer". Empty for every trainer.
    trainers: tuple[str, ...] = ()
    # The first version that raises, and the first that no longer does.
    since: str | None = None
    until: str | None = None


def _is_on(value: object) -> bool:
    return bool(flag(value))


def _is_set(value: object) -> bool:
    return value is not None


def _is_unset(value: object) -> bool:
    return value is None


def _is(*names: str) -> Callable[[object], bool]:
    return lambda value: str(value).lower() in names


def _is_below(limit: float) -> Callable[[object], bool]:
    return lambda value: (amount := number(value)) is not None and amount < limit


def _is_fractional_count(value: object) -> bool:
    return (amount := number(value)) is not None and amount > 1 and not amount.is_integer()


def _lacks_minimum(options: object) -> bool:
    return "min_lr" not in str(options.names if isinstance(options, Section) else options)


def _argument(name: str, test: Callable[[Any], object] = _is_on) -> Condition:
    """Return a condition on a training argument."""
    return Condition(name, lambda setup: setup.arguments[name], test)


def _passed(name: str, test: Callable[[Any], object] = _is_set) -> Condition:
    """Return a condition on an argument of the trainer's constructor."""
    return Condition(name, lambda setup: setup.trainer_arguments[name], test)


def _adapter_option(name: str, test: Callable[[Any], object]) -> Condition:
    def read(setup: Setup) -> Value[object]:
        adapter = setup.model.adapter
        return adapter.value.options[name] if isinstance(adapter, Known) else ABSENT

    return Condition(name, read, test)


def _reward_counts(setup: Setup) -> Value[object]:
    """Return the number of reward weights and of reward functions."""
    weights, functions = setup.arguments["reward_weights"], setup.trainer_arguments["reward_funcs"]
    if not (isinstance(weights, Known) and isinstance(weights.value, list)):
        return ABSENT
    if not isinstance(functions, Known):
        return functions
    count = len(functions.value) if isinstance(functions.value, list) else 1
    return Known((len(weights.value), count), weights.at)


_ADAPTER = Condition("the adapter", lambda setup: setup.model.adapter, _is_set)
_NO_EVALUATION = Condition("eval_strategy", evaluation_strategy, _is_unset)
_OWN_SCHEDULE = Condition(
    "the scheduler",
    lambda setup: Known(
        bool(setup.hooks.keys() & SCHEDULER_HOOKS)
        or isinstance(setup.config_schedule, Known)
        or "own-optimizers" in setup.traits
        or not setup.trains
    ),
    lambda is_own: not is_own,
)
_ONLINE = ("GRPO", "RLOO")
_OFFLINE = ("SFT", "DPO", "KTO")

TRANSFORMERS = (
    Conflict(
        "prefetch without workers",
        (
            _argument("dataloader_prefetch_factor", _is_set),
            _argument("dataloader_num_workers", _is_below(1)),
        ),
        "dataloader_prefetch_factor is set, but dataloader_num_workers is 0",
        "set dataloader_num_workers to 2 or more, or remove dataloader_prefetch_factor.",
        since="transformers 4.38",
    ),
    Conflict(
        "plateau without evaluation",
        (_argument("lr_scheduler_type", _is("reduce_lr_on_plateau", "greedy")), _NO_EVALUATION),
        "The scheduler follows an evaluation metric, but the Trainer never evaluates",
        "set eval_strategy, or choose another lr_scheduler_type.",
    ),
    Conflict(
        "minimum rate missing",
        (
            _argument("lr_scheduler_type", _is("cosine_with_min_lr")),
            _argument("lr_scheduler_kwargs", _lacks_minimum),
            _OWN_SCHEDULE,
        ),
        "lr_scheduler_type is cosine_with_min_lr, but lr_scheduler_kwargs gives no minimum",
        'set lr_scheduler_kwargs={"min_lr_rate": 0.1}, or give min_lr.',
    ),
    Conflict(
        "best without a metric",
        (
            _argument("save_strategy", _is("best")),
            _argument("metric_for_best_model", _is_unset),
            _argument("load_best_model_at_end", lambda value: not _is_on(value)),
            _argument("lr_scheduler_type", lambda v: not _is("reduce_lr_on_plateau", "greedy")(v)),
        ),
        'save_strategy is "best", but metric_for_best_model is not set',
        'set metric_for_best_model, for example to "loss".',
    ),
    Conflict(
        "logging every 0 steps",
        (_argument("logging_steps", _is("0", "0.0")), _argument("logging_strategy", _is("steps"))),
        "logging_steps is 0",
        'set it to 1 or more, or set logging_strategy to "no".',
    ),
    *(
        Conflict(
            f"fractional {kind}_steps",
            (
                _argument(f"{kind}_steps", _is_fractional_count),
                _argument(f"{kind}_strategy", _is("steps")),
            ),
            f"{kind}_steps is above 1, but not a whole number",
            "make it a whole number of steps, or a fraction of the run below 1.",
        )
        for kind in ("logging", "eval", "save")
    ),
    Conflict(
        "streaming without max_steps",
        (
            Condition("the training set is streamed", lambda s: s.data.is_streamed, bool),
            _argument("max_steps", _is_below(1)),
            # TRL 0.15 and earlier could pack a stream into a dataset with a length.
            _argument("packing", lambda value: not _is_on(value)),
            _passed("packing", lambda value: not _is_on(value)),
        ),
        "The training set is streamed, and so has no length, but max_steps is not set",
        "set max_steps.",
    ),
    Conflict(
        "unknown task type",
        (_adapter_option("task_type", lambda v: isinstance(v, str) and v not in _TASK_TYPES),),
        "The adapter's task_type is not one that PEFT knows",
        f"use one of {', '.join(_TASK_TYPES)}.",
        since="peft 0.14",
    ),
)

TRL = (
    Conflict(
        "two adapters",
        (_passed("model", _is("get_peft_model")), _passed("peft_config")),
        "The model already has an adapter, and the trainer is also given a peft_config",
        "remove either get_peft_model or peft_config.",
        (*_OFFLINE, *_ONLINE, "Reward"),
        since="trl 0.27",
    ),
    Conflict(
        "adapter on lm_head",
        (_adapter_option("target_modules", lambda v: isinstance(v, list) and "lm_head" in v),),
        "target_modules has lm_head, whose weight the trainer reads directly",
        "move lm_head to modules_to_save, or remove it.",
        (*_OFFLINE, *_ONLINE),
        since="trl 1.15",
    ),
    Conflict(
        "reference model beside peft_config",
        (
            _passed("peft_config"),
            _passed("ref_model"),
            _argument("force_use_ref_model", lambda value: not _is_on(value)),
            _passed("force_use_ref_model", lambda value: not _is_on(value)),
        ),
        "The trainer is given both a ref_model and a peft_config",
        "pass ref_model=None; the model with its adapter turned off is the reference.",
        ("DPO",),
        since="trl 0.7.11",
        until="trl 0.28",
    ),
    Conflict(
        "reference model with an adapter",
        (_passed("ref_model", _is("get_peft_model")),),
        "ref_model is a PeftModel",
        "leave ref_model out; the model with its adapter turned off is the reference.",
        ("DPO", "KTO"),
        since="trl 1.17",
    ),
    Conflict(
        "the model as its own reference",
        (_passed("ref_model", lambda value: value == SAME_AS_MODEL),),
        "model and ref_model are the same object",
        "leave ref_model out, and the trainer makes its own copy.",
        ("DPO", "KTO"),
        since="trl 0.11",
    ),
    Conflict(
        "synchronized reference with an adapter",
        (_argument("sync_ref_model"), _ADAPTER),
        "sync_ref_model is on, but a model with an adapter has no separate reference model",
        "turn sync_ref_model off.",
        ("DPO", "GRPO"),
        since="trl 0.29",
    ),
    Conflict(
        "synchronized and precomputed reference",
        (_argument("sync_ref_model"), _argument("precompute_ref_log_probs")),
        "sync_ref_model changes the reference model, but precompute_ref_log_probs fixes its output",
        "turn one of them off.",
        ("DPO",),
    ),
    Conflict(
        "own collator without padding",
        (_argument("padding_free"), _passed("data_collator")),
        "padding_free is on, but the trainer is given a data_collator",
        "remove data_collator, or turn padding_free off.",
        ("SFT",),
        since="trl 0.16",
    ),
    Conflict(
        "own collator with packing",
        (
            _argument("packing"),
            _passed("data_collator"),
            _argument("packing_strategy", lambda value: value != "wrapped"),
        ),
        "packing is on, which needs TRL's own collator, but the trainer is given a data_collator",
        "remove data_collator, or turn packing off.",
        ("SFT",),
        since="trl 0.19",
    ),
    Conflict(
        "one sample for the KL term",
        (
            _argument("per_device_train_batch_size", _is_below(2)),
            _argument("loss_type", _is("kto", "none")),
        ),
        "per_device_train_batch_size is 1, but KTO estimates its KL term within each batch",
        "set per_device_train_batch_size to 2 or more.",
        ("KTO",),
        since="trl 0.12",
    ),
    Conflict(
        "one generation",
        (_argument("num_generations", _is_below(2)),),
        "num_generations is below 2, so there is no group to compare a completion with",
        "set num_generations to 2 or more.",
        _ONLINE,
        since="trl 0.17",
    ),
    Conflict(
        "two generation sizes",
        (_argument("generation_batch_size", _is_set), _argument("steps_per_generation", _is_set)),
        "generation_batch_size and steps_per_generation are both set",
        "keep one of them.",
        _ONLINE,
        since="trl 0.18",
    ),
    Conflict(
        "reward weights",
        (Condition("reward_weights", _reward_counts, lambda pair: pair and pair[0] != pair[1]),),
        "The number of reward_weights differs from the number of reward functions",
        "give one weight for each reward function.",
        _ONLINE,
    ),
)


def _violations(conflicts: tuple[Conflict, ...], setup: Setup) -> Iterator[Violation | Unknown]:
    trainer = known_or(setup.trainer_class, "").removeprefix("trl.").removesuffix("Trainer")
    for conflict in conflicts if trainer else ():
        if (
            (conflict.trainers and trainer not in conflict.trainers)
            or conflict.conditions[0].answer(setup) is not True
            or (conflict.since and not version_at_least(setup, conflict.since))
            or (conflict.until and version_at_least(setup, conflict.until))
        ):
            continue
        answers = [condition.answer(setup) for condition in conflict.conditions]
        if False in answers:
            continue
        if unknown := next((each for each in answers if isinstance(each, Unknown)), None):
            yield unknown
            continue
        labels = [each for c in conflict.conditions for each in label(c.read(setup), c.label)]
        yield Violation(
            f"{conflict.problem}. The job raises before its first step.",
            conflict.fix,
            labels,
            since=conflict.since,
        )


@rule("error", "transformers")
def trainer_arguments_conflict(setup: Setup) -> Iterator[Violation | Unknown]:
    """The Transformers Trainer rejects this combination of arguments.

    It covers a streamed dataset without `max_steps`, prefetching without workers, a scheduler or a
    save strategy that lacks its metric or its minimum, step intervals that are not valid, and an
    adapter's unknown `task_type`.
    """
    return _violations(TRANSFORMERS, setup)


@rule("error", "trl")
def trl_arguments_conflict(setup: Setup) -> Iterator[Violation | Unknown]:
    """A TRL trainer rejects this combination of arguments.

    It covers an adapter that is attached twice or targets `lm_head`, a reference model that
    conflicts with an adapter, a collator beside packing, and the sizes and reward weights of GRPO,
    RLOO and KTO. Each is reported only for the versions of TRL that reject it.
    """
    return _violations(TRL, setup)
