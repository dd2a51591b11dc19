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


class CallbackList:
    def __init__(self, callbacks: list[Callback]) -> None:
        # A state finds its owner by class, so that other callbacks may come and go.
        self._by_name: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            name = type(callback).__name__
            if not isinstance(callback, Callback):
                raise UsageError(f"callbacks has a {name}, which is not a zdoctor.Callback.")
            if _overrides(callback, "state_dict") and not _overrides(callback, "load_state_dict"):
                raise UsageError(f"{name} has state_dict, and needs load_state_dict to resume.")
            seen[name] += 1
            self._by_name[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self.has_step_hook = any(_overrides(callback, "on_step") for callback in callbacks)

    @classmethod
    def from_config(cls, config: TrainConfig, code: UserCode) -> CallbackList:
        configured = [
            code.make("callbacks", path, arguments or {})
            for path, arguments in config.callbacks.items()
        ]
        return cls([*code.objects.get(CALLBACKS, ()), *configured])

    def call(self, hook: str, *arguments: object) -> None:
        for callback in self._by_name.values():
            getattr(callback, hook)(*arguments)

    def states(self) -> tuple[dict[str, Any], list[str]]:
        """The states that a checkpoint can give back, and what is wrong with each other one."""
        states, problems = {}, []
        for name, callback in self._by_name.items():
            state = callback.state_dict()
            if problem := _find_unsavable(state, f"{name}.state_dict()"):
                problems.append(f"{problem}, and a checkpoint holds only tensors and plain data")
            else:
                states[name] = state
        return states, problems

    def require_savable_states(self) -> None:
        states, problems = self.states()
        for problem in problems:
            raise UsageError(f"{problem}.")
        self.load(_round_trip(states))

    def load(self, states: Mapping[str, Any]) -> list[str]:
        """Returns the names of those that keep a state and found none."""
        for name in self._by_name.keys() & states.keys():
            self._by_name[name].load_state_dict(states[name])
        missing = (name for name in self._by_name if name not in states)
        return [name for name in missing if _overrides(self._by_name[name], "state_dict")]


def restore(callbacks: list[Callback], checkpoint: Path) -> None:
    """Gives the caller's own objects the state that their copies on rank 0 reached."""
    if state := rank_state(checkpoint, 0):
        CallbackList(callbacks).load(state["callbacks"])


def _overrides(callback: Callback, method: str) -> bool:
    return getattr(getattr(callback, method), "__func__", None) is not getattr(Callback, method)


def _round_trip(value: Any) -> Any:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def _find_unsavable(value: Any, path: str) -> str | None:
    try:
        _round_trip(value)
        return None
    except Exception:
        children: Any = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list | tuple) else children:
        if problem := _find_unsavable(item, f"{path}[{key!r}]"):
            return problem
    kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    return f"{path} is a {kind}"
