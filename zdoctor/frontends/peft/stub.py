"""Models the PEFT calls that attach, load and merge adapters."""

from __future__ import annotations

from zdoctor.frontends.peft.adapter import config_class, saved_adapter
from zdoctor.frontends.pretrained import state
from zdoctor.frontends.pretrained.stub import PretrainedStub
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.objects import Arguments, External, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth
from zdoctor.interpreter.python.taint import taints_of
from zdoctor.parsers.tree import Entry, Node, Scalar, UnknownNode

_UNSLOTH_RANK = 16
_PREPARES = ("prepare_model_for_kbit_training", "prepare_model_for_int8_training")


class PeftStub(PackageStub):
    """Keeps each model's adapter in its state, and returns PeftModels that refer to the model."""

    def __init__(self, program: Program, pretrained: PretrainedStub) -> None:
        self._program, self._heap = program, program.interpreter.heap
        pretrained.may_have_adapters = True

    def constructed(self, instance: Instance) -> None:
        if config_class(instance):
            for key, entry in instance.arguments.keywords.slots.items():
                instance.slots.setdefault(key, entry)
            self._program.workspace.version_of("peft", instance.at)

    def call(self, name: str, arguments: Arguments) -> Node | None:
        if not name.startswith(("peft.", "unsloth.")):
            return None
        owner, last = name.split(".")[-2:]
        model = arguments.node("model", 0) or UnknownNode(arguments.at)
        if last == "get_peft_model" and name.startswith("unsloth."):
            # Unsloth takes LoRA's arguments among its own, and has a default rank of its own.
            config = Instance(External("peft.LoraConfig"), arguments.at)
            config.slots["r"] = arguments.entry("r", 1) or Entry(None, Scalar(_UNSLOTH_RANK))
            config.slots.update(arguments.keywords.slots)
            config.slots.setdefault("target_modules", Entry(None, UnknownNode(arguments.at)))
            return self._attach(model, config, arguments)
        if last == "get_peft_model" or last.startswith(("PeftModel", "PeftMixedModel")):
            return self._attach(model, arguments.node("peft_config", 1), arguments)
        if last == "from_pretrained" and owner.startswith(("PeftModel", "PeftMixedModel")):
            saved = saved_adapter(arguments.entry("model_id", 1), arguments, 3)
            return self._attach(model, saved, arguments)
        if last == "from_pretrained" and owner.startswith("AutoPeftModel"):
            source = arguments.entry("pretrained_model_name_or_path", 0)
            needs = "the name of the base model, which the saved adapter holds"
            cls = External(f"transformers.{owner.replace('Peft', '')}.from_pretrained")
            base = Arguments(arguments.at, [UnknownNode(arguments.at, needs)], arguments.keywords)
            return self._attach(state.load(cls, base), saved_adapter(source, arguments, 2), base)
        if last == "inject_adapter_in_model":
            model = arguments.node("model", 1) or UnknownNode(arguments.at)
            self._attach(model, arguments.node("peft_config", 0), arguments)
            return model
        if last in _PREPARES:
            self._prepare(model, arguments)
            return model
        return None

    def _attach(self, model: Node, config: Node | None, arguments: Arguments) -> Instance:
        at = arguments.at
        self._program.workspace.version_of("peft", at)
        wrapper = Instance(External("peft.get_peft_model"), at)
        wrapper.arguments, wrapper.taints = arguments, taints_of(model)
        wrapper.slots[state.BASE] = Entry(at, model)
        state.store(self._heap, wrapper, state.ADAPTER, config or UnknownNode(at), at)
        for holder in state.holders(wrapper):
            # PEFT enables the input gradients of a model that is already checkpointed.
            if (enabled := holder.slots.get(state.CHECKPOINTING)) is not None:
                is_known = not isinstance(enabled.node, UnknownNode)
                value = Scalar(getattr(enabled.node, "value", None) is not False, at)
                if state.INPUT_GRADIENTS not in holder.slots:
                    entry = Entry(at, value if is_known else enabled.node)
                    self._heap.store(holder.slots, state.INPUT_GRADIENTS, entry)
        return wrapper

    def _prepare(self, model: Node, arguments: Arguments) -> None:
        """Interpret `prepare_model_for_kbit_training`, which checkpoints only a quantized model."""
        at = arguments.at
        state.store(self._heap, model, state.CAST, Scalar("float32", at), at)
        switch = arguments.node("use_gradient_checkpointing", 1) or Scalar(True)
        if truth(switch) is not False:
            options = arguments.node("gradient_checkpointing_kwargs", 2) or Scalar(None)
            chosen = options if truth(switch) else switch
            state.store(self._heap, model, state.PREPARED, chosen, at)
