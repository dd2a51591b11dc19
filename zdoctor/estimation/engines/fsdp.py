"""FSDP1 and FSDP2, which gather a unit's parameters for its passes and shard its gradients."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections import defaultdict

from zdoctor.estimation.device import Device, Tensor
from zdoctor.estimation.engines import units
from zdoctor.estimation.engines.base import Engine, Updated
from zdoctor.estimation.engines.units import ROOT
from zdoctor.estimation.trace import Trace
from zdoctor.memory.dtypes import Dtypes
from zdoctor.memory.job import FULL, Job


class Fsdp(Engine):
    """The order of gathers and reductions, which both versions share."""

    def __init__(self, job: Job, dtypes: Dtypes, trace: Trace, device: Device) -> None:
        super().__init__(job, dtypes, trace, device)
        self.units = units.split(trace, job)
        # The parameters that each unit shards, and those that stay whole on every GPU.
        self.members: dict[int, list[int]] = defaultdict(list)
        self._whole: list[int] = []
        is_shardable = not job.quantization or job.quantization.is_shardable
        for index, unit in enumerate(self.units.of_parameter):
            stays = self.parameters[index].quantized_bytes and not is_shardable
            (self._whole if stays else self.members[unit]).append(index)
        self.gathered: dict[int, list[Tensor]] = {}
        # The gradients that are not yet reduced, by unit and parameter.
        self.unreduced: dict[int, dict[int, Tensor]] = defaultdict(dict)
        self.reduce_bytes = dtypes.computed.trainable if job.fsdp.reduces_half else FULL
        self._forward = units.visits(trace.forward, self.units)
        self._backward = units.visits(self.backward_pass, self.units)

    @abstractmethod
    def gather(self, unit: int, is_forward: bool) -> None:
        """Make the unit's whole parameters available, if they are not."""

    @abstractmethod
    def prefetch(self, unit: int) -> None:
        """Start to gather the unit that the backward pass needs next."""

    @abstractmethod
    def reduce(self, unit: int, syncs: bool) -> None:
        """Reshard the unit after its backward pass, and reduce its gradients if `syncs`."""

    @abstractmethod
    def end_pass(self) -> None:
        """Free the buffers that are held to overlap communication."""

    def reshard(self, unit: int) -> None:
        self.device.free(*self.gathered.pop(unit, ()))

    def total(self, sizes: list[int], unit: int) -> int:
        return sum(sizes[index] for index in self.members[unit])

    def trainable_count(self, unit: int) -> int:
        return sum(self.counts[i] for i in self.members[unit] if self.parameters[i].is_trainable)

    def load(self) -> None:
        job, device = self.job, self.device
        for index in self._whole:
            device.allocate(self.stored[index], "parameters")
        loaded = [each.bytes_in(self.dtypes.loaded) for each in self.parameters]

        def put_on_gpu(unit: int) -> list[Tensor]:
            return [device.allocate(loaded[index], "parameters") for index in self.members[unit]]

        order = sorted(self.members, key=lambda unit: unit == ROOT)
        placed = {unit: put_on_gpu(unit) for unit in order} if job.loads == "gpu" else {}
        for unit in order:
            self.load_unit(unit, placed.get(unit) or put_on_gpu(unit))

    @abstractmethod
    def load_unit(self, unit: int, whole: list[Tensor]) -> None:
        """Replace the unit's whole parameters by their shards."""

    def forward(self, trace: Trace) -> None:
        is_training = trace is self.trace
        reshards = self.job.fsdp.reshards and self.job.shards > 1
        for segment, entered, left in (
            self._forward if is_training else units.visits(trace.forward, self.units)
        ):
            for unit in entered:
                self.gather(unit, is_forward=True)
            self.device.replay(segment, trace.sizes)
            for unit in left:
                if reshards and unit not in self.units.kept:
                    self.reshard(unit)
        self.end_pass()

    def end_evaluation(self, trace: Trace) -> None:
        super().end_evaluation(trace)
        for unit in [*self.gathered]:
            self.reshard(unit)

    def backward(self) -> None:
        syncs = self.is_last_batch or self.job.fsdp.reduces_each_batch
        order = [unit for visit in self._backward for unit in visit.entered]
        following = dict(itertools.pairwise(order))
        for segment, entered, left in self._backward:
            for unit in entered:
                self.gather(unit, is_forward=False)
                if unit in following:
                    self.prefetch(following[unit])
            self.device.replay(segment, self.trace.sizes)
            if (index := segment.gradient) is not None:
                waiting = self.unreduced[self.units.of_parameter[index]]
                if index not in waiting:
                    waiting[index] = self.device.allocate(self.computed[index], "gradients")
            for unit in left:
                self.reduce(unit, syncs)
        # The backward pass does not reach a frozen embedding.
        for unit in [*self.gathered]:
            self.reshard(unit)
        self.end_pass()

    def keep_shard(self, unit: int, count: int) -> None:
        """Receive the reduced gradient of this rank's shard, in the dtype of the shard."""
        device, element = self.device, self.dtypes.stored.trainable
        shard = device.allocate(self.shard(count) * self.reduce_bytes, "gradients", "reduce")
        if element != self.reduce_bytes:
            cast = device.allocate(self.shard(count) * element, "gradients", "reduce")
            device.free(shard)
            shard = cast
        if self.job.offloads_parameters:
            device.free(shard)
        else:
            self.accumulate(unit, shard)

    def step(self) -> None:
        if not self.job.offloads_parameters:
            self.update(map(self._local_shape, self.trainable))

    def _local_shape(self, index: int) -> Updated:
        rows, *rest = self.parameters[index].shape or (1,)
        is_flat = self.job.strategy == "fsdp1"
        shape = (self.shard(self.counts[index]),) if is_flat else (self.shard(rows), *rest)
        return shape, self.dtypes.stored.trainable


