"""A task of one process, before the ranks start: measure the data, and set the run's length."""

from __future__ import annotations

import math
from importlib import import_module
from pathlib import Path

from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.data import LoaderFactory
from zdoctor.train.text_files import data_names, is_tokenized_ahead
from zdoctor.train.user_code import UserCode

# The context for running text and for a user's dataset, and the least one for packing.
_CONTEXT = 1024


def measure(config: TrainConfig, code: UserCode, world: World, output: Path, ranks: int) -> None:
    """Emit a "plan" event with the steps, the context, and lines that describe the data."""
    data, lines, is_chat = config.data, [], config.data.chat
    factory = LoaderFactory(config, code, world, RunDir(output).data)
    file = factory.tokens("data") if is_tokenized_ahead(config, "data") else None
    if is_tokenized_ahead(config, "validation"):
        factory.tokens("validation")
    if not (context := config.model.context):
        longest = (
            int(file.lengths.max(initial=2)) if file and "text" not in file.kinds else _CONTEXT
        )
        limit = import_module("zdoctor.train.models.pretrained").positions(config.model)
        context = min(max(longest, 2, _CONTEXT * data.packing), limit or longest + _CONTEXT)

    size = tokens = None
    if file:
        length = context + config.model.is_built_in
        samples = import_module("zdoctor.train.data.samples").Samples(file, length, data.packing)
        size, tokens, count = len(samples), int(samples.lengths.sum()), len(samples.lengths)
        is_chat |= "chat" in file.kinds
        if not size:
            raise UsageError(
                f"{data_names(config)['data']} has nothing to predict in the first {length} tokens "
                "of any sample; a chat needs a message with the role assistant."
            )
        packed = f", packed into {size:,} rows" * data.packing
        lines.append(f"Data: {count:,} samples with {tokens:,} tokens{packed}.")
        cut = "1 sample is" if samples.cut == 1 else f"{samples.cut:,} samples are"
        verb = "is" if samples.left_out == 1 else "are"
        left_out = f", and {samples.left_out:,} with nothing to predict {verb} left out"
        lines.append(f"Context: {context:,} tokens; {cut} cut{left_out * bool(samples.left_out)}.")
    elif data.factory and config.zdoctor > 1:
        size = factory.source("data", shuffle=False).size
        size = size and size * (ranks if data.per_rank else 1)
        lines += [f"Data: {size:,} samples."] if size else []

    steps = config.steps
    if size and data.epochs and config.zdoctor > 1:
        needed = math.ceil(data.epochs * size / data.global_batch)
        steps = min(steps or needed, needed)
    if not steps:
        raise UsageError(f"data.factory is {data.factory}, whose length is not known; set steps.")
    total = f"Steps: {steps:,} of {data.global_batch:,} {'rows' if data.packing else 'samples'}"
    if size:
        epochs = min(steps * data.global_batch / size, data.epochs or math.inf)
        total += f", which is {epochs:.3g} epoch{'s' * (epochs != 1)}"
        total += f" and about {round(epochs * tokens):,} tokens" if tokens else ""
    lines.append(f"{total}.")
    emit("plan", steps=steps, context=context, is_chat=is_chat, lines=lines)
