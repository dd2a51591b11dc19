"""`nn.Module` objects: which values are modules, what they hold, and whether that is trained."""

from __future__ import annotations

import re
from collections.abc import Iterator

from zdoctor.facts import facts
from zdoctor.frontends import read
from zdoctor.frontends.lightning.pickling import find_unpicklable
from zdoctor.model.setup import SavedModule
from zdoctor.model.values import Known, Unknown, Value
from zdoctor.syntax.python.heap import Heap
from zdoctor.syntax.python.objects import Arguments, Class, External, Instance, Library
from zdoctor.syntax.python.operators import any_true, truth
from zdoctor.syntax.tree import Entry, Map, Node, Opaque, Scalar, Seq

# Slots of our own on a module. No Python attribute can have these names.
PICKLED_HPARAMS = "<pickled hparams>"
DECLARED_MODULES = "<declared modules>"
_PARAMETERS = "<parameters>"
_RETURNS_SELF = {"to", "train", "eval", "cuda", "cpu", "half", "float", "bfloat16", "apply"}
_CONTAINERS = {"Sequential", "ModuleList", "ModuleDict"}
_NO_MODULE = re.compile(
    r"^(abc|argparse|builtins|collections|functools|numpy|torch|types)\.|Tokenizer|Conf|Processor"
)
_FACTORIES = ("torchvision.models.", "timm.create_model", "torch.hub.load")


class ModuleLibrary(Library):
    """All of a module's parameters are one stand-in, which is enough to see it frozen."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if not isinstance(owner, Instance) or not is_module(owner):
            return None
        at = arguments.at
        if name in _RETURNS_SELF:
            return owner
        if name not in ("parameters", "named_parameters", "requires_grad_", "freeze"):
            return None
        fresh = Entry(at, Instance(External("torch.nn.Parameter"), at))
        parameters = owner.slots.setdefault(_PARAMETERS, fresh).node
        if name.endswith("parameters"):
            item = (
                parameters if name == "parameters" else Seq(at, [Opaque(at), parameters], "tuple")
            )
            return Seq(at, [item], "iterator", Opaque(at))
        trains = Scalar(False) if name == "freeze" else arguments.node("requires_grad", 0)
        self._heap.set_item(
            parameters, Scalar("requires_grad"), Entry(at, trains or Scalar(True)), at
        )
        return owner

    def call(self, name: str, arguments: Arguments) -> Node | None:
        return arguments.node("model", 0) if name == "torch.compile" else None


def names_module(node: Node) -> bool:
    """Whether a class, or a function that makes objects, gives modules."""
    lineage = node.mro if isinstance(node, Class) else [node]
    return any(isinstance(each, External) and _gives_module(each.name) for each in lineage)


def _gives_module(dotted: str) -> bool:
    owner, _, last = dotted.rpartition(".")
    if dotted.startswith("transformers."):
        cls = owner.rpartition(".")[2] if last in ("from_pretrained", "from_config") else last
        return cls[:1].isupper() and (cls.endswith("Model") or "For" in cls) and "Coll" not in cls
    if dotted.startswith(("torch.nn.", "torchmetrics.")):
        return last[:1].isupper() and last != "Parameter"
    return last == "LightningModule" or (dotted.startswith(_FACTORIES) and "Weights" not in dotted)


def is_module(node: Node) -> bool:
    return isinstance(node, Instance) and names_module(node.cls)


def saved_modules(model: Instance) -> Iterator[Value[SavedModule]]:
    """The modules that are both among a LightningModule's hyperparameters and parts of it."""
    hparams, annotated = model.node(PICKLED_HPARAMS), model.node(DECLARED_MODULES)
    declared = annotated.items if isinstance(annotated, Seq) else []
    if isinstance(hparams, Opaque):
        yield read.unknown(hparams)
    if not isinstance(hparams, Map):
        return
    parts = _parts(model)
    for name, entry in hparams.entries():
        # Lightning drops a hyperparameter that cannot be pickled before training starts.
        if next(find_unpicklable(entry.node, ""), None):
            continue
        for node in _unpacked(entry.node):
            shared = [p for p in _parts(node) if p in parts and (p is node or is_module(p))]
            if shared and (is_module(node) or node in declared):
                answer = _trains(node) and _trainable(shared[0])
                trainable: Value[bool] = Unknown(f"whether {name} has parameters that are trained")
                if answer is not None and _trains(model):
                    trainable = Known(answer)
                yield Known(SavedModule(str(name), entry.at, node.at, trainable))
                break
            if shared and isinstance(node, Instance) and _may_be_module(node):
                yield Unknown(f"whether {node.cls.name}(), at {node.at}, gives an nn.Module")


def _may_be_module(node: Instance) -> bool:
    return any(not _NO_MODULE.search(name) for name in node.externals)


def _unpacked(node: Node) -> list[Node]:
    if isinstance(node, Map | Seq) or (isinstance(node, Instance) and node.name == "Namespace"):
        return [entry.node for _, entry in node.entries()]
    return [node]


def _children(node: Node) -> list[Node]:
    """What a module holds that is, or could be, a submodule or a parameter."""
    if not (isinstance(node, Instance) and is_module(node)):
        return []
    held = [e.node for key, e in node.entries() if key != "trainer" and str(key).isidentifier()]
    if any(name.rpartition(".")[2] in _CONTAINERS for name in node.externals):
        held += [item for argument in node.arguments.positional for item in _unpacked(argument)]
    return [child for child in held if isinstance(child, Instance | Opaque)]


def _parts(node: Node) -> list[Node]:
    """The node and all beneath it, parents first."""
    found = [node]
    for each in found:
        found += [child for child in _children(each) if child not in found]
    return found


def _trains(node: Node) -> bool | None:
    """False if all of the module was frozen at once."""
    parameters = node.node(_PARAMETERS) if isinstance(node, Instance) else None
    setting = parameters.node("requires_grad") if isinstance(parameters, Instance) else None
    return truth(setting) if setting else True


def _trainable(node: Node, depth: int = 0) -> bool | None:
    """Whether any parameter of it is trained."""
    if not isinstance(node, Instance) or depth > 8:
        return None
    if not _trains(node):
        return _trains(node)
    if node.cls.name.endswith(".Parameter"):
        return truth(node.arguments.node("requires_grad", 1) or Scalar(True))
    if not is_module(node):
        return False if node.is_constructed or node.cls.name.startswith("torch.") else None
    weighted = facts("torch")["layers_with_weights"]
    for dotted in node.externals:
        is_layer = dotted.startswith(("torch.nn.", "torchmetrics.")) or "lightning" in dotted
        if dotted.rpartition(".")[2] in weighted if is_layer else _gives_module(dotted):
            return True
    return any_true(_trainable(child, depth + 1) for child in _children(node))
