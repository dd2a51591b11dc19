"""Tracks changes to `requires_grad`."""

from __future__ import annotations

from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import modules
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.frontends.torch.model_tags import Parameters, taints
from zdoctor.interpreter.python.objects import Arguments, PackageStub, root_of
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node, Scalar


class FreezingStub(PackageStub):
    """Records parameters that are frozen selectively, or unfrozen after the model is wrapped."""

    def __init__(self, program: Program, loop: LoopStub) -> None:
        self._program, self._loop = program, loop

    def assigned(self, owner: Node, name: str, value: Node, at: Location) -> None:
        if name == "requires_grad":
            self._set(owner, value, at)

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if name == "requires_grad_":
            self._set(owner, arguments.node("requires_grad", 0) or Scalar(True), arguments.at)
        return None

    def _set(self, owner: Node, value: Node, at: Location | None) -> None:
        context = self._program.interpreter.context
        holders = (
            [owner] if modules.is_module(owner) else [m.owner for m in taints(Parameters, owner)]
        )
        if truth(value) is not True:
            self._loop.forward.frozen += holders or [root_of(owner)]
        # True under a condition inside the loop over the parameters, such as a test of the name.
        is_selective = any(
            context.loops and guard.depth == len(context.loops) for guard in context.guards
        )
        if holders and holders[0] is not owner and (truth(value) is None or is_selective):
            self._program.record("call", "freeze-some", at)
        for wrap in self._loop.wraps if truth(value) else ():
            is_latest = self._loop.wrap_of(wrap.inner) is wrap
            if is_latest and any(
                part in wrap.frozen for holder in holders for part in modules.parts(holder)
            ):
                self._program.record("call", "unfreeze", at, [wrap.setup])
