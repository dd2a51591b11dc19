"""Models TRL's `ModelConfig` and the helpers that build PEFT and quantization configs from it."""

from __future__ import annotations

import re

from zdoctor.facts import history
from zdoctor.frontends import read, signatures
from zdoctor.frontends.pretrained import state
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.heap import either
from zdoctor.interpreter.python.objects import Arguments, External, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.values import Known, Location
from zdoctor.model.versions import at_least
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Seq, Slots, UnknownNode, text_of

_KEEPS_ONE_NAME_FROM = "1.17"
_DATACLASSES = re.compile(r"trl\.(.*\.)?(ModelConfig|ScriptArguments)")
# The field of ModelConfig that gives each argument.
_LORA = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "task_type": "lora_task_type",
    "target_modules": "lora_target_modules",
    "target_parameters": "lora_target_parameters",
    "modules_to_save": "lora_modules_to_save",
}
_BITSANDBYTES = {name: name for name in ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_storage")}


class TrlStub(PackageStub):
    """Gives TRL's dataclasses their attributes, and interprets functions of a `ModelConfig`."""

    def __init__(self, program: Program) -> None:
        self._program, self._interpreter = program, program.interpreter

    def constructed(self, instance: Instance) -> None:
        if not (cls := next(filter(_DATACLASSES.fullmatch, instance.externals), None)):
            return
        given = instance.arguments.keywords
        defaults = signatures.defaults(cls, self._program.workspace, instance.at) or {}
        for name, default in defaults.items():
            is_plain = isinstance(default, str | int | float | None) and default not in (
                history.REQUIRED,
                history.COMPUTED,
            )
            value = Scalar(default) if is_plain else UnknownNode(instance.at)
            instance.slots.setdefault(name, given.get(name) or Entry(None, value))
        if not cls.endswith("ModelConfig"):
            return
        # The fields that this version lacks are off.
        for name in (*_LORA.values(), *_BITSANDBYTES) if defaults else ():
            instance.slots.setdefault(name, Entry(None, Scalar(None)))
        for name in ("use_peft", "load_in_4bit", "load_in_8bit"):
            if (switch := given.slots.get(name)) and _is_on(switch):
                self._program.record("call", "model-config-switch", switch.at, field=name)
        version = self._program.workspace.version_of("trl", instance.at).version
        if targets := instance.slots.get("lora_target_modules"):
            instance.slots["lora_target_modules"] = targets._replace(
                node=_targets(targets.node, version, instance.at)
            )

    def call(self, name: str, arguments: Arguments) -> Node | None:
        if not name.startswith("trl."):
            return None
        last, at = name.rpartition(".")[2], arguments.at
        first = next(iter(arguments.nodes()), UnknownNode(at))
        if last == "get_peft_config":
            return self._config("peft.LoraConfig", _LORA, ("use_peft",), first, arguments)
        if last == "get_quantization_config":
            switches = "load_in_4bit", "load_in_8bit"
            cls = "transformers.BitsAndBytesConfig"
            return self._config(cls, _BITSANDBYTES, switches, first, arguments)
        if last in ("setup_chat_format", "clone_chat_template") and arguments.positional[1:]:
            state.store(self._interpreter.heap, first, state.RESIZED, Scalar(True, at), at)
            rest = [UnknownNode(at)] * (last == "clone_chat_template")
            return Seq(at, arguments.positional[:2] + rest, "tuple")
        return None

    def _config(
        self,
        cls: str,
        fields: dict[str, str],
        switches: tuple[str, ...],
        model_config: Node,
        call: Arguments,
    ) -> Node:
        """Return an instance of `cls` built from the ModelConfig, or None if no switch is on."""

        def field(name: str) -> Entry:
            entry = model_config.get(name) if isinstance(model_config, Instance) else None
            return entry or Entry(None, self._interpreter.attribute(model_config, name, call.at))

        answers = [_is_on(field(name)) for name in switches]
        if all(answer is False for answer in answers):
            return Scalar(None, call.at)
        at = field(switches[answers.index(True)]).at if True in answers else None
        keywords = Map(call.at, Slots((key, field(name)) for key, name in fields.items()))
        config = Instance(External(cls), at or call.at)
        config.arguments = Arguments(call.at, keywords=keywords)
        config.slots.update(keywords.slots)
        if True in answers:
            return config
        result = either([config, Scalar(None)], call.at)
        assert isinstance(result, UnknownNode)
        result.needs = read.unknown(field(switches[answers.index(None)]).node).needs
        return result


def _is_on(switch: Entry) -> bool | None:
    flag = read.value(switch, read.flag)
    return flag.value if isinstance(flag, Known) else truth(switch.node)


def _targets(given: Node, version: str, at: Location | None) -> Node:
    """Apply ModelConfig's rule that a single target is a pattern, unless it is a plain name."""
    only = given.items[0] if isinstance(given, Seq) and len(given.slots) == 1 else given
    if (text := text_of(only)) is None:
        return given
    is_name = at_least(version, _KEEPS_ONE_NAME_FROM) and re.fullmatch(r"[\w.]+", text)
    return Seq(given.at, [only]) if is_name else Scalar(text, at)
