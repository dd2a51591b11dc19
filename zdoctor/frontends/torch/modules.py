"""Models `nn.Module`: which values are modules, their submodules, and which are trainable."""

from __future__ import annotations

from zdoctor.facts import facts
from zdoctor.frontends import read
from zdoctor.frontends.torch.model_tags import Loaded, Parameters, taints
from zdoctor.interpreter.python.data_methods import DataMethods
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import (
    ITEMS,
    Arguments,
    Class,
    External,
    Instance,
    PackageStub,
)
from zdoctor.interpreter.python.operators import any_true, truth
from zdoctor.interpreter.python.taint import tainted
from zdoctor.model.setup import Setup, Trait
from zdoctor.model.values import ABSENT, Known
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Scalar,
    Seq,
    UnknownNode,
    clock,
    is_none,
    text_of,
)

# Internal slots on a module, under names that no Python attribute can have.
_PARAMETERS = "<parameters>"
_CAST_TO_HALF = "<halved>"
_BUILT_UNDER = "<built under>"
_BUILDERS: dict[str, Trait] = {
    "Init": "built-under-zero-init",
    "Init(on)": "built-under-zero-init",
    "init_module(on)": "built-on-meta",
    "meta": "built-on-meta",
}
_RETURNS_SELF = {
    "to",
    "train",
    "eval",
    "cuda",
    "cpu",
    "half",
    "float",
    "bfloat16",
    "apply",
    "to_empty",
}
_HALF = ("torch.float16", "torch.half")
_DTYPES = (*_HALF, "torch.float32", "torch.float", "torch.bfloat16")
_CONTAINERS = {"Sequential", "ModuleList", "ModuleDict"}
_STACKS = {"Transformer", "TransformerEncoder", "TransformerDecoder"}
_FACTORIES = ("torchvision.models.", "timm.create_model", "torch.hub.load")


class ModuleStub(PackageStub):
    """Handles the methods of `nn.Module`.

    One placeholder represents all of a module's parameters, which is enough to detect freezing.
    """

    def __init__(self, interpreter: Interpreter) -> None:
        self._heap, self._context = interpreter.heap, interpreter.context

    def constructed(self, instance: Instance) -> None:
        if not is_module(instance):
            return
        given, last = instance.arguments, instance.cls.name.rpartition(".")[2]
        if last == "from_pretrained":
            tainted(instance, Loaded(instance))
        elif last in ("Sequential", "ModuleList") and isinstance(instance.cls, External):
            listed = given.positional[0] if last == "ModuleList" and given.positional else None
            items = Seq(instance.at, given.positional, more=given.more)
            if listed:
                items = (
                    Seq(instance.at, listed.items, more=listed.node(MORE))
                    if isinstance(listed, Seq)
                    else Seq(instance.at, more=listed)
                )
            instance.slots[ITEMS] = Entry(instance.at, items)
        for name in filter(_BUILDERS.__contains__, self._context.within):
            instance.slots[_BUILT_UNDER] = Entry(instance.at, Scalar(name))

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        at = arguments.at
        if not isinstance(owner, Instance | UnknownNode):
            return None
        if not (isinstance(owner, Instance) and is_module(owner)):
            if name in ("parameters", "named_parameters"):
                return tainted(UnknownNode(at), Parameters(owner, next(clock), at))
            # Moving a model returns the same object, and moving a tensor keeps its taints.
            return owner if name in ("to", "cuda") else None
        if name == "half":
            self._heap.store(owner.slots, _CAST_TO_HALF, Entry(at, Scalar(True)))
        elif name in ("float", "bfloat16") or (
            name == "to" and any(map(is_dtype, arguments.nodes()))
        ):
            is_half = any(getattr(n, "name", "") in _HALF for n in arguments.nodes())
            self._heap.store(owner.slots, _CAST_TO_HALF, Entry(at, Scalar(is_half)))
        if name in _RETURNS_SELF:
            return owner
        if name in ("append", "extend") and isinstance(items := owner.node(ITEMS), Seq):
            return DataMethods(self._heap).method(items, name, arguments)
        if name not in ("parameters", "named_parameters", "requires_grad_", "freeze"):
            return None
        fresh = Entry(at, Instance(External("torch.nn.Parameter"), at))
        parameters = owner.slots.setdefault(_PARAMETERS, fresh).node
        if name.endswith("parameters"):
            # Each call gets its own view, whose taint records when that call happened.
            view = Instance(External("torch.nn.Parameter"), at)
            assert isinstance(parameters, Instance)
            view.slots = parameters.slots
            taint = Parameters(owner, next(clock), at)
            item = (
                tainted(view, taint)
                if name == "parameters"
                else Seq(at, [UnknownNode(at), tainted(view, taint)], "tuple")
            )
            return Seq(at, [item], "iterator", tainted(UnknownNode(at), taint))
        trains = Scalar(False) if name == "freeze" else arguments.node("requires_grad", 0)
        self._heap.set_item(
            parameters, Scalar("requires_grad"), Entry(at, trains or Scalar(True)), at
        )
        return owner

    def call(self, name: str, arguments: Arguments) -> Node | None:
        if name == "torch.compile" or name.endswith("convert_sync_batchnorm"):
            return arguments.node("model", 0)
        return None


