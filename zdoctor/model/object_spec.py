"""How to make one of the user's objects anew, without running the program that made it."""

from __future__ import annotations

from typing import Any, NamedTuple


class Imported(NamedTuple):
    name: str


class Defined(NamedTuple):
    """A class, function or lambda in the user's files. A script must not be imported."""

    name: str
    file: str
    line: int
    is_in_script: bool
    is_top_level: bool


class Missing(NamedTuple):
    needs: str


class Call(NamedTuple):
    """Each argument is plain data or a recipe, or a list, tuple or dictionary of them."""

    callee: Imported | Defined
    positional: list[Any]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        return self.callee.name.rpartition(".")[2]


class Parts(NamedTuple):
    """What a Lightning or Transformers trainer was given as objects."""

    # The trainer's own class, and the library's that it derives from.
    trainer: str
    base: str
    callbacks: list[Call | Missing]
    strategy: dict[str, Any]
    # What `fit` is told about loading checkpoints.
    weights_only: bool | None = None
