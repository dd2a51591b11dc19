"""Builds an `AdapterSpec` from a PEFT config, or from the files of a saved adapter."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.pretrained import hub_files, values
from zdoctor.frontends.workspace import References
from zdoctor.interpreter.python.objects import Arguments, External, Instance
from zdoctor.model.settings import Settings
from zdoctor.model.spec import AdapterSpec
from zdoctor.model.values import (
    ABSENT,
    Known,
    Unknown,
    Value,
    convert,
    first_set,
    or_default,
)
from zdoctor.parsers.tree import Entry, Map, Node, Slots, UnknownNode, is_none

# The class of the object that stands for an adapter which is loaded from files. Its slots are
# `model_id` and `is_trainable`.
_SAVED = "peft.SavedAdapter"
_DEFAULT_RANK = 8


def config_class(node: Node | None) -> str | None:
    """Return the name of the PEFT config class that `node` is an instance of, if it is one."""
    for dotted in node.externals if isinstance(node, Instance) else ():
        if dotted.startswith("peft.") and dotted.endswith("Config"):
            return dotted.rpartition(".")[2]
    return None


def saved_adapter(source: Entry | None, arguments: Arguments, position: int | None) -> Instance:
    """Return the object that stands for the adapter which a call loads from `source`."""
    saved = Instance(External(_SAVED), arguments.at)
    saved.slots["model_id"] = source or Entry(None, UnknownNode(arguments.at))
    if is_trainable := arguments.entry("is_trainable", position):
        saved.slots["is_trainable"] = is_trainable
    return saved


def describe(attached: Entry | None, references: References) -> Value[AdapterSpec]:
    """Describe the adapter in a model's `ADAPTER` slot."""
    if attached is None or is_none(attached.node):
        return ABSENT
    node = attached.node
    if isinstance(node, Instance) and node.cls.name == _SAVED:
        return Known(_saved(node, references), attached.at, node.at)
    if isinstance(node, Instance) and (cls := config_class(node)):
        return Known(_configured(node, cls), attached.at, node.at)
    why = read.unknown(node)
    if isinstance(node, UnknownNode) and any(map(is_none, node.options)):
        return why
    return Known(AdapterSpec(why, why, why, why, why, values.unseen(why)), attached.at)


def _configured(config: Instance, cls: str) -> AdapterSpec:
    options = read.settings(Map(config.at, Slots(config.slots.items())))
    method = cls.removesuffix("Config").lower()
    rank = options.integer("r")
    return AdapterSpec(
        Known(method, config.at),
        or_default(rank, _DEFAULT_RANK) if method == "lora" else rank,
        _targets(values.names(config.get("target_modules"))),
        convert(values.names(config.get("modules_to_save")), _as_tuple),
        or_default(convert(options.flag("inference_mode"), lambda on: not on), True),
        options,
    )


def _targets(given: Value[tuple[str, ...] | str]) -> Value[tuple[str, ...] | str]:
    """Read one name from a command line as a list, as a parser does for a field of that type."""
    if not (isinstance(given, Known) and isinstance(given.value, str) and given.origin):
        return given
    is_flag = not given.origin.path.endswith((".py", ".json", ".yaml", ".yml"))
    return convert(given, _as_tuple) if is_flag and given.value.isidentifier() else given


def _saved(call: Instance, references: References) -> AdapterSpec:
    name = read.value(call.get("model_id"), read.text)
    options = hub_files.read_json(name, "adapter_config.json", references)
    return AdapterSpec(
        convert(options.text("peft_type"), lambda kind: kind.lower().replace("_", "")),
        options.integer("r"),
        _listed(options, "target_modules"),
        convert(_listed(options, "modules_to_save"), _as_tuple),
        first_set(read.value(call.get("is_trainable"), read.flag), Known(False, call.at)),
        options,
    )


def _listed(options: Settings, key: str) -> Value[tuple[str, ...] | str]:
    found = options[key]
    if isinstance(found, Known) and not isinstance(found.value, list | str):
        return Unknown(f"a valid {key} in {options.at}")
    return convert(found, lambda raw: tuple(map(str, raw)) if isinstance(raw, list) else str(raw))


def _as_tuple(names: tuple[str, ...] | str) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names
