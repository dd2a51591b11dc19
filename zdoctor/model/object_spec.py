"""Describes how to construct one of the user's objects again, without running their script."""

from __future__ import annotations

from typing import Any, NamedTuple


class Imported(NamedTuple):
    """A class or function of an installed package, by its dotted name."""

    name: str


class Defined(NamedTuple):
    """A class, function or lambda in the user's files. A script is never imported whole."""

    name: str
    file: str
    line: int
    is_in_script: bool
    is_top_level: bool


class Missing(NamedTuple):
    """A value that is only known at run time."""

    needs: str


class Call(NamedTuple):
    """A constructor call. Its arguments are plain data, these specs, or containers of them."""

    callee: Imported | Defined
    positional: list[Any]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        return self.callee.name.rpartition(".")[2]


class Parts(NamedTuple):
    """The objects that were passed to a Lightning or Transformers Trainer."""

    # The Trainer's class, and the framework class that it derives from.
    trainer: str
    base: str
    callbacks: list[Call | Missing]
    strategy: dict[str, Any]
    # The `weights_only` argument of `fit`.
    weights_only: bool | None = None
