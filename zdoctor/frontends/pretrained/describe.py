"""Builds a `ModelSpec` from a loaded model's arguments, files and state."""

from __future__ import annotations

from typing import Any

from zdoctor.frontends import read
from zdoctor.frontends.peft import adapter
from zdoctor.frontends.pretrained import hub_files, quantization, state, values
from zdoctor.frontends.torch import modules
from zdoctor.frontends.workspace import References
from zdoctor.interpreter.python.objects import Class, Instance
from zdoctor.model.settings import Settings
from zdoctor.model.spec import Checkpointing, ModelSpec
from zdoctor.model.values import (
    ABSENT,
    Absent,
    Auto,
    Known,
    Location,
    Unknown,
    Value,
    convert,
    first_set,
    known_or,
)
from zdoctor.model.versions import at_least
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Slots, UnknownNode

# From this version, weights keep the checkpoint's dtype and checkpointing is not reentrant.
_NEW_DEFAULTS_FROM = "5.0"


def describe_model(model: Node, references: References, may_have_adapter: bool) -> ModelSpec:
    """Describe the pretrained model that `model` is or contains.

    `may_have_adapter` says whether code that was not interpreted may have attached an adapter.
    """
    specs = [_option(each, references, may_have_adapter) for each in state.alternatives(model)]
    return _agreed(specs, model)


def checkpointing(options: Entry, references: References) -> Value[Checkpointing]:
    """Return the kind of checkpointing that these `gradient_checkpointing_kwargs` turn on."""

    def one(node: Node | None) -> Value[Checkpointing]:
        if node is None or (isinstance(node, Scalar) and node.value is False):
            return Known("off", options.at)
        # Given options without `use_reentrant`, torch's own default applies.
        is_reentrant = bool(isinstance(node, Map) and node.slots) or not _is_new(
            references, options.at
        )
        stated = read.value(read.lookup(node, "use_reentrant"), read.flag)
        chosen = first_set(stated, Known(is_reentrant, options.at))
        return convert(chosen, lambda on: "reentrant" if on else "non-reentrant")

    return read.common_value(options.node, one)


def _option(model: Node, references: References, may_have_adapter: bool) -> ModelSpec:
    """Describe one possible model. Of several pretrained parts, the trained one is described."""
    found = modules.parts(model)
    frozen = {
        e for part in found[1:] if modules.is_trained(part) is False for e in modules.parts(part)
    }
    holders = [
        holder
        for part in found
        if part not in frozen and (part is model or not _is_derived(part))
        for holder in state.holders(part)
        if state.is_loaded(holder) or state.ADAPTER in holder.slots
    ]
    holders = [each for each in holders if state.ADAPTER in each.slots] or holders
    is_opaque = not modules.is_module(model)
    if holders:
        spec = _agreed([_holder(each, references) for each in dict.fromkeys(holders)], model)
    else:
        spec = _unknown(read.unknown(model)) if is_opaque else ModelSpec()
    if may_have_adapter and is_opaque and isinstance(spec.adapter, Absent):
        return spec._replace(adapter=read.unknown(model))
    return spec


def _is_derived(part: Node) -> bool:
    """Return whether a member is a value computed from a model, such as its hidden size."""
    return not any(map(modules.is_module, state.alternatives(part)))


def _unknown(why: Unknown) -> ModelSpec:
    fields: list[Any] = [
        values.unseen(why) if isinstance(default, Settings) else why for default in ModelSpec()
    ]
    return ModelSpec(*fields)._replace(adapter=ABSENT)


def _agreed(specs: list[ModelSpec], model: Node) -> ModelSpec:
    """Merge the specs of several possible models. A field on which they differ is unknown."""
    if len(specs) <= 1:
        return specs[0] if specs else ModelSpec()
    fields: list[Any] = []
    column: Any
    for column in zip(*specs, strict=True):
        if isinstance(column[0], Settings):
            merged = Settings(column[0].at)
            for settings in column:
                merged.unseen.update(settings.unseen)
                for key in settings:
                    merged.values[key] = values.agreed([each[key] for each in column], model.at)
            fields.append(merged)
        else:
            fields.append(values.agreed(column, model.at))
    spec, adapters = ModelSpec(*fields), [each.adapter for each in specs]
    # One attachment that applies to each possible model is described anew for each of them.
    if all(isinstance(each, Known) for each in adapters) and (
        len({(each.at, each.origin) for each in adapters if isinstance(each, Known)}) == 1
    ):
        return spec._replace(adapter=adapters[0])
    return spec


