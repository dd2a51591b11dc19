"""ZeRO-3, which shards each parameter and gathers it for the module that uses it."""

from __future__ import annotations

import itertools
import math

from zdoctor.estimation.device import Device, Tensor
from zdoctor.estimation.engines.base import Engine
from zdoctor.estimation.engines.replicated import buckets
from zdoctor.estimation.engines.zero12 import NORM_BYTES
from zdoctor.estimation.trace import Segment, Trace
from zdoctor.memory.dtypes import Dtypes
from zdoctor.memory.job import FULL, Job

# Modules without parameters prefetch too, and about every other module is one.
_PREFETCHES_PER_USE = 2


class _Coordinator:
    """Gathers and releases parameters along a known order of uses, as DeepSpeed's does."""

    def __init__(self, engine: Zero3, segments: list[Segment], persistent: set[int]) -> None:
        self._engine, self._device, self._zero = engine, engine.device, engine.job.zero
        self._persistent = persistent
        self._order = [index for segment in segments for index in segment.uses]
        before = [0, *itertools.accumulate(engine.counts[index] for index in self._order)]
        # The position of each use's next use of the same parameter, and the elements in between.
        self._next: list[tuple[float, float]] = []
        later: dict[int, int] = {}
        for position, index in reversed([*enumerate(self._order)]):
            after, later[index] = later.get(index), position
            far = math.inf, math.inf
            self._next.append((after, before[after] - before[position + 1]) if after else far)
        self._next.reverse()
        self._whole: dict[int, Tensor | None] = {}
        # The buffer of each gather of several parameters that has not been waited for.
        self._in_flight: dict[int, tuple[Tensor, list[int]]] = {}
        self._position = self._queued = self._live = 0
        self._looks_ahead = False

    def restart(self, looks_ahead: bool) -> None:
        """Begin a pass. DeepSpeed knows the order only from its second step on."""
        self._position = self._queued = 0
        self._looks_ahead = looks_ahead

    def replay(self, segment: Segment, sizes: list[int]) -> None:
        if not segment.uses:
            self._device.replay(segment, sizes)
            return
        self._start(segment.uses)
        for index in segment.uses:
            self._wait(index)
        first, self._position = self._position, self._position + len(segment.uses)
        self._queued = max(self._queued, self._position)
        for _ in range(_PREFETCHES_PER_USE * self._looks_ahead):
            self._prefetch()
        self._device.replay(segment, sizes)
        for index, (after, distance) in zip(
            segment.uses, self._next[first : self._position], strict=True
        ):
            is_needed = after < self._queued or distance < self._zero.stage3_max_reuse_distance
            if index in self._whole and not (is_needed and self._looks_ahead):
                self._device.free(self._whole.pop(index))
                self._live -= self._engine.counts[index]

    def _is_missing(self, index: int) -> bool:
        return index not in self._whole and index not in self._persistent

    def _prefetch(self) -> None:
        room = self._zero.stage3_max_live_parameters - self._live
        budget, chosen = min(room, self._zero.stage3_prefetch_bucket_size or 0), []
        while budget > 0 and self._queued < len(self._order):
            index = self._order[self._queued]
            self._queued += 1
            if self._is_missing(index) and index not in chosen:
                chosen.append(index)
                budget -= self._engine.counts[index]
        self._start(tuple(chosen))

    def _start(self, indices: tuple[int, ...]) -> None:
        if not (missing := [*filter(self._is_missing, dict.fromkeys(indices))]):
            return
        self._live += sum(self._engine.counts[index] for index in missing)
        buffer = self._device.allocate(
            sum(self._engine.stored[i] for i in missing), stream="gather"
        )
        for index in missing:
            self._whole[index] = buffer if len(missing) == 1 else None
            if len(missing) > 1:
                self._in_flight[index] = buffer, missing

    def _wait(self, index: int) -> None:
        if index in self._in_flight:
            buffer, together = self._in_flight[index]
            for each in together:
                del self._in_flight[each]
                self._whole[each] = self._device.allocate(
                    self._engine.stored[each], stream="gather"
                )
            self._device.free(buffer)


