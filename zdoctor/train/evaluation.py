"""Computes the loss over one pass of the validation data, counting each sample once."""

import contextlib
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import torch

from zdoctor.instrument import randomness
from zdoctor.instrument.world import World
from zdoctor.model.errors import UsageError
from zdoctor.train.data.loader import LocalBatch, StreamLoader
from zdoctor.train.engines.base import Engine
from zdoctor.train.models import Model


class ValidationResult(NamedTuple):
    # None if the loss is not finite, which JSON cannot represent.
    loss: float | None
    samples: int
    # The number of tokens or samples that the loss is a mean over.
    weight: float


def evaluate(engine: Engine, model: Model, loader: StreamLoader, world: World) -> ValidationResult:
    """Return the weighted mean loss over all ranks' data. All ranks must call this."""
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    samples, weight = 0, 0.0
    with eval_mode(model, world):
        for local_batch in local_batches(loader, world):
            for batch in local_batch.batches:
                loss = engine.infer(batch.batch)
                if batch.weight:
                    total.add_(loss, alpha=batch.weight)
            samples, weight = samples + local_batch.samples, weight + local_batch.weight
    loss, all_samples, weight = map(sum, world.gather(total.item(), samples, weight))
    if not weight:
        raise UsageError(
            "the validation data has nothing to predict: its weight (the number of tokens or "
            "samples in the loss) is 0."
        )
    return ValidationResult(
        loss / weight if abs(loss) < torch.inf else None, int(all_samples), weight
    )


def smoke_test_validation(engine: Engine, model: Model, loader: StreamLoader, world: World) -> None:
    """Read all of the validation data, and run the model on its first micro-batch."""
    with eval_mode(model, world):
        for number, local_batch in enumerate(local_batches(loader, world)):
            if number == 0:
                engine.infer(local_batch.batches[0].batch)


def require_separate_samples(engine: Engine, model: Model, world: World, precision: str) -> None:
    """Raise UsageError if a packed sample's logits depend on the sample before it."""
    positions = torch.arange(4).repeat(1, 2)
    with eval_mode(model, world):
        first, second = (
            engine.infer({"input_ids": tokens, "position_ids": positions}, predict=True)[0, 4:]
            for tokens in torch.tensor([[[3, 4, 5, 6, 7, 8, 9, 3]], [[9, 8, 7, 3, 7, 8, 9, 3]]])
        )
    # Experts that get other tokens round differently.
    rounding = 1e-4 if precision == "fp32" else 3e-2
    # Some models add a large offset to all logits, which would hide a difference.
    if (first.float() - second.float()).std() > rounding * first.float().std(-1).mean():
        raise UsageError(
            "data.packing is true, but this model lets a packed sample see the one before it; turn "
            "packing off. For a model with plain attention, a newer Transformers also helps."
        )


def local_batches(loader: StreamLoader, world: World) -> Iterator[LocalBatch]:
    """Yield this rank's batches for one pass, until every rank has run out of data.

    A rank that runs out early gets dummy batches, because a sharded model needs all ranks in each
    forward pass.
    """
    loader.rewind()
    for step in count(1):
        local_batch = loader.local_batch(step)
        if all(world.gather(local_batch.is_exhausted)[0]):
            return
        yield local_batch


@contextlib.contextmanager
def eval_mode(model: Model, world: World) -> Iterator[None]:
    """Put the model in eval mode with freshly seeded random generators, then restore both.

    Restoring them keeps validation from changing the training loss curve.
    """
    modes = {module: module.training for module in model.root.modules()}
    model.root.eval()
    with randomness.preserved(world.device):
        randomness.seed(world.rank, device=world.device)
        yield
    for module, mode in modes.items():
        module.training = mode
