"""Reads how a model is quantized, from the arguments of `from_pretrained` or its `config.json`."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.pretrained import values
from zdoctor.interpreter.python.objects import Arguments, Instance
from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Absent, Known, Value, first_set, known_or
from zdoctor.parsers.tree import Entry, Map, Node, is_none

_DEFAULT_STORAGE = "uint8"


def describe(given: Arguments, config: Settings) -> tuple[Value[str], Value[str]]:
    """Return the quantization method, and the dtype in which 4-bit weights are stored.

    A model whose `config.json` is not at hand counts as not quantized, unless the call asks for it.
    """
    entry = given.entry("quantization_config")
    method = _bits(given.keywords)
    if entry and isinstance(method, Absent):
        method = read.common_value(entry.node, lambda node: _method(node, entry))
        if known_or(method, "") == "4bit":
            return method, read.common_value(entry.node, _storage)
    saved = known_or(config["quantization_config"], None)
    if isinstance(method, Absent) and isinstance(saved, dict) and not read.non_null(entry):
        name = "4bit" if saved.get("load_in_4bit") else "8bit" if saved.get("load_in_8bit") else ""
        method = Known(name or str(saved.get("quant_method")), config.at)
        storage = Known(str(saved.get("bnb_4bit_quant_storage", _DEFAULT_STORAGE)), config.at)
        return method, storage if name == "4bit" else ABSENT
    return method, Known(_DEFAULT_STORAGE) if known_or(method, "") == "4bit" else ABSENT


def _options(config: Node | None) -> Map | None:
    if isinstance(config, Instance) and config.is_constructed:
        return read.overlay(config.arguments.keywords, Map(config.at, config.slots))
    return config if isinstance(config, Map) else None


def _bits(options: Map) -> Value[str]:
    """Read bitsandbytes' two switches."""
    found: Value[str] = ABSENT
    for bits in ("4bit", "8bit"):
        switch = read.value(options.get(f"load_in_{bits}"), read.flag)
        if isinstance(switch, Known) and switch.value:
            return Known(bits, switch.at, switch.origin)
        if not isinstance(switch, Known):
            found = first_set(found, switch)
    return found


def _method(config: Node | None, entry: Entry) -> Value[str]:
    if config is None or is_none(config):
        return ABSENT
    options = _options(config)
    if options is None or getattr(config, "name", "") == "from_pretrained":
        return read.unknown(config)
    if isinstance(config, Map) or getattr(config, "name", "") == "BitsAndBytesConfig":
        return first_set(_bits(options), read.unknown(config))
    if known_or(read.value(options.get("dequantize"), read.flag), False):
        return ABSENT
    return Known(getattr(config, "name", "").removesuffix("Config").lower(), entry.at, config.at)


def _storage(config: Node | None) -> Value[str]:
    options = _options(config) or Map(None)
    return first_set(values.dtype(options.get("bnb_4bit_quant_storage")), Known(_DEFAULT_STORAGE))
