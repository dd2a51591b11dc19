"""Fill in a Setup from a set of Hugging Face training arguments."""

from __future__ import annotations

from collections.abc import Mapping

from zdoctor.facts import history
from zdoctor.frontends import read, signatures
from zdoctor.frontends.accelerate import config as accelerate
from zdoctor.frontends.accelerate import plugins
from zdoctor.frontends.deepspeed.auto_values import fill_auto_values
from zdoctor.frontends.deepspeed.config import read_config
from zdoctor.frontends.launchers.context import LAUNCH_NEEDED, LaunchContext
from zdoctor.frontends.transformers.fsdp import read_fsdp
from zdoctor.frontends.workspace import References, Workspace
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.setup import Optimizer, Setup
from zdoctor.model.values import Absent, Known, Unknown, Value, convert, first_set, or_default
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Seq, Slots, UnknownNode, is_none, text_of

# The defaults that Axolotl, LLaMA-Factory and the like are known or likely to change.
_OFTEN_CHANGED = {"learning_rate", "bf16", "gradient_checkpointing", "lr_scheduler_type", "optim"}
_CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
# The training argument that fills in each "auto" of the DeepSpeed config.
_FILLED_FROM = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
}


def with_defaults(
    given: Map, cls: str | None, workspace: Workspace, user_keys: Mapping[str, str] | None = None
) -> Map:
    """Return `given` with the defaults that the class named `cls` has in the job's releases.

    For None or an unknown class, these are the defaults of `TrainingArguments`, except that those
    which subclasses often change are unknown. `user_keys` maps an argument to the key that the user
    writes for it, where the two differ.
    """
    stated = signatures.defaults(cls, workspace, given.at) if cls else None
    plain = signatures.defaults("transformers.TrainingArguments", workspace, given.at) or {}
    # Some of TRL's older configs do not derive from TrainingArguments.
    stated = stated if stated and stated.keys() >= plain.keys() else None
    defaults = Map(given.at)
    for name, default in (stated or plain).items():
        key = (user_keys or {}).get(name, name)
        node: Node = Scalar(None if default in (history.COMPUTED, history.REQUIRED) else default)
        if stated is None and name in _OFTEN_CHANGED:
            needs = f"the value of {key}, whose default depends on the training script or tool"
            node = UnknownNode(None, f"{needs}: set {key} explicitly")
        elif default == history.COMPUTED and name not in plain:
            node = UnknownNode(None, f"the default of {key}: set {key} explicitly")
        defaults.slots[name] = Entry(None, node)
    merged = read.overlay(defaults, given)
    if stated and cls and cls.startswith("trl."):
        _resolve_trl_defaults(merged, stated)
    return merged


def _resolve_trl_defaults(arguments: Map, defaults: Mapping[str, object]) -> None:
    """Replace the None defaults that TRL's configs resolve when they are constructed."""
    fp16, bf16 = arguments.node("fp16"), arguments.node("bf16")
    if fp16 and defaults.get("bf16", False) is None and is_none(bf16):
        is_fp16 = truth(fp16)
        arguments.slots["bf16"] = Entry(None, fp16 if is_fp16 is None else Scalar(not is_fp16))
    switches = [name for name in _CHECKPOINTING if name in defaults]
    if all(is_none(arguments.node(name)) for name in switches):
        arguments.slots[switches[-1]] = Entry(None, Scalar(True))


def _with_current_names(given: Map) -> Map:
    """Return `given` with `eval_strategy`, which rules read, if it has the old name."""
    old = read.non_null(given.slots.get("evaluation_strategy"))
    # The old name wins, as in the Trainer, unless it only has its default.
    if old is None or (old.at is None and "eval_strategy" in given.slots):
        return given
    return Map(given.at, Slots({**given.slots, "eval_strategy": old}.items()))


