"""The training loop that every simulated engine runs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

from zdoctor.estimation.device import Device, Tensor
from zdoctor.estimation.trace import Segment, Trace
from zdoctor.memory.dtypes import Dtypes
from zdoctor.memory.job import Job
from zdoctor.memory.optimizers import OPTIMIZERS
from zdoctor.model.estimate import GpuPhase

# The shape of a tensor that the optimizer updates, and the bytes of one of its elements.
Updated = tuple[tuple[int, ...], int]


class Engine(ABC):
    """Replays a trace for two optimizer steps. Subclasses add what they allocate around it."""

    def __init__(self, job: Job, dtypes: Dtypes, trace: Trace, device: Device) -> None:
        self.job, self.dtypes, self.trace, self.device = job, dtypes, trace, device
        self.parameters = trace.parameters
        self.trainable = [i for i, each in enumerate(self.parameters) if each.is_trainable]
        self.counts = [each.numel for each in self.parameters]
        self.stored = [each.bytes_in(dtypes.stored) for each in self.parameters]
        self.computed = [each.bytes_in(dtypes.computed) for each in self.parameters]
        self.is_first_step = self.is_first_batch = self.is_last_batch = True
        # The gradients that wait for the optimizer, by parameter or by unit.
        self.gradients: dict[int, Tensor] = {}
        self._states: set[int] = set()
        # A part of the model that the batch did not reach, such as an image encoder, trains too.
        reached = {segment.gradient for segment in trace.backward}
        missed = (Segment((), [], 0, 0, index) for index in self.trainable if index not in reached)
        self.backward_pass = [*trace.backward, *missed]

    @abstractmethod
    def load(self) -> None:
        """Put the model on the GPU and wrap it."""

    @abstractmethod
    def backward(self) -> None:
        """Replay the backward pass, and keep or reduce the gradients."""

    @abstractmethod
    def step(self) -> None:
        """Run the optimizer."""

    def forward(self, trace: Trace) -> None:
        for segment in trace.forward:
            self.device.replay(segment, trace.sizes)

    def save(self) -> None:  # noqa: B027 - most engines copy each tensor straight to the host
        """Write a checkpoint."""

    def run(self, evaluation: Trace | None) -> list[GpuPhase]:
        job, device = self.job, self.device
        self.load()
        device.allocate(self.trace.buffer_bytes)
        if job.has_reference_model:
            shards = job.shards if job.is_fsdp or job.stage == 3 else 1
            for size in () if job.offloads_parameters else self.stored:
                device.allocate(size // shards)
        phases = [device.end_phase("loading")]
        for name in ("first-step", "steady-step"):
            self._train_step()
            phases.append(device.end_phase(name))
            self.is_first_step = False
        device.moment = ""
        if evaluation:
            self.forward(evaluation)
            self.end_evaluation(evaluation)
            phases.append(device.end_phase("evaluation"))
        self.save()
        return [*phases, device.end_phase("saving")]

    def end_evaluation(self, trace: Trace) -> None:
        for segment in trace.backward:
            self.device.replay(segment, trace.sizes)

    def _train_step(self) -> None:
        # The second micro-batch of a step already has all that a later one does.
        batches = min(self.job.accumulation, 2)
        for batch in range(batches):
            self.is_first_batch, self.is_last_batch = batch == 0, batch == batches - 1
            self.device.moment = "the forward pass"
            self.forward(self.trace)
            if self.is_first_batch:
                self._zero_grad()
            self.device.moment = "the backward pass"
            self.backward()
        self.device.moment = "the optimizer step"
        self.step()
        # Lightning clears the gradients only after the next forward pass.
        if self.job.framework != "lightning" or self.job.stage is not None:
            self._zero_grad()

    def _zero_grad(self) -> None:
        self.device.free(*self.gradients.values())
        self.gradients.clear()

    def accumulate(self, key: int, gradient: Tensor) -> None:
        """Keep a gradient, or add it to the one that is there."""
        if self.gradients.setdefault(key, gradient) is not gradient:
            self.device.free(gradient)

    def update(self, tensors: Iterable[Updated], group: int = 0) -> None:
        """Step the optimizer on one group of tensors. The group's first step creates its state."""
        optimizer, sizes = OPTIMIZERS[self.job.optimizer], []
        for shape, element in tensors:
            sizes.append(math.prod(shape) * element)
            for size in () if group in self._states else optimizer.state_sizes(shape, element):
                self.device.allocate(size, "optimizer")
        self._states.add(group)
        largest = [max(sizes, default=0)]
        self.device.temporary(*sizes * optimizer.copies_of_all, *largest * optimizer.copies_of_one)

    def shard(self, size: int) -> int:
        return -(-size // self.job.shards)
