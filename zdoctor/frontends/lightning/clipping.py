"""Reads the gradient clipping that applies after the module's own hooks are considered."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.frontends import read
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import Arguments, Instance
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.setup import Setup
from zdoctor.model.values import ABSENT, Known, Location, Unknown, convert, or_default
from zdoctor.parsers.tree import Entry, Node, Scalar, UnknownNode, is_none, one_or_many

_NAMES = ("gradient_clip_val", "gradient_clip_algorithm")


class ClipCall(NamedTuple):
    """A call of `self.clip_gradients`, nested in `depth` conditions whose outcome is unknown."""

    arguments: Arguments
    depth: int


def read_clipping(
    trainer: Instance, model: Node, interpreter: Interpreter, clips: list[ClipCall], setup: Setup
) -> None:
    """Set `setup.clip_value` and `setup.clip_algorithm`.

    `clips` is the list to which LightningStub appends each `clip_gradients` call while the module's
    hooks are interpreted.
    """
    amount, algorithm = (trainer.get(name) or trainer.arguments.entry(name) for name in _NAMES)
    # DeepSpeed clips by itself, from the Trainer's settings, whatever the module does.
    by_engine = isinstance(setup.engine, Known) and setup.engine.value == "deepspeed"
    clips.clear()
    by_module = not by_engine and _interpret_module_clipping(model, interpreter, amount, algorithm)
    if by_module and clips:
        call = clips[0].arguments
        amount = _prefer(call.entry(_NAMES[0], 1), amount)
        algorithm = _prefer(call.entry(_NAMES[1], 2), algorithm)

    setup.clip_value = read.value(amount, read.number)
    setup.clip_algorithm = or_default(convert(read.value(algorithm, read.text), str.lower), "norm")
    if (by_module and not clips) or _plugin_clips(trainer):
        setup.clip_value = ABSENT
    elif by_module and clips[0].depth > interpreter.heap.depth:
        setup.clip_value = Unknown(f"to know whether the clip_gradients call at {call.at} runs")


def manual_optimization_at(model: Node, interpreter: Interpreter) -> Location | None:
    """Return the location at which the module turns off `automatic_optimization`, if it does."""
    name = "automatic_optimization"
    if isinstance(model, Instance) and (model.node(name) or model.method(name)):
        switch = interpreter.attribute(model, name, None)
        return switch.at if truth(switch) is False else None
    return None


def _interpret_module_clipping(
    model: Node, interpreter: Interpreter, *settings: Entry | None
) -> bool:
    """Interpret the hook in which the module does its own clipping. Return False if it has none."""
    if not isinstance(model, Instance):
        return False
    if manual_optimization_at(model, interpreter):
        interpreter.call_method(model, "training_step")
        return True
    given = [entry.node if entry else Scalar(None) for entry in settings]
    return bool(
        interpreter.call_method(model, "configure_gradient_clipping", UnknownNode(None), *given)
    )


def _prefer(from_call: Entry | None, from_trainer: Entry | None) -> Entry | None:
    """Return the argument of `clip_gradients` if it overrides the Trainer's, else the Trainer's."""
    if (
        from_call is None
        or is_none(from_call.node)
        or (from_trainer and from_call.node is from_trainer.node)
    ):
        return from_trainer
    return from_call


def _plugin_clips(trainer: Instance) -> bool:
    """Return whether a user-defined precision plugin does the clipping."""
    plugins, strategy = one_or_many(trainer.arguments.node("plugins")), trainer.node("strategy")
    if isinstance(strategy, Instance):
        plugins += one_or_many(strategy.arguments.node("precision_plugin"))
    return any(
        plugin.method("clip_grad_by_norm") or plugin.method("clip_gradients")
        for plugin in plugins
        if isinstance(plugin, Instance)
    )