class Zero3(Engine):
    """Keeps flat buffers of the shards, of their gradients and of their fp32 copies."""

    def __init__(self, job: Job, dtypes: Dtypes, trace: Trace, device: Device) -> None:
        super().__init__(job, dtypes, trace, device)
        self._element, self._capacity = dtypes.stored.trainable, job.zero.reduce_bucket_size or 0
        self._shards = [self.shard(self.counts[index]) for index in self.trainable]
        self._groups = [*buckets(self._shards, job.zero.sub_group_size)]
        threshold = job.zero.stage3_param_persistence_threshold or 0
        self._persistent = {i for i, count in enumerate(self.counts) if count <= threshold}
        # A module's parameters are gathered for its backward pass even if that does not read them.
        read = {index for segment in self.backward_pass for index in segment.uses}
        self.backward_pass = [
            each
            if each.gradient in read or each.gradient is None
            else each._replace(uses=(each.gradient,))
            for each in self.backward_pass
        ]
        self._training = _Coordinator(self, trace.forward + self.backward_pass, self._persistent)
        self._in_bucket: list[int] = []
        self._filled = 0
        self._oversized: Tensor | None = None

    def load(self) -> None:
        job, device = self.job, self.device
        is_on_gpu = not job.offloads_parameters
        # Without `zero.Init`, the engine first moves the whole model to the GPU.
        whole = [
            device.allocate(size * (job.loads != "sharded"), "parameters") for size in self.stored
        ]
        shards = []
        for size, tensor in zip(self.stored, whole, strict=True):
            tensor = tensor if tensor.size else device.allocate(size, "parameters")
            shards.append(device.allocate(self.shard(size) * is_on_gpu, "parameters"))
            device.free(tensor)
        # The shards that train are moved to one buffer, by way of the host.
        device.free(*(shards[index] for index in self.trainable))
        device.empty_cache()
        device.allocate(sum(self._shards) * self._element * is_on_gpu, "parameters")
        if not job.offloads_optimizer:
            for count in self._groups if self._element < FULL or not is_on_gpu else ():
                converted = device.allocate(count * FULL)
                device.allocate(count * FULL, "optimizer")
                device.free(converted)
            device.temporary(max(self._groups) * FULL)
            device.allocate(sum(self._shards) * self._element, "gradients")
        device.allocate(self._capacity * self.dtypes.stored.frozen)
        if self._element > self.dtypes.stored.frozen:
            device.allocate(min(self._capacity, sum(self._shards) * job.gpus) * self._element)
        device.allocate(sum(self.stored[index] for index in self._persistent))
        if (group := job.zero.zero_hpz_partition_size) > 1:
            device.allocate(sum(self.stored) // group)

    def forward(self, trace: Trace) -> None:
        is_training = trace is self.trace
        coordinator = (
            self._training if is_training else _Coordinator(self, trace.forward, self._persistent)
        )
        coordinator.restart(not (self.is_first_step and self.is_first_batch))
        for segment in trace.forward:
            coordinator.replay(segment, trace.sizes)

    def backward(self) -> None:
        for segment in self.backward_pass:
            self._training.replay(segment, self.trace.sizes)
            if (index := segment.gradient) is None:
                continue
            gradient = self.device.allocate(self.stored[index], "gradients")
            if self._filled + self.counts[index] > self._capacity:
                self._reduce()
            self._filled += self.counts[index]
            self._in_bucket.append(index)
            if self._filled > self._capacity:
                self._oversized = gradient
            else:
                self.device.free(gradient)
        self._reduce()

    def _reduce(self) -> None:
        # The gradients are put in the order of the ranks. A single one already is.
        is_copied = len(self._in_bucket) > 1 or self._filled % self.job.gpus
        copy = self.device.allocate(self._filled * self._element * bool(is_copied), stream="reduce")
        if self.job.offloads_optimizer and self._in_bucket:
            largest = self.shard(max(self.counts[index] for index in self._in_bucket))
            self.device.temporary(largest * self._element, largest * FULL, stream="reduce")
        self.device.free(copy, self._oversized)
        self._in_bucket, self._filled, self._oversized = [], 0, None

    def step(self) -> None:
        if self.job.offloads_optimizer:
            return
        device = self.device
        device.temporary(max(self._shards) * NORM_BYTES)
        for group, count in enumerate(self._groups):
            flat = device.allocate(count * self._element, "gradients")
            if self._element < FULL:
                half, flat = flat, device.allocate(count * FULL, "gradients")
                device.free(half)
            self.update([((count,), FULL)], group)
            device.free(flat)

    def save(self) -> None:
        if self.job.zero.stage3_gather_16bit_weights_on_model_save:
            self.device.temporary(max(self.stored))
