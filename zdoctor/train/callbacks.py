"""Calls the user's callbacks, and checks that their state can be saved in a checkpoint."""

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
    """A run's callbacks, each under the name that its state has in a checkpoint."""

    def __init__(self, callbacks: list[Callback]) -> None:
        # States are keyed by class name, not position, so that a resume may add or drop callbacks.
        self._by_name: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            name = type(callback).__name__
            if not isinstance(callback, Callback):
                raise UsageError(f"callbacks contains a {name}, which is not a zdoctor.Callback.")
            if _overrides(callback, "state_dict") and not _overrides(callback, "load_state_dict"):
                raise UsageError(
                    f"{name} overrides state_dict but not load_state_dict, so it cannot resume."
                )
            seen[name] += 1
            self._by_name[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self.has_step_hook = any(_overrides(callback, "on_step") for callback in callbacks)
        self.has_checkpoint_hook = any(_overrides(each, "on_checkpoint") for each in callbacks)

    @classmethod
    def from_config(cls, config: TrainConfig, code: UserCode) -> CallbackList:
        """Return the callbacks passed as objects, followed by those that the config names."""
        configured = [
            code.make("callbacks", path, arguments or {})
            for path, arguments in config.callbacks.items()
        ]
        return cls([*code.objects.get(CALLBACKS, ()), *configured])

    def call(self, hook: str, *arguments: object) -> None:
        for callback in self._by_name.values():
            getattr(callback, hook)(*arguments)

    def states(self) -> tuple[dict[str, Any], list[str]]:
        """Return the states that can be saved, and a message for each state that cannot."""
        states, problems = {}, []
        for name, callback in self._by_name.items():
            state = callback.state_dict()
            if problem := _find_unsavable(state, f"{name}.state_dict()"):
                problems.append(f"{problem}, but a checkpoint can hold only tensors and plain data")
            else:
                states[name] = state
        return states, problems

    def require_savable_states(self) -> None:
        """Save and reload each state once, so that a bad one fails before the first step."""
        states, problems = self.states()
        for problem in problems:
            raise UsageError(f"{problem}.")
        self.load(_round_trip(states))

    def load(self, states: Mapping[str, Any]) -> list[str]:
        """Load saved states, and return the names of the stateful callbacks that have none."""
        for name in self._by_name.keys() & states.keys():
            self._by_name[name].load_state_dict(states[name])
        missing = (name for name in self._by_name if name not in states)
        return [name for name in missing if _overrides(self._by_name[name], "state_dict")]


def restore(callbacks: list[Callback], checkpoint: Path) -> None:
    """Load the states that rank 0 saved into the caller's own callback objects."""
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
    """Describe the innermost part of `value` that cannot be saved and reloaded, if any."""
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
