"""Records the allocations of a pass, and where it needs each parameter."""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

from torch import Tensor

from zdoctor.estimation.allocator import rounded
from zdoctor.estimation.trace import Segment
from zdoctor.estimation.worker.dataless import DatalessMode, address, tensors_in
from zdoctor.model.errors import UsageError

MAX_TENSORS = 1_000_000


class Recorder(DatalessMode):
    """Collects the events of the operations that run under it into segments."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Indices start at 1, so that they have a sign.
        self.sizes = [0]
        self._parameters = {address(each): index for index, each in enumerate(parameters)}
        self._live: dict[int, tuple[int, Any]] = {}
        self._segments: list[Segment] = []
        self._events: list[int] = []

    def observe(self, inputs: list[int], result: Any) -> None:
        uses = tuple(self._parameters[each] for each in inputs if each in self._parameters)
        if uses:
            self._cut()
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            key = storage._cdata
            if key not in self._live and key not in inputs and (size := storage.nbytes()):
                index = len(self.sizes)
                self.sizes.append(rounded(size))
                self._events.append(index)
                self._live[key] = index, weakref.ref(storage, functools.partial(self._free, key))
        if uses:
            self._cut(uses)
        if len(self.sizes) > MAX_TENSORS:
            raise UsageError(
                f"one pass of the model makes over {MAX_TENSORS:,} tensors, which is the limit. "
                "A model that loops over its tokens does so; try a shorter --sequence-length."
            )

    def take_gradient(self, index: int, parameter: Tensor) -> None:
        """Free a parameter's finished gradient, and end the segment there."""
        parameter.grad = None
        self._cut(gradient=index)

    def free_all(self) -> None:
        for key in [*self._live]:
            self._free(key)

    def end_pass(self) -> list[Segment]:
        self._cut()
        segments, self._segments = self._segments, []
        return segments

    def _free(self, key: int, _: object = None) -> None:
        self._events.append(-self._live.pop(key)[0])

    def _cut(self, uses: tuple[int, ...] = (), gradient: int | None = None) -> None:
        events, self._events = self._events, []
        if events or uses or gradient is not None:
            changes = (self.sizes[each] if each > 0 else -self.sizes[-each] for each in events)
            totals = [0, *itertools.accumulate(changes)]
            self._segments.append(Segment(uses, events, max(totals), totals[-1], gradient))