def _holder(model: Instance, references: References) -> ModelSpec:
    slots = model.slots
    spec = as_loaded(model, references) if state.is_loaded(model) else _unknown(read.unknown(model))
    enabled = slots.get(state.CHECKPOINTING)
    mode: Value[Checkpointing] = checkpointing(enabled, references) if enabled else Known("off")
    input_gradients = read.value(slots.get(state.INPUT_GRADIENTS), read.flag)
    if (prepared := slots.get(state.PREPARED)) and not isinstance(spec.quantization, Absent):
        is_certain = isinstance(spec.quantization, Known) and not isinstance(
            prepared.node, UnknownNode
        )
        why = read.unknown(prepared.node)
        input_gradients = first_set(
            input_gradients, Known(True, prepared.at) if is_certain else why
        )
        if not enabled:
            mode = checkpointing(prepared, references) if is_certain else why
    return spec._replace(
        dtype=first_set(values.dtype(slots.get(state.CAST)), spec.dtype),
        adapter=first_set(adapter.describe(slots.get(state.ADAPTER), references), spec.adapter),
        gradient_checkpointing=mode,
        inputs_require_grad=input_gradients,
        embeddings_resized=read.value(slots.get(state.RESIZED), read.flag),
    )


def as_loaded(model: Instance, references: References) -> ModelSpec:
    """Describe a model as `from_pretrained` returns it."""
    given, options = model.arguments, read.settings(model.arguments.keywords)
    name = read.value(given.entry("pretrained_model_name_or_path", 0), read.text)
    name = first_set(name, read.unknown(model))
    revision = known_or(options.text("revision"), "main")

    def file(file_name: str) -> Settings:
        path = known_or(options.text("subfolder"), "")
        return hub_files.read_json(name, f"{path}/{file_name}".lstrip("/"), references, revision)

    config = file("config.json")
    is_local = config.at is not None and "snapshots" not in config.at.path
    generation = file("generation_config.json")
    if is_local and generation.at is None:
        generation = Settings()
    method, storage = quantization.describe(given, config)
    attention = values.stated(options.text("attn_implementation"))
    if isinstance(old := options.flag("use_flash_attention_2"), Known) and old.value:
        attention = Known("flash_attention_2", old.at)
    return ModelSpec(
        name=name,
        loader=_loader(model, config),
        options=options,
        config=config,
        dtype=_dtype(model, config, references),
        quantization=method,
        quantization_storage=storage,
        attention=attention,
        generation=_generation(model, generation),
    )


def _loader(model: Instance, config: Settings) -> Value[str]:
    if isinstance(model.cls, Class):
        return Unknown(f"the layers of {model.name}, which is not a class of Transformers")
    name = model.cls.name.removesuffix(".from_pretrained").rpartition(".")[2]
    if name != state.CLASS_FROM_CONFIG:
        return Known(name, model.at)
    listed = config["architectures"]
    if isinstance(listed, Known) and isinstance(listed.value, list) and listed.value:
        return Known(str(listed.value[0]), model.at)
    return listed if isinstance(listed, Unknown) else Known("AutoModelForCausalLM", model.at)


def _dtype(model: Instance, config: Settings, references: References) -> Value[str]:
    keywords = model.arguments.keywords
    given = read.non_null(keywords.slots.get("dtype")) or keywords.get("torch_dtype")
    dtype = values.dtype(given)
    if isinstance(dtype, Absent) and not _is_new(references, model.at):
        return Known("float32")
    if isinstance(dtype, Absent | Auto):
        saved = first_set(config.text("dtype"), config.text("torch_dtype"))
        return first_set(saved, Unknown("the dtype of the model's saved weights"))
    return dtype


def _generation(model: Instance, saved: Settings) -> Settings:
    """Return the saved generation config, overlaid with what the code assigns."""
    entry = model.slots.get("generation_config") or model.slots.get(state.GENERATION)
    if entry is None:
        return saved
    config = entry.node
    if not isinstance(config, Instance) or config.name != "GenerationConfig":
        return values.unseen(read.unknown(config))
    assigned = read.settings(
        read.overlay(config.arguments.keywords, Map(config.at, Slots(config.slots.items())))
    )
    if entry.at is None:
        assigned.values = saved.values | assigned.values
        assigned.unseen |= saved.unseen
    return assigned


def _is_new(references: References, near: Location | None) -> bool:
    release = references.workspace.version_of("transformers", near)
    return at_least(release.version, _NEW_DEFAULTS_FROM)