def describe(model: Node, setup: Setup) -> None:
    """Fill in the facts about a wrapped model that rules use, such as frozen layers and dtype."""
    found = parts(model)
    setup.model_has_blocks = Known(False)
    for part in found:
        items = part.node(ITEMS) if isinstance(part, Instance) else None
        is_stack = isinstance(items, Seq) and (
            not items.exact
            or sum(isinstance(getattr(i, "cls", None), Class) for i in items.items) > 2
        )
        if is_stack or taints(Loaded, part) or getattr(part, "name", "") in _STACKS:
            setup.model_has_blocks = Known(True, part.at)
        if "BatchNorm" in getattr(part, "name", ""):
            setup.traits["has-buffers"] = Known(True, part.at)
    for loaded in taints(Loaded, *found):
        dtype = loaded.call.arguments.entry("dtype") or loaded.call.arguments.entry("torch_dtype")
        if dtype and getattr(read.setting(dtype), "value", None) in ("float16", "half"):
            setup.traits["fp16-weights"] = Known(True, dtype.at)
        device_map = loaded.call.arguments.entry("device_map")
        if device_map and not is_none(device_map.node):
            setup.traits["device-map"] = (
                Known(text_of(device_map.node) or "", device_map.at)
                if not isinstance(device_map.node, UnknownNode)
                else read.unknown(device_map.node)
            )
    if isinstance(model, Instance) and (under := text_of(model.node(_BUILT_UNDER))):
        setup.traits[_BUILDERS[under]] = Known(True, model.at)
    if isinstance(model, Instance) and (cast := model.slots.get(_CAST_TO_HALF)):
        setup.traits["fp16-weights"] = Known(True, cast.at) if truth(cast.node) else ABSENT
    frozen = [child for child in children(model) if is_trained(child) is False]
    if (frozen and trainable(model)) or getattr(model, "name", "") == "get_peft_model":
        setup.traits["partly-frozen"] = Known(True, [*frozen, model][0].at)


def is_dtype(node: Node) -> bool:
    return isinstance(node, External) and node.name in _DTYPES


def is_module_factory(node: Node) -> bool:
    """Return whether calling `node`, a class or a function, returns an `nn.Module`."""
    lineage = node.mro if isinstance(node, Class) else [node]
    return any(isinstance(each, External) and _returns_module(each.name) for each in lineage)


def _returns_module(dotted: str) -> bool:
    owner, _, last = dotted.rpartition(".")
    if dotted.startswith("transformers."):
        cls = owner.rpartition(".")[2] if last in ("from_pretrained", "from_config") else last
        return cls[:1].isupper() and (cls.endswith("Model") or "For" in cls) and "Coll" not in cls
    if dotted.startswith(("torch.nn.", "torchmetrics.")):
        return last[:1].isupper() and last != "Parameter"
    if last in (
        "get_peft_model",
        "FullyShardedDataParallel",
        "DeepSpeedEngine",
        "PipelineModule",
        "_FabricModule",
    ):
        return True
    return last == "LightningModule" or (dotted.startswith(_FACTORIES) and "Weights" not in dotted)


def is_module(node: Node) -> bool:
    return isinstance(node, Instance) and is_module_factory(node.cls)


def unpacked(node: Node) -> list[Node]:
    """Return the values in a dictionary, a sequence or a Namespace, or else `[node]`."""
    if isinstance(node, Map | Seq) or (isinstance(node, Instance) and node.name == "Namespace"):
        return [entry.node for _, entry in node.entries()]
    return [node]


def children(node: Node) -> list[Node]:
    """Return the direct members of a module that are, or could be, submodules or parameters."""
    if not (isinstance(node, Instance) and is_module(node)):
        return []
    held = [e.node for key, e in node.entries() if key != "trainer" and str(key).isidentifier()]
    if isinstance(items := node.node(ITEMS), Seq):
        held += [entry.node for entry in items.slots.values()]
    elif any(name.rpartition(".")[2] in _CONTAINERS for name in node.externals):
        held += [item for argument in node.arguments.positional for item in unpacked(argument)]
    return [child for child in held if isinstance(child, Instance | UnknownNode)]


def parts(node: Node) -> list[Node]:
    """Return `node` and all of its descendants, parents first."""
    found = [node]
    for each in found:
        found += [child for child in children(each) if child not in found]
    return found


def is_trained(node: Node) -> bool | None:
    """Return False if the module was frozen as a whole, and None if that is unknown."""
    parameters = node.node(_PARAMETERS) if isinstance(node, Instance) else None
    setting = parameters.node("requires_grad") if isinstance(parameters, Instance) else None
    return truth(setting) if setting else True


def trainable(node: Node, depth: int = 0) -> bool | None:
    """Return whether `node` has any trainable parameter, or None if that is unknown."""
    if not isinstance(node, Instance) or depth > 8:
        return None
    if not is_trained(node):
        return is_trained(node)
    if node.cls.name.endswith(".Parameter"):
        return truth(node.arguments.node("requires_grad", 1) or Scalar(True))
    if not is_module(node):
        return False if node.is_constructed or node.cls.name.startswith("torch.") else None
    layers_with_parameters = facts("torch")["layers_with_weights"]
    for dotted in node.externals:
        is_layer = dotted.startswith(("torch.nn.", "torchmetrics.")) or "lightning" in dotted
        if (
            dotted.rpartition(".")[2] in layers_with_parameters
            if is_layer
            else _returns_module(dotted)
        ):
            return True
    return any_true(trainable(child, depth + 1) for child in children(node))
