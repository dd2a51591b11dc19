"""What the worker is asked, and what it answers."""

from __future__ import annotations

import math
from typing import NamedTuple

from zdoctor.memory.dtypes import Sizes
from zdoctor.memory.job import Adapter, Checkpointing, Model, Quantization
from zdoctor.memory.shape import Shape


class ModelFacts(NamedTuple):
    """What a model's config or factory says before anything is run."""

    class_name: str
    # The bytes of one weight in the model's files.
    saved_bytes: int
    hidden_size: int
    # What a sample's length counts, such as "tokens". Empty if its shape is fixed.
    length_unit: str
    # The samples in a factory's batch.
    batch_size: int | None = None
    # The method and the bits of a checkpoint that is saved quantized.
    quantization: tuple[str, int] | None = None
    is_encoder_decoder: bool = False
    # Whether it takes images or audio beside the text.
    is_multimodal: bool = False
    has_experts: bool = False
    has_grouped_queries: bool = False
    # Its sizes, if it is a decoder that the formulas know.
    shape: Shape | None = None


class Build(NamedTuple):
    """A model, in the dtypes of its forward pass."""

    model: Model
    sizes: Sizes
    adapter: Adapter | None
    quantization: Quantization | None
    attention: str
    # Whether a frozen linear layer keeps its input too, as the one of `zero.Init` does.
    keeps_linear_inputs: bool


class Run(NamedTuple):
    """One pass over one micro-batch."""

    build: Build
    batch: int
    sequence_length: int | None
    target_length: int | None
    autocasts: bool
    fuses_loss: bool
    # Whether the outputs are converted to fp32, as Accelerate does under autocast.
    upcasts_outputs: bool
    trains: bool = False
    checkpointing: Checkpointing = "off"
    keeps_outputs: bool = False


class Parameter(NamedTuple):
    """One parameter. A tied one is listed once."""

    # The name of the module that holds it.
    module: str
    shape: tuple[int, ...]
    is_trainable: bool
    # The number of names under which a state dict has it.
    names: int = 1
    # The bytes of a quantized weight with its scales, which no engine casts.
    quantized_bytes: int | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def bytes_in(self, sizes: Sizes) -> int:
        return self.quantized_bytes or self.numel * sizes.of(self.is_trainable)


class Segment(NamedTuple):
    """A stretch of a pass, at whose start or end an engine may act."""

    # The indices of the parameters that its operation reads.
    uses: tuple[int, ...]
    # A positive number allocates the tensor with that index in `Trace.sizes`. A negative one frees.
    events: list[int]
    # The most, and the final, bytes that the events add.
    rise: int
    change: int
    # The parameter whose gradient is complete at the end. Its tensor is freed by then, and the
    # engine allocates what it keeps of it.
    gradient: int | None = None


class Trace(NamedTuple):
    """The allocations of one `Run`, apart from the parameters and their gradients."""

    parameters: list[Parameter]
    buffer_bytes: int
    # The class of each module by name, with children before their parents.
    classes: dict[str, str]
    # The names of the repeated layers, and of the input embedding and the output layer.
    blocks: list[str]
    embedding: str | None
    head: str | None
    sizes: list[int]
    forward: list[Segment]
    backward: list[Segment]
