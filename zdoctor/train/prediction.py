"""Generates completions for prompts, or the model's outputs for a dataset's samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import torch

from zdoctor.instrument.world import World
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.data.files import JsonLinesFile
from zdoctor.train.data.loader import StreamLoader
from zdoctor.train.data.tokens import Tokenizer, pad
from zdoctor.train.engines.base import Engine
from zdoctor.train.evaluation import local_batches
from zdoctor.train.text_files import is_json_lines

Row = dict[str, Any]
_ABSENT = object()


def outputs(engine: Engine, loader: StreamLoader, world: World) -> Iterator[Row]:
    """Yield the output for each sample, in dataset order. All ranks must consume every row."""
    for local_batch in local_batches(loader, world):
        rows = []
        for batch, samples, _ in local_batch.batches:
            output = engine.infer(batch, predict=True)
            rows += _split_by_sample(output, samples) if samples else []
        yield from ({"prediction": row} for row in _interleaved(world.collect(rows)))


def completions(
    engine: Engine,
    prompts: Iterator[str],
    config: TrainConfig,
    tokenizer: Tokenizer,
    world: World,
    max_new_tokens: int,
) -> Iterator[Row]:
    """Yield the completion of each prompt, in order. All ranks must consume every row."""
    # A pretrained model knows longer texts than the samples that it was tuned on.
    context = config.model.context
    if config.zdoctor > 1 and config.model.pretrained:
        context = import_module("zdoctor.train.models.pretrained").positions(config.model) or 0
    while group := list(islice(prompts, config.data.micro_batch * world.size)):
        local_prompts = group[world.rank :: world.size]
        # A rank with no prompt still takes part in each forward pass.
        texts = _generate(
            engine,
            [
                tokenizer.encode_prompt(text, config.data.chat)
                for text in local_prompts or group[:1]
            ],
            context,
            tokenizer,
            world,
            max_new_tokens,
        )
        generated = _interleaved(world.collect(texts[: len(local_prompts)]))
        yield from (
            {"prompt": prompt, "completion": completion}
            for prompt, completion in zip(group, generated, strict=True)
        )


def read_prompts(path: Path, config: TrainConfig, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield a prompt for each non-empty line of a text or JSON Lines file."""
    lines = JsonLinesFile(path, config, tokenizer, shuffle=False)
    for _, (offset, line) in lines.read(0, 0):
        if is_json_lines(path, config):
            yield from lines.texts(offset, line, ("prompt",), (config.data.field,))
        else:
            yield lines.decode(line, offset).rstrip("\r\n")


def _generate(
    engine: Engine,
    prompts: list[list[int]],
    context: int,
    tokenizer: Tokenizer,
    world: World,
    max_new_tokens: int,
) -> list[str]:
    """Decode greedily. No KV cache is used, because the user's model may not have one."""
    generated: list[list[int]] = [[] for _ in prompts]
    unfinished = set(range(len(prompts)))
    for _ in range(max_new_tokens):
        rows = [
            (prompt + tokens)[-context:] for prompt, tokens in zip(prompts, generated, strict=True)
        ]
        logits = engine.infer(pad(rows), predict=True)
        if not isinstance(logits, torch.Tensor) or logits.dim() != 3:
            raise UsageError(
                "the model does not return logits for each token, so it cannot generate text."
            )
        last = logits[range(len(rows)), [len(row) - 1 for row in rows]]
        for number, token in enumerate(last.argmax(-1).tolist()):
            if token == tokenizer.eos_token:
                unfinished.discard(number)
            if number in unfinished:
                generated[number].append(token)
        if not any(world.gather(len(unfinished))[0]):
            break
    return [tokenizer.decode(tokens) for tokens in generated]


def _split_by_sample(output: Any, samples: int) -> list[Any]:
    """Convert a batch's output to plain data, with one row for each sample."""
    if isinstance(output, Mapping):
        columns = {key: _split_by_sample(value, samples) for key, value in output.items()}
        return [{key: rows[number] for key, rows in columns.items()} for number in range(samples)]
    rows = output.tolist() if hasattr(output, "tolist") else output
    if not isinstance(rows, list) or len(rows) != samples:
        raise UsageError(
            f"the model's output does not have one row for each of the {samples} samples; "
            "model.predict must name a function (model, batch) that returns one row per sample."
        )
    return [row.tolist() if hasattr(row, "tolist") else row for row in rows]


def _interleaved(by_rank: list[list[Any]]) -> list[Any]:
    """Restore the order of items that were distributed round-robin over the ranks."""
    rounds = zip_longest(*by_rank, fillvalue=_ABSENT)
    return [item for item in chain(*rounds) if item is not _ABSENT]
