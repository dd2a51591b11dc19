"""The engines that shard nothing: DDP, which on one GPU is plain torch, and ZeRO-0."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from zdoctor.estimation.device import Tensor
from zdoctor.estimation.engines.base import Engine
from zdoctor.memory.job import FULL

_DDP_BUCKET_BYTES = 25 << 20
_DEEPSPEED_BUCKET_ELEMENTS = 500_000_000


def buckets(sizes: Iterable[int], limit: int) -> Iterator[int]:
    """Yield the sums of consecutive sizes, each of which ends once it reaches `limit`."""
    total = 0
    for size in sizes:
        if (total := total + size) >= limit:
            yield total
            total = 0
    if total:
        yield total


class Replicated(Engine):
    """A whole model with whole gradients on every GPU."""

    def load(self) -> None:
        for size in self.stored:
            self.device.allocate(size, "parameters")

    def backward(self) -> None:
        for segment in self.backward_pass:
            self.device.replay(segment, self.trace.sizes)
            if (index := segment.gradient) is not None:
                self.keep_gradient(index)

    def keep_gradient(self, index: int) -> None:
        self.accumulate(index, self.device.allocate(self.stored[index], "gradients"))

    def step(self) -> None:
        element = self.dtypes.stored.trainable
        self.update((self.parameters[index].shape, element) for index in self.trainable)


class Ddp(Replicated):
    """DDP copies the gradients into buckets, which it keeps, unless they are views of those."""

    _first_bucket: Tensor | None = None

    def load(self) -> None:
        super().load()
        if self.job.gpus > 1:
            # The first step has one bucket, since the order of the gradients is not yet known.
            size = sum(self.stored[index] for index in self.trainable)
            self._first_bucket = self.device.allocate(size, self._bucket_part)

    @property
    def _bucket_part(self) -> str:
        return "gradients" if self.job.ddp_shares_buckets else "other"

    def keep_gradient(self, index: int) -> None:
        # Under `no_sync`, a gradient is not moved to its bucket.
        if self.job.gpus > 1 and self.job.ddp_shares_buckets and self.is_last_batch:
            self.device.free(self.gradients.pop(index, None))
        else:
            super().keep_gradient(index)

    def step(self) -> None:
        super().step()
        if self.is_first_step and self._first_bucket:
            self.device.free(self._first_bucket)
            sizes = (self.stored[index] for index in reversed(self.trainable))
            for size in buckets(sizes, _DDP_BUCKET_BYTES):
                self.device.allocate(size, self._bucket_part)


class Zero0(Replicated):
    """DeepSpeed without ZeRO, which in half precision steps on an fp32 copy of everything."""

    def load(self) -> None:
        super().load()
        if self.dtypes.stored.trainable < FULL:
            for index in self.trainable:
                self.device.allocate(FULL * self.counts[index], "optimizer")
            # It takes one step as it starts, which creates the state.
            self._step_in_fp32()

    def step(self) -> None:
        element = self.dtypes.stored.trainable
        counts = (self.counts[index] for index in self.trainable)
        self.device.temporary(element * max(buckets(counts, _DEEPSPEED_BUCKET_ELEMENTS)))
        if element < FULL:
            self._step_in_fp32()
        else:
            super().step()

    def _step_in_fp32(self) -> None:
        copies = [self.device.allocate(FULL * self.counts[i], "gradients") for i in self.trainable]
        self.update((self.parameters[index].shape, FULL) for index in self.trainable)
        self.device.free(*copies)
