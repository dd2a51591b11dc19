"""What a TRL trainer does to its model before it hands it to the Transformers Trainer."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.pretrained import state
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import modules
from zdoctor.frontends.torch.model_tags import Loaded, taints
from zdoctor.interpreter.python.heap import either
from zdoctor.interpreter.python.objects import Arguments, External, Instance, Member
from zdoctor.model.settings import Settings
from zdoctor.model.values import Known, Unknown, Value, first_set
from zdoctor.model.versions import at_least
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Scalar,
    UnknownNode,
    is_none,
    text_of,
)

_LOADS_FLOAT32_FROM = "0.27"


def prepare_model(cls: str, given: Arguments, model: Node, program: Program) -> Node:
    """Return the model that the trainer trains: loaded if `model` is a name, with `peft_config`."""
    version = program.workspace.version_of("trl", given.at).version
    if text_of(model) is not None or _is_name(model):
        model = program.interpreter.call(*loading_call(cls, given, model, version))
    config = given.entry("peft_config")
    if config and not is_none(config.node):
        if not state.holders(model):
            wrapper = Instance(External("peft.get_peft_model"), given.at)
            wrapper.slots[state.BASE], model = Entry(given.at, model), wrapper
        node = config.node
        if isinstance(node, UnknownNode) and not node.options:
            node = UnknownNode(node.at, node.needs, (node, Scalar(None)))
        for holder in state.holders(model):
            earlier = holder.slots.get(state.ADAPTER)
            if earlier and isinstance(node, UnknownNode):
                options = [earlier.node if is_none(each) else each for each in node.options]
                node = either(options, config.at)
            program.interpreter.heap.store(holder.slots, state.ADAPTER, Entry(config.at, node))
    return model


def sequence_length(arguments: Settings) -> Value[int]:
    """Return the length that the trainer truncates samples to, or absent if it sets none."""
    parts = [arguments.integer(f"max_{part}_length") for part in ("completion", "prompt")]
    limit = first_set(arguments.integer("max_seq_length"), arguments.integer("max_length"))
    if isinstance(limit, Known | Unknown):
        return limit
    if isinstance(parts[0], Known) and isinstance(parts[1], Known):
        return Known(parts[0].value + parts[1].value, parts[0].at or parts[1].at)
    return limit


def _is_name(model: Node) -> bool:
    """Return whether an unknown `model` argument is a setting of the job, and so a string."""
    if not isinstance(model, UnknownNode) or taints(Loaded, model):
        return False
    if model.options:
        return all(text_of(each) is not None for each in model.options)
    return isinstance(model, Member) and not modules.is_module(model.owner) and "name" in model.name


def loading_call(
    trainer: str, given: Arguments, name: Node, version: str
) -> tuple[External, Arguments]:
    """Return the `from_pretrained` call with which the trainer loads the model `name`."""
    arguments = given.node("args")
    keywords = Map(given.at)
    stated = arguments.slots.get("model_init_kwargs") if isinstance(arguments, Instance) else None
    if isinstance(arguments, Instance) and stated is None:
        stated = arguments.slots.get(MORE)
    stated = read.non_null(given.entry("model_init_kwargs") or stated)
    if stated:
        options = read.typed(stated.node)
        keywords.slots.update(
            options.slots if isinstance(options, Map) else {MORE: Entry(stated.at, options)}
        )
    if quantization := read.non_null(given.keywords.slots.get("quantization_config")):
        keywords.slots["quantization_config"] = quantization
    # The trainers drop the device map in a distributed job.
    keywords.slots["device_map"] = Entry(None, Scalar(None))
    is_stated = keywords.slots.keys() & {"dtype", "torch_dtype", MORE}
    if not is_stated and at_least(version, _LOADS_FLOAT32_FROM):
        keywords.slots["dtype"] = Entry(None, Scalar("float32"))
    is_reward = trainer.endswith("RewardTrainer")
    cls = "AutoModelForSequenceClassification" if is_reward else state.CLASS_FROM_CONFIG
    at = given.keywords.slots.get("model", Entry(given.at, name)).at
    return External(f"transformers.{cls}.from_pretrained"), Arguments(at, [name], keywords)
