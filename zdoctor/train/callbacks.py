"""A run's callbacks, and the proof that a checkpoint can hold their state."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from zdoctor.model.callback import Callback
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.checkpoint.rank_files import rank_state
from zdoctor.train.user_code import CALLBACKS, UserCode


class Callbacks:
    def __init__(self, callbacks: list[Callback]) -> None:
        # A state finds its owner by class, so that other callbacks may come and go.
        self._named: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            name = type(callback).__name__
            if not isinstance(callback, Callback):
                raise UsageError(f"callbacks has a {name}, which is not a zdoctor.Callback.")
            if _overrides(callback, "state_dict") and not _overrides(callback, "load_state_dict"):
                raise UsageError(f"{name} has state_dict, and needs load_state_dict to resume.")
            seen[name] += 1
            self._named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self.watch_steps = any(_overrides(callback, "on_step") for callback in callbacks)

    @classmethod
    def of(cls, job: TrainConfig, code: UserCode) -> Callbacks:
        named = [code.make("callbacks", path, given or {}) for path, given in job.callbacks.items()]
        return cls([*code.objects.get(CALLBACKS, ()), *named])

    def call(self, hook: str, *arguments: object) -> None:
        for callback in self._named.values():
            getattr(callback, hook)(*arguments)

    def states(self) -> tuple[dict[str, Any], list[str]]:
        """The states that a checkpoint can give back, and what is wrong with each other one."""
        states, faults = {}, []
        for name, callback in self._named.items():
            state = callback.state_dict()
            if fault := _unsavable(state, f"{name}.state_dict()"):
                faults.append(f"{fault}, and a checkpoint holds only tensors and plain data")
            else:
                states[name] = state
        return states, faults

    def prove_savable(self) -> None:
        states, faults = self.states()
        for fault in faults:
            raise UsageError(f"{fault}.")
        self.load(_round_trip(states))

    def load(self, states: Mapping[str, Any]) -> list[str]:
        """Returns the names of those that keep a state and found none."""
        for name in self._named.keys() & states.keys():
            self._named[name].load_state_dict(states[name])
        lacking = (name for name in self._named if name not in states)
        return [name for name in lacking if _overrides(self._named[name], "state_dict")]


def restore(callbacks: list[Callback], checkpoint: Path) -> None:
    """Gives the caller's own objects the state that their copies on rank 0 reached."""
    if state := rank_state(checkpoint, 0):
        Callbacks(callbacks).load(state["callbacks"])


def _overrides(callback: Callback, method: str) -> bool:
    return getattr(getattr(callback, method), "__func__", None) is not getattr(Callback, method)


def _round_trip(value: Any) -> Any:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def _unsavable(value: Any, path: str) -> str | None:
    try:
        _round_trip(value)
        return None
    except Exception:
        inside: Any = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list | tuple) else inside:
        if fault := _unsavable(item, f"{path}[{key!r}]"):
            return fault
    kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    return f"{path} is a {kind}"
