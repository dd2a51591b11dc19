"""The base class of the readers for live Lightning and Transformers Trainers."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any

from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.live.convert import LiveConverter
from zdoctor.frontends.live.locations import Locator, defined_at, is_user_file
from zdoctor.frontends.program import Program
from zdoctor.frontends.stubs import PackageStubs
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.objects import Instance
from zdoctor.model.pickle_check import SaveAttempt
from zdoctor.model.setup import Setup, Unpicklable
from zdoctor.model.values import Known, Location, Unknown, Value
from zdoctor.parsers.files import display_path
from zdoctor.parsers.tree import Node

_MAX_REPORTED_PER_PART = 5
# Unless it is given a seed, torch draws one of 64 bits.
_CHOSEN_SEEDS = 2**32


class LiveReader:
    """Holds the interpreter, stubs and converter with which one live Trainer is read."""

    def __init__(self, at: Location, start: LaunchContext, workspace: Workspace) -> None:
        self.at, self.program = at, Program(at.path, start, workspace)
        self.stubs = PackageStubs(self.program)
        self.converter = LiveConverter(self.program, Locator(at, workspace.files))
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        for path in (at.path, *([display_path(main)] if main and is_user_file(main) else [])):
            if os.path.isfile(path):
                self.converter.sources.register_script(path)
        if sys.modules["torch"].initial_seed() < _CHOSEN_SEEDS:
            self.program.record("seed", "seed", None, by_rank=False)

    def model(self, model: Any, is_wrapped: bool) -> Node:
        """Return the interpreter value of a live model, noting if its parameters are all fp16."""
        node = self.converter.node(model)
        kinds = {str(each.dtype) for each in model.parameters() if each.requires_grad}
        if kinds == {"torch.float16"} and not is_wrapped:
            self.converter.replay_call(node, "half")
        return node

    def finish(self, setup: Setup, model: Any) -> None:
        """Detect repeated blocks inside third-party layers, and list the files that were read."""
        lists = (m for m in model.modules() if type(m).__name__ in ("ModuleList", "Sequential"))
        blocks = ([layer for layer in each if next(layer.children(), None)] for each in lists)
        if any(len(each) > 2 for each in blocks):
            setup.model_has_blocks = Known(True, self.at)
        kinds = self.program.workspace.kinds
        kinds.update(
            dict.fromkeys([self.at.path, *self.program.interpreter.importer.modules], "python")
        )

    def unpicklables(self, attempts: Iterable[SaveAttempt]) -> list[Value[Unpicklable]]:
        """Convert the results of test saves to the form that a Setup stores."""
        found: list[Value[Unpicklable]] = []
        for save_attempt in attempts:
            if save_attempt.needs:
                found.append(Unknown(save_attempt.needs))
            method = save_attempt.holder.rpartition(".")[2].removesuffix("()")
            held_at = defined_at(getattr(type(save_attempt.owner), method, None))
            for each in save_attempt.unsavable[:_MAX_REPORTED_PER_PART]:
                made_at = defined_at(each.value)
                locations = made_at, held_at, self.at
                found.append(
                    Known(
                        Unpicklable(
                            save_attempt.holder,
                            each.path,
                            each.what,
                            *locations,
                            each.problem,
                            each.fix,
                        )
                    )
                )
        return found

    def update_from_save_attempts(self, setup: Setup, attempts: list[SaveAttempt]) -> None:
        """Replace the static analysis of the checkpoint with the results of real test saves.

        A value that static analysis found in a part that saved cleanly is kept, because a later
        hook may still add it.
        """
        failed_holders = {each.holder for each in attempts if each.unsavable}
        if any(each.holder == "the checkpoint" for each in attempts):
            setup.callback_state, setup.module_state, setup.saved_modules = [], [], []
        for state, is_always_saved in ((setup.callback_state, False), (setup.module_state, True)):
            state[:] = [
                e for e in state if isinstance(e, Known) and e.value.holder not in failed_holders
            ]
            state += self.unpicklables(t for t in attempts if t.is_always_saved == is_always_saved)


def as_instance(node: Node) -> Instance:
    assert isinstance(node, Instance)
    return node
