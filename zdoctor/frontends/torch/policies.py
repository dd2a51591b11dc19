"""Reads FSDP's wrap policy, and checks that the model contains the classes that it names."""

from __future__ import annotations

from collections.abc import Iterator

from zdoctor.frontends import read
from zdoctor.frontends.torch import modules
from zdoctor.frontends.torch.model_tags import Loaded, taints
from zdoctor.interpreter.python.objects import Arguments, Class, External, Instance
from zdoctor.model.setup import NamedLocation, Setup
from zdoctor.model.values import Known, Unknown, Value, or_default
from zdoctor.parsers.tree import Node, Seq, is_none


def read_fsdp_arguments(
    given: Arguments, model: Node, setup: Setup, keeps_parameters: bool
) -> None:
    """Read the arguments of FullyShardedDataParallel or of Lightning's FSDPStrategy into `setup`.

    `keeps_parameters` is the default of `use_orig_params`, which differs between the two.
    """
    options = read.settings(given.keywords)
    setup.strategy_arguments = options
    setup.fsdp_sharding = or_default(options.text("sharding_strategy"), "FULL_SHARD")
    setup.keeps_parameters = or_default(options.flag("use_orig_params"), keeps_parameters)
    policy = given.entry("auto_wrap_policy")
    setup.fsdp_wraps_layers = Known(False)
    if policy is None or is_none(policy.node):
        return
    setup.fsdp_wraps_layers = Known(True, policy.at)
    classes = policy.node
    if isinstance(classes, Instance):
        inner = classes.arguments
        is_partial = classes.name == "partial"
        classes = (
            inner.node("transformer_layer_cls")
            or (None if is_partial else inner.node("module_classes", 0))
            or classes
        )
    if (
        isinstance(classes, Seq)
        and classes.exact
        and isinstance(policy.node, Seq)
        and classes.kind != "set"
        # A config's parser converts a list to the type that the argument needs.
        and classes.at
        and classes.at.path.endswith(".py")
    ):
        setup.traits["policy-list"] = Known(classes.kind, policy.at)
    if isinstance(classes, Seq) and classes.exact:
        names = [
            n.name.rpartition(".")[2] for n in classes.items if isinstance(n, Class | External)
        ]
        answers = [has_layer(model, name) for name in names]
        if len(names) == len(classes.items) and answers and all(a is False for a in answers):
            setup.missing_wrap_classes.append(Known(NamedLocation(names[0], policy.at, model.at)))


def check_wrap_classes(model: Node, setup: Setup) -> None:
    """Record the classes that Accelerate's FSDP options name and that the model lacks."""
    if (
        isinstance(setup.fsdp_wraps_layers, Known)
        and setup.fsdp_wraps_layers.value
        and "SIZE" not in str(setup.fsdp["auto_wrap_policy"]).upper()
    ):
        listed = setup.fsdp["transformer_layer_cls_to_wrap"]
        setup.missing_wrap_classes += _missing_classes(listed, model)


def _missing_classes(listed: Value[object], model: Node) -> Iterator[Value[NamedLocation]]:
    """Yield each class in `transformer_layer_cls_to_wrap` that the model does not contain.

    Accelerate requires every listed class to be present.
    """
    if not isinstance(listed, Known):
        return
    names = listed.value if isinstance(listed.value, list) else str(listed.value).split(",")
    for name in map(str, names):
        answer = has_layer(model, name.strip())
        if answer is None:
            yield Unknown(f"to know whether the model contains a layer of the class {name}")
        elif not answer:
            yield Known(NamedLocation(name, listed.at, model.at))


def has_layer(model: Node, name: str) -> bool | None:
    """Return whether the model contains a layer of the class `name`, or None if that is unknown."""
    is_complete = True
    for part in modules.parts(model):
        lineage = part.cls.mro if isinstance(part, Instance) and isinstance(part.cls, Class) else []
        if name == getattr(part, "name", None) or any(
            getattr(c, "name", "").endswith(name) for c in lineage
        ):
            return True
        if loaded := taints(Loaded, part):
            from zdoctor.frontends.pretrained.layers import has_class

            if answer := has_class(loaded[0].call, name):
                return True
            is_complete &= answer is False
        elif not isinstance(part, Instance):
            is_complete = False
        elif modules.is_module(part):
            is_plain = all(n.startswith("torch.nn.") or "lightning" in n for n in part.externals)
            is_complete &= is_plain and not any(
                "Transformer" in n or "Attention" in n for n in part.externals
            )
        else:
            is_complete &= part.is_constructed
    return False if is_complete and modules.is_module(model) else None
