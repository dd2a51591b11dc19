"""Works out how long a hand-written loop trains, how it accumulates and how often it saves."""

from __future__ import annotations

import ast
from typing import TypeVar

from zdoctor.frontends.program import Program
from zdoctor.frontends.torch.loop_syntax import Condition, LoopReader, Surroundings
from zdoctor.model import effective
from zdoctor.model.actions import Action
from zdoctor.model.setup import Setup
from zdoctor.model.spec import LoopSpec, SaveSpec
from zdoctor.model.values import (
    ABSENT,
    Absent,
    Known,
    Location,
    Value,
    all_equal,
    convert,
    known_or,
)

T = TypeVar("T")

_HAND_WRITTEN = ("torch", "fabric", "accelerate", "deepspeed")
# What Accelerate and DeepSpeed set when the iteration ends in an optimizer step.
_STEP_FLAGS = ("sync_gradients", "is_gradient_accumulation_boundary")
_Calls = dict[tuple[Location | None, ...], Surroundings]


class Progress:
    """Watches the backward passes, optimizer steps and saves that the stubs record."""

    def __init__(self, program: Program) -> None:
        self._interpreter, self._reader = program.interpreter, LoopReader(program.interpreter)
        self._seen: dict[Setup, dict[str, _Calls]] = {}

    def recorded(self, action: Action, setup: Setup) -> None:
        role = _role(action)
        if role and action.at and action.loops and setup.framework in _HAND_WRITTEN:
            calls = self._seen.setdefault(setup, {"backward": {}, "step": {}, "save": {}})
            # The same line may be called from several places, such as the end of an epoch.
            callers = (frame.called_at for frame in self._interpreter.frames)
            calls[role][(action.at, *callers)] = self._reader.surroundings(action.at)

    def finish(self) -> None:
        """Fill in `loop` and `saving` of each setup, from what all of its steps agree on."""
        for setup, calls in self._seen.items():
            loops = [
                _TrainingLoop(setup, step, backward)
                for step in calls["step"].values()
                for backward in calls["backward"].values()
                if _places(backward)[: len(step.loops)] == _places(step)
            ]
            if not loops:
                continue
            setup.loop = LoopSpec(
                _agreed(*(loop.epochs() for loop in loops)),
                _agreed(*(loop.steps() for loop in loops)),
                _agreed(*(loop.accumulation for loop in loops)),
            )
            saves = [loops[-1].saving(save) for save in calls["save"].values()]
            if found := [each for each in saves if each]:
                setup.saving = min(found, key=lambda each: known_or(each.strategy, "") != "steps")


class _TrainingLoop:
    """The loop around one optimizer step. What its code does not show for certain is absent."""

    def __init__(self, setup: Setup, step: Surroundings, backward: Surroundings) -> None:
        self._step, self._loop, self._outer = step, step.loops[-1], step.loops[:-1]
        # The number of iterations of the loop for each optimizer step.
        self._period = _iterations_per_step(step, backward)
        self.accumulation = self._period
        if inner := backward.loops[len(step.loops) :]:
            is_simple = len(inner) == 1 and known_or(self._period, 0) == 1
            self.accumulation = inner[0].length if is_simple else ABSENT
        # Accelerate and DeepSpeed carry out only every nth of the steps that the loop asks for.
        by_framework = effective.framework_accumulation(setup)
        if not isinstance(by_framework, Absent) and known_or(by_framework, 0) != 1:
            is_certain = known_or(self._period, 0) == 1 and not inner
            self._period = by_framework if is_certain else ABSENT

    def epochs(self) -> Value[int]:
        is_by_epoch = self._loop.reads_loader and len(self._outer) == 1
        return self._outer[0].length if is_by_epoch else ABSENT

    def steps(self) -> Value[int]:
        limits = [
            self._in_steps(name, limit)
            for loop in self._step.loops
            for name, limit in loop.limits.items()
            if name in self._loop.counters or (name == self._loop.variable and not self._outer)
        ]
        if not self._outer:
            limits.append(self._in_steps(self._loop.variable, self._loop.length))
        found = [limit for limit in limits if not isinstance(limit, Absent)]
        return min(found, key=lambda limit: known_or(limit, 0), default=ABSENT)

    def saving(self, save: Surroundings) -> SaveSpec | None:
        """Return the interval of a save, or None unless the loop alone decides when it happens."""
        periodic = [each for each in save.conditions if each.counter]
        counter = periodic[0].counter if periodic else None
        others = (each for each in save.conditions if not each.counter)
        if len(periodic) > 1 or not all(self._is_regular(each, counter) for each in others):
            return None
        if periodic and _places(save) == _places(self._step):
            interval = self._in_steps(counter, periodic[0].period)
            if isinstance(interval, Known):
                return SaveSpec(Known("steps", save.at), convert(interval, float))
        elif _places(save) == _places(self._step)[:-1] and not isinstance(self.epochs(), Absent):
            every = periodic[0].period if periodic else Known(1, save.at)
            if counter in (None, self._outer[0].variable) and known_or(every, 0) > 0:
                return SaveSpec(Known("epoch", save.at), convert(every, float))
        return None

    def _is_regular(self, condition: Condition, counter: str | None) -> bool:
        """Return whether a condition is settled, picks out the steps or tests just the counter."""
        test = condition.syntax.test
        variables = {part.id for part in ast.walk(test) if isinstance(part, ast.Name)}
        return condition.is_decided or _tests_step_flag(test) or variables == {counter}

    def _in_steps(self, counter: str | None, count: Value[int]) -> Value[int]:
        """Convert a value of one of the loop's counters to optimizer steps."""
        conditions = (
            () if counter == self._loop.variable else self._loop.counters.get(counter or "")
        )
        if counter is None or conditions is None or known_or(count, 1) < 1:
            return ABSENT
        if conditions:
            own = tuple(each.syntax for each in self._step.conditions if not each.is_decided)
            counts_steps = len(conditions) == 1 and _tests_step_flag(conditions[0].test)
            return count if counts_steps or conditions == own else ABSENT
        period = known_or(self._period, 0)
        # A `continue` may skip the increment along with the step.
        if period > 1 and counter != self._loop.variable and self._loop.has_continue:
            return ABSENT
        if period < 1 or known_or(count, 0) % period:
            return ABSENT
        return convert(count, lambda iterations: iterations // period)


def _role(action: Action) -> str | None:
    if action.kind == "backward" or (action.kind == "step" and action.name != "scheduler"):
        return action.kind
    is_save = action.kind == "joint-save" and "save" in action.name
    return "save" if is_save or action.kind == "save-weights" else None


def _iterations_per_step(step: Surroundings, backward: Surroundings) -> Value[int]:
    """Return how many iterations pass between steps, from the conditions that only the step has."""
    shared = {each.syntax for each in backward.conditions}
    own = [each for each in step.conditions if each.syntax not in shared]
    periodic = [each for each in own if each.counter]
    lines = {each.syntax.lineno for each in periodic}
    if any(g.at.line not in lines for g in step.guards if g not in backward.guards):
        return ABSENT
    if len(periodic) > 1 or (len(own) > len(periodic) and not step.is_repeated):
        return ABSENT
    period = periodic[0].period if periodic else Known(1, step.at)
    return period if known_or(period, 1) > 0 else ABSENT


def _tests_step_flag(test: ast.expr) -> bool:
    return getattr(getattr(test, "func", test), "attr", None) in _STEP_FLAGS


def _places(call: Surroundings) -> list[Location]:
    return [loop.at for loop in call.loops]


def _agreed(*values: Value[T]) -> Value[T]:
    return values[0] if all_equal(values) else ABSENT
