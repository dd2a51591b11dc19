"""Models `save_hyperparameters()`, and finds the saved values that break a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator

from zdoctor.frontends import read
from zdoctor.frontends.lightning.pickling import find_unpicklable
from zdoctor.frontends.torch import modules
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import Arguments, Class, Instance, PathValue
from zdoctor.model.setup import SavedModule
from zdoctor.model.values import ABSENT, Known, Unknown, Value
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Seq,
    Slots,
    UnknownNode,
    is_none,
    one_or_many,
    text_of,
)

# Internal slots on a module, under names that no Python attribute can have.
_PICKLED, _DECLARED = "<pickled hparams>", "<declared modules>"
_NOT_A_MODULE = re.compile(
    r"^(abc|argparse|builtins|collections|functools|numpy|torch|types)\.|Tokenizer|Conf|Processor"
)


def save(
    owner: Instance, arguments: Arguments, interpreter: Interpreter, from_config: bool
) -> None:
    """Store `owner.hparams` as a call of `save_hyperparameters(*arguments)` would.

    With `from_config`, LightningCLI built the module and saves its config, so the objects
    themselves are not pickled.
    """
    at = arguments.at
    captured, declared = _init_arguments(owner, interpreter)
    saved = Map(at, Slots(captured.items()))
    names = [text_of(node) for node in arguments.positional]
    if all(names):
        saved.slots = Slots((k, e) for k, e in captured.items() if not names or k in names)
    elif isinstance(whole := arguments.positional[names.index(None)], Map | Instance):
        saved.slots = Slots(whole.slots.items())
    else:
        interpreter.heap.forget(saved, UnknownNode(at))
    saved.slots = Slots((key, Entry(at, entry.node)) for key, entry in saved.slots.items())

    before = owner.node("hparams")
    if isinstance(before, Map):
        saved.slots = Slots([*before.slots.items(), *saved.slots.items()])
    ignore = arguments.node("ignore")
    if ignore and not is_none(ignore):
        ignored = [text_of(node) for node in one_or_many(ignore)]
        for name in ignored:
            saved.slots.pop(name, None)
        if None in ignored or (isinstance(ignore, Seq) and not ignore.exact):
            saved.slots = Slots([(MORE, Entry(at, UnknownNode(ignore.at)))])

    heap = interpreter.heap
    heap.store(owner.slots, "hparams", Entry(at, saved))
    if not from_config:
        heap.store(owner.slots, _PICKLED, Entry(at, saved))
        heap.store(owner.slots, _DECLARED, Entry(at, Seq(at, declared)))


def _init_arguments(owner: Instance, interpreter: Interpreter) -> tuple[Slots, list[Node]]:
    """Return the arguments of the running `__init__` calls, and the ones annotated as modules."""
    captured, declared = Slots(), []
    for frame in interpreter.initialisers(owner):
        assert frame.running_function is not None
        signature = frame.running_function.syntax.args
        for parameter in [*signature.posonlyargs, *signature.args, *signature.kwonlyargs][1:]:
            if entry := frame.scope.get(parameter.arg):
                captured[parameter.arg] = entry
                if parameter.annotation and modules.is_module_factory(
                    interpreter.evaluate(parameter.annotation, frame.scope)
                ):
                    declared.append(entry.node)
        rest = frame.scope.node(signature.kwarg.arg) if signature.kwarg else None
        if isinstance(rest, Map):
            captured.update(rest.slots)
    return captured, declared


def saved_modules(model: Instance) -> Iterator[Value[SavedModule]]:
    """Yield each `nn.Module` that is both a hyperparameter and a submodule of `model`."""
    hparams, annotated = model.node(_PICKLED), model.node(_DECLARED)
    declared = annotated.items if isinstance(annotated, Seq) else []
    if isinstance(hparams, UnknownNode):
        yield read.unknown(hparams)
    if not isinstance(hparams, Map):
        return
    parts = modules.parts(model)
    for name, entry in hparams.entries():
        # When `fit` starts, Lightning drops any hyperparameter that is already unpicklable.
        if next(find_unpicklable(entry.node, ""), None):
            continue
        for node in modules.unpacked(entry.node):
            shared = [
                p for p in modules.parts(node) if p in parts and (p is node or modules.is_module(p))
            ]
            if shared and (modules.is_module(node) or node in declared):
                answer = modules.is_trained(node) and modules.trainable(shared[0])
                trainable: Value[bool] = Unknown(
                    f"to know whether the hyperparameter {name} has trainable parameters"
                )
                if answer is not None and modules.is_trained(model):
                    trainable = Known(answer)
                yield Known(SavedModule(str(name), entry.at, node.at, trainable))
                break
            if shared and isinstance(node, Instance) and _may_be_module(node):
                yield Unknown(
                    f"to know whether {node.cls.name}() at {node.at} returns an nn.Module"
                )


def _may_be_module(node: Instance) -> bool:
    return any(not _NOT_A_MODULE.search(name) for name in node.externals)


def first_unsafe_object(model: Instance, configs: set[Node]) -> Value[object]:
    """Return the name of the first hyperparameter that `torch.load` rejects by default.

    `configs` are the program's OmegaConf objects.
    """
    hparams = model.node(_PICKLED)
    for name, entry in hparams.entries() if isinstance(hparams, Map) else ():
        node = entry.node
        is_object = isinstance(node, Instance) and (
            isinstance(node.cls, Class) or node.name == "Namespace"
        )
        if (is_object or isinstance(node, PathValue) or node in configs) and not next(
            find_unpicklable(node, ""), None
        ):
            return Known(str(name), entry.at, node.at)
    return ABSENT
