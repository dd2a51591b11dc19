"""ZeRO-1 and ZeRO-2, which give each rank a slice of one flat tensor of all that trains."""

from __future__ import annotations

import bisect
import itertools

from zdoctor.estimation.device import Device, Tensor
from zdoctor.estimation.engines.base import Engine
from zdoctor.estimation.trace import Trace
from zdoctor.memory.dtypes import Dtypes
from zdoctor.memory.job import FULL, Job

# DeepSpeed takes each gradient's norm from an fp64 copy of it.
NORM_BYTES = 8


class Zero12(Engine):
    """Simulates the rank whose slice touches the most parameters."""

    def __init__(self, job: Job, dtypes: Dtypes, trace: Trace, device: Device) -> None:
        super().__init__(job, dtypes, trace, device)
        counts = [self.counts[index] for index in self.trainable]
        self._element, self._slice = dtypes.stored.trainable, self.shard(sum(counts))
        self._largest = max(counts)
        # A rank keeps the whole gradient of every parameter that reaches into its slice.
        ends = [0, *itertools.accumulate(counts)]
        self._touched = max(
            ends[min(bisect.bisect_left(ends, start + self._slice), len(counts))]
            - ends[bisect.bisect_right(ends, start) - 1]
            for start in range(0, ends[-1], self._slice)
        )
        self._capacity = job.zero.reduce_bucket_size or 0
        self._buckets: list[Tensor] = []
        self._filled = 0
        # A gradient that is too large for the bucket, and this micro-batch's reduced gradients.
        self._oversized: Tensor | None = None
        self._reduced: Tensor | None = None

    def load(self) -> None:
        device = self.device
        whole = [device.allocate(size, "parameters") for size in self.stored]
        # It flattens the parameters by way of the host if the GPU has no room for them twice.
        device.free(*(whole[index] for index in self.trainable))
        device.empty_cache()
        device.allocate(sum(self.stored[index] for index in self.trainable), "parameters")
        device.empty_cache()
        clone = device.allocate(self._slice * self._element)
        if self.job.offloads_optimizer:
            device.free(clone)
            device.allocate(self._largest * self._element)
        else:
            device.allocate(self._slice * FULL, "optimizer")
            device.free(clone)
            device.temporary(self._slice * FULL)

    def backward(self) -> None:
        job = self.job
        reduces = job.stage == 2 or self.is_last_batch
        is_eager = job.stage == 2 or (job.zero.overlap_comm and reduces)
        for segment in self.backward_pass:
            self.device.replay(segment, self.trace.sizes)
            if (index := segment.gradient) is not None:
                self.accumulate(index, self.device.allocate(self.stored[index], "gradients"))
                for _ in range(len(self._buckets), 1 + job.zero.overlap_comm):
                    self._buckets.append(self.device.allocate(self._capacity * self._element))
                if is_eager:
                    self._add_to_bucket(index)
        if reduces:
            for index in () if is_eager else self.trainable:
                self._add_to_bucket(index)
            self._reduce()
            self.device.free(*self._buckets)
            self._buckets.clear()
            if self._reduced:
                self.accumulate(-1, self._reduced)
            self._reduced = None

    def _add_to_bucket(self, index: int) -> None:
        count = self.counts[index]
        if self._filled + count > self._capacity:
            self._reduce()
        self._filled += count
        if count > self._capacity:
            self._oversized = self.gradients.pop(index)
        else:
            self.device.free(self.gradients.pop(index))

    def _reduce(self) -> None:
        if not self._filled:
            return
        device, stream = self.device, "reduce" if self.job.zero.overlap_comm else "compute"
        # The pieces for the ranks are joined for one all-reduce. A single piece is not copied.
        if self.job.gpus > 1 and (not self._oversized or self._filled > self._slice):
            device.temporary(self._filled * self._element, stream=stream)
        if not self.job.offloads_optimizer:
            size = self._touched * self._element
            self._reduced = self._reduced or device.allocate(size, "gradients", stream)
        elif self.is_last_batch:
            largest = min(self._largest, self._filled, self._slice)
            device.temporary(largest * NORM_BYTES, stream=stream)
        device.free(self._oversized)
        self._filled, self._oversized = 0, None

    def step(self) -> None:
        if self.job.offloads_optimizer:
            return
        device = self.device
        device.temporary(min(self._largest, self._slice) * NORM_BYTES)
        flat = device.allocate(self._slice * self._element, "gradients")
        if self._element < FULL:
            half, flat = flat, device.allocate(self._slice * FULL, "gradients")
            device.free(half)
        device.free(self.gradients.pop(-1))
        self.update([((self._slice,), FULL)])
        device.free(flat)