class Fsdp1(Fsdp):
    """`FullyShardedDataParallel`, which joins a unit's parameters into one flat tensor."""

    _in_flight: Tensor | None = None

    def load_unit(self, unit: int, whole: list[Tensor]) -> None:
        flat = self.device.allocate(sum(each.size for each in whole), "parameters")
        self.device.free(*whole)
        if self.job.shards == 1:
            self.device.free(flat)
        if not self.job.offloads_parameters:
            self.device.allocate(self.shard(self.total(self.stored, unit)), "parameters")
        if self.job.shards > 1:
            self.device.free(flat)

    def gather(self, unit: int, is_forward: bool) -> None:
        size = self.total(self.computed, unit)
        is_copied = size != self.total(self.stored, unit) or self.job.offloads_parameters
        if unit not in self.gathered and (is_copied or self.job.shards > 1):
            sent = self.device.allocate(self.shard(size) * is_copied, stream="cast")
            self.gathered[unit] = [sent]
            if self.job.shards > 1:
                self.gathered[unit] = [self.device.allocate(size, stream="gather")]
                self.device.free(sent)

    def prefetch(self, unit: int) -> None:
        self.gather(unit, is_forward=False)

    def reshard(self, unit: int) -> None:
        # The host runs ahead of the GPU, and `limit_all_gathers` lets it do so by one unit.
        for flat in self.gathered.pop(unit, ()):
            self.device.free(self._in_flight)
            self._in_flight = self.device.free_late(flat)

    def reduce(self, unit: int, syncs: bool) -> None:
        device, count = self.device, self.trainable_count(unit)
        if not count:
            self.reshard(unit)
            return
        # The flat tensor has a gradient for its frozen parameters too.
        count = self.total(self.counts, unit)
        waiting = self.unreduced.pop(unit, {})
        # The gradients of the views are joined, and added to those of an earlier micro-batch.
        flat = device.allocate(count * self.dtypes.computed.trainable, "gradients")
        if earlier := waiting.pop(-1, None):
            device.free(flat)
        device.free(*waiting.values())
        self.reshard(unit)
        flat = earlier or flat
        if not syncs:
            self.unreduced[unit][-1] = flat
        elif self.job.shards == 1 and self.dtypes.computed == self.dtypes.stored:
            self.accumulate(unit, flat)
        else:
            is_cast = self.reduce_bytes != self.dtypes.computed.trainable
            cast = device.allocate(count * self.reduce_bytes * is_cast, stream="reduce")
            self.keep_shard(unit, count)
            device.free(flat, cast)

    def end_pass(self) -> None:
        self.device.free(self._in_flight)
        self._in_flight = None

    def save(self) -> None:
        sizes = {unit: self.total(self.stored, unit) for unit in self.members}
        root, block = sizes.pop(ROOT, 0), max(sizes.values(), default=0)
        # Every kind of state dict gathers one unit at a time, and a full one clones it.
        copies = [self.device.allocate(sum(self.stored) * self.job.fsdp.gathers_on_gpu)]
        for size in (block, root) if self.job.shards > 1 else ():
            self.device.temporary(size)
        self.device.free(*copies)


class Fsdp2(Fsdp):
    """`fully_shard`, which gathers into one buffer and copies each parameter out of it."""

    def __init__(self, job: Job, dtypes: Dtypes, trace: Trace, device: Device) -> None:
        super().__init__(job, dtypes, trace, device)
        self._prefetched: dict[int, Tensor] = {}
        # The last gather's or reduction's buffer, which lives until the next has started.
        self._held: Tensor | None = None

    def load_unit(self, unit: int, whole: list[Tensor]) -> None:
        for index, tensor in zip(self.members[unit], whole, strict=True):
            if not self.job.offloads_parameters:
                self.device.allocate(self.shard(self.stored[index]), "parameters")
            self.device.free(tensor)

    def prefetch(self, unit: int) -> None:
        if unit not in self.gathered and unit not in self._prefetched and self.job.shards > 1:
            size = self.total(self.computed, unit)
            is_copied = size != self.total(self.stored, unit) or self.job.offloads_parameters
            sent = self.device.allocate(self.shard(size) * is_copied, stream="gather")
            self._prefetched[unit] = self.device.allocate(size, stream="gather")
            self.device.free(sent)

    def gather(self, unit: int, is_forward: bool) -> None:
        if unit in self.gathered:
            return
        self.prefetch(unit)
        buffer = self._prefetched.pop(unit, None)
        if is_forward:
            self.end_pass()
        self.gathered[unit] = [self.device.allocate(self.computed[i]) for i in self.members[unit]]
        if is_forward:
            self._held = buffer
        else:
            self.device.free(buffer)

    def reduce(self, unit: int, syncs: bool) -> None:
        self.reshard(unit)
        waiting = self.unreduced[unit]
        if not syncs:
            for index, gradient in waiting.items():
                if (size := self.counts[index] * self.reduce_bytes) > gradient.size:
                    waiting[index] = self.device.allocate(size, "gradients")
                    self.device.free(gradient)
            return
        self.end_pass()
        if count := self.trainable_count(unit):
            self._held = self.device.allocate(count * self.reduce_bytes)
            self.device.free(*self.unreduced.pop(unit).values())
            self.keep_shard(unit, count)

    def end_pass(self) -> None:
        self.device.free(self._held)
        self._held = None

    def save(self) -> None:
        # A full state dict gathers one parameter at a time.
        if self.job.fsdp.gathers_checkpoint and self.job.shards > 1:
            self.device.temporary(
                *self.stored if self.job.fsdp.gathers_on_gpu else [max(self.stored)]
            )