def fill_setup(given: Map, context: LaunchContext, references: References, setup: Setup) -> None:
    """Fill in `setup` from the training arguments `given`, which must include the defaults."""
    arguments = setup.arguments = read.settings(_with_current_names(given))
    for package in ("transformers", "accelerate", "torch"):
        references.workspace.version_of(package, setup.at)
    options = context.accelerate or Map(None)
    setup.asked_accumulation = arguments.integer("gradient_accumulation_steps")
    setup.clip_value, setup.clip_algorithm = arguments.number("max_grad_norm"), Known("norm")
    setup.code_schedule = arguments.text("lr_scheduler_type")
    lr = arguments.number("learning_rate")
    setup.code_optimizer = convert(arguments.text("optim"), lambda name: Optimizer(name, lr, {}))
    setup.fp16, setup.bf16 = arguments.flag("fp16"), arguments.flag("bf16")
    setup.precision = _precision(setup, read.value(options.get("mixed_precision"), read.text))
    setup.finds_unused = arguments.flag("ddp_find_unused_parameters")

    deepspeed, fsdp = (_switched_on(given.get(name)) for name in ("deepspeed", "fsdp"))
    launched = accelerate.engine(options)
    if deepspeed and not isinstance(deepspeed.node, UnknownNode):
        setup.engine = Known("deepspeed", deepspeed.at)
    elif fsdp and not isinstance(fsdp.node, UnknownNode):
        read_fsdp(fsdp, given.get("fsdp_config"), references, setup)
    elif unseen := deepspeed or fsdp:
        setup.engine = read.unknown(unseen.node)
    elif context.launcher is None:
        setup.engine = LAUNCH_NEEDED
    else:
        setup.engine = or_default(launched, "other" if context.is_one_process else "ddp")
        if isinstance(launched, Known) and launched.value.startswith("fsdp"):
            plugins.read_fsdp(options, setup)
    if isinstance(setup.engine, Unknown):
        setup.deepspeed.unseen[""] = setup.zero_stage = setup.engine
    if context.is_one_process and not deepspeed:
        setup.is_distributed = Known(False)

    if isinstance(setup.engine, Known) and setup.engine.value == "deepspeed":
        _read_deepspeed(given, deepspeed, options, references, setup)
    setup.micro_batch = first_set(
        setup.micro_batch, arguments.integer("per_device_train_batch_size")
    )
    setup.accumulation = first_set(setup.accumulation, setup.asked_accumulation)


def _switched_on(entry: Entry | None) -> Entry | None:
    return None if entry is None or truth(entry.node) is False else entry


def _precision(setup: Setup, launched: Value[str]) -> Value[str]:
    for name, switch in (("fp16", setup.fp16), ("bf16", setup.bf16)):
        if isinstance(switch, Known) and switch.value:
            return first_set(Known(name, switch.at), launched)
    unknown = next((each for each in (setup.fp16, setup.bf16) if isinstance(each, Unknown)), None)
    return unknown or launched


def _read_deepspeed(
    given: Map, from_arguments: Entry | None, options: Map, references: References, setup: Setup
) -> None:
    """Read the DeepSpeed config, with its `"auto"` values filled in as the Trainer does."""

    def argument(name: str) -> Entry:
        return given.get(name) or Entry(None, Scalar(None))

    values = {key: (name, argument(name)) for key, name in _FILLED_FROM.items()}
    for name in ("fp16", "bf16"):
        if truth(argument(f"{name}_full_eval").node):
            values[f"{name}.enabled"] = f"{name}_full_eval", argument(f"{name}_full_eval")
    betas = [argument(name) for name in ("adam_beta1", "adam_beta2")]
    pair = Entry(betas[0].at or betas[1].at, Seq(None, [beta.node for beta in betas]))
    values["optimizer.params.betas"] = "adam_beta1 and adam_beta2", pair
    values["scheduler.params.warmup_min_lr"] = "", Entry(None, Scalar(0))
    values["train_batch_size"] = "", _computed_by_trainer("the global batch size")
    values["scheduler.params.total_num_steps"] = "max_steps", _steps(argument("max_steps"), 1, 1)
    values["scheduler.params.warmup_num_steps"] = (
        "warmup_steps",
        _steps(argument("warmup_steps"), 1, 0),
    )
    if truth(argument("warmup_ratio").node) is not False:
        values["scheduler.params.warmup_num_steps"] = (
            "warmup_steps",
            _computed_by_trainer("the number of warm-up steps"),
        )
    values.update(plugins.hidden_size_values())

    # The Trainer is first to fill in a config from its own arguments, and Accelerate is first to
    # fill in one from the launcher.
    config: Node
    if from_arguments:
        config = fill_auto_values(
            references.config(from_arguments, "deepspeed", "json"), values, setup
        )
        config = plugins.deepspeed_config(
            options, from_arguments._replace(node=config), references, setup
        )
    else:
        config = fill_auto_values(
            plugins.deepspeed_config(options, None, references, setup), values, setup
        )
    stated = setup.fp16, setup.bf16
    read_config(
        plugins.with_precision(config, setup.precision), setup, references.workspace, "json"
    )
    if all(isinstance(each, Known) and each.value for each in stated) or isinstance(
        setup.fp16, Absent
    ):
        setup.fp16 = stated[0]
        setup.bf16 = stated[1] if isinstance(stated[0], Known) and stated[0].value else setup.bf16


def _computed_by_trainer(what: str) -> Entry:
    return Entry(None, UnknownNode(None, f"{what}, which the Trainer computes at run time"))


def _steps(entry: Entry, floor: int, least_stated: int) -> Entry:
    """Return a step count of at least `floor`, or an unknown if it depends on the dataset's size.

    A fraction, or a count below `least_stated`, stands for a share of the data.
    """
    count = read.integer(read.data(entry.node)) if not text_of(entry.node) else None
    if count is None or count < least_stated:
        return _computed_by_trainer("the number of steps")
    return entry._replace(node=Scalar(max(count, floor), entry.node.at))
