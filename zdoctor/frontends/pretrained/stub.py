"""Models the methods of a pretrained Transformers model."""

from __future__ import annotations

from zdoctor.frontends.peft.adapter import config_class, saved_adapter
from zdoctor.frontends.pretrained import state
from zdoctor.frontends.pretrained.attention import attention_package
from zdoctor.frontends.pretrained.describe import describe_model
from zdoctor.frontends.pretrained.tokenizers import TokenizerStub
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import modules
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.interpreter.python.objects import Arguments, Class, External, Instance, PackageStub
from zdoctor.model.setup import Setup
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Entry, Node, Scalar, UnknownNode

_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32"}
_FLAGS = {
    "enable_input_require_grads": state.INPUT_GRADIENTS,
    "register_forward_hook": state.INPUT_GRADIENTS,
    "resize_token_embeddings": state.RESIZED,
}


class PretrainedStub(PackageStub):
    """Tracks each loaded model's state, and fills in `Setup.model` when an engine wraps it."""

    def __init__(self, program: Program, loop: LoopStub, tokenizers: TokenizerStub) -> None:
        self._program, self._heap = program, program.interpreter.heap
        self._loop, self._tokenizers = loop, tokenizers
        # Whether the program imports PEFT, so that a model of unknown origin may have an adapter.
        self.may_have_adapters = False
        loop.on_wrap.append(self.describe)

    def constructed(self, instance: Instance) -> None:
        if instance.cls.name.endswith(".from_pretrained") and modules.is_module(instance):
            instance.slots[state.FILES] = Entry(None, Scalar(self._program.references))

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if name != "generation_config" or len(holders := state.holders(owner)) != 1:
            return None
        slots = holders[0].slots
        if state.GENERATION not in slots:
            config = Instance(External("transformers.GenerationConfig"), None)
            # The config is as old as the model, so a branch's writes to it must be undone too.
            config.slots.created_at = slots.created_at
            slots[state.GENERATION] = Entry(None, config)
        return (slots.get(name) or slots[state.GENERATION]).node

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        at = arguments.at
        if isinstance(owner, Class):
            is_model = name == "from_pretrained" and modules.is_module_factory(owner)
            return state.load(owner, arguments) if is_model else None
        if name in ("merge_and_unload", "unload", "get_base_model"):
            return self._base_model(owner, name, at)
        if name in _FLAGS:
            self._store(owner, _FLAGS[name], Scalar(True, at), at)
        elif name in ("gradient_checkpointing_enable", "activation_checkpointing_enable"):
            options = arguments.node(name.replace("enable", "kwargs"), 0)
            self._store(owner, state.CHECKPOINTING, options or Scalar(None), at)
        elif name in ("gradient_checkpointing_disable", "activation_checkpointing_disable"):
            self._store(owner, state.CHECKPOINTING, Scalar(False), at)
        elif name == "add_adapter":
            config = next(filter(config_class, arguments.nodes()), UnknownNode(at))
            self._store(owner, state.ADAPTER, config, at)
            # Transformers enables them itself for an adapter that it holds.
            self._store(owner, state.INPUT_GRADIENTS, Scalar(True, at), at)
        elif name == "load_adapter":
            self._load_adapter(owner, arguments)
        elif (name in _CASTS or name == "to") and all(map(_is_model, state.alternatives(owner))):
            dtypes = (
                node
                for node in arguments.nodes()
                if isinstance(node, External) and "float" in node.name
            )
            dtype = Scalar(_CASTS[name], at) if name in _CASTS else arguments.node("dtype")
            if dtype := dtype or next(dtypes, None):
                self._store(owner, state.CAST, dtype, at)
        return None

    def _base_model(self, model: Node, method: str, at: Location | None) -> Node | None:
        """Interpret a PeftModel's method that returns the model inside it."""
        holders = state.holders(model)
        if method == "merge_and_unload":
            wraps = (w for w in self._loop.wraps if set(state.holders(w.inner)) & set(holders))
            self._program.record("call", "merge-adapter", at, [wrap.setup for wrap in wraps])
        if method != "get_base_model":
            state.store(self._heap, model, state.ADAPTER, None, at)
        return holders[0] if len(holders) == 1 and state.is_loaded(holders[0]) else None

    def _load_adapter(self, model: Node, arguments: Arguments) -> None:
        """Interpret `load_adapter`. A second adapter is not active, so the first one stays."""
        if not any(state.ADAPTER in holder.slots for holder in state.holders(model)):
            source = arguments.entry("model_id") or arguments.entry("peft_model_id", 0)
            self._store(model, state.ADAPTER, saved_adapter(source, arguments, None), arguments.at)

    def _store(self, model: Node, slot: str, value: Node, at: Location | None) -> None:
        state.store(self._heap, model, slot, value, at)

    def describe(self, model: Node, setup: Setup) -> None:
        """Fill in `setup.model`."""
        spec = describe_model(model, self._program.references, self.may_have_adapters)
        package = attention_package(spec.attention, setup, self._program.workspace)
        setup.model = self._tokenizers.with_sequence_length(
            spec._replace(attention_package=package)
        )


def _is_model(node: Node) -> bool:
    """Return whether `node` is a whole loaded model or a PeftModel, and not a part or an output."""
    return state.is_loaded(node) or (isinstance(node, Instance) and state.BASE in node.slots)
