"""One pass over the validation data, in which each sample counts once."""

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
    # None where it is not finite, which JSON cannot say.
    loss: float | None
    samples: int
    weight: float


def evaluate(engine: Engine, model: Model, loader: StreamLoader, world: World) -> ValidationResult:
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    samples, weight = 0, 0.0
    with inference(model, world):
        for local_batch in local_batches(loader, world):
            for batch in local_batch.batches:
                loss = engine.infer(batch.batch)
                if batch.weight:
                    total.add_(loss, alpha=batch.weight)
            samples, weight = samples + local_batch.samples, weight + local_batch.weight
    loss, all_samples, weight = map(sum, world.gather(total.item(), samples, weight))
    if not weight:
        raise UsageError("the validation data has nothing to predict: its weight is 0.")
    return ValidationResult(
        loss / weight if abs(loss) < torch.inf else None, int(all_samples), weight
    )


def smoke_test_validation(engine: Engine, model: Model, loader: StreamLoader, world: World) -> None:
    """Reads all of the data, and runs the model on one micro-batch of it."""
    with inference(model, world):
        for number, local_batch in enumerate(local_batches(loader, world)):
            if number == 0:
                engine.infer(local_batch.batches[0].batch)


def local_batches(loader: StreamLoader, world: World) -> Iterator[LocalBatch]:
    """Until every rank has run out. A sharded model needs them all for each forward pass."""
    loader.rewind()
    for step in count(1):
        local_batch = loader.local_batch(step)
        if all(world.gather(local_batch.is_exhausted)[0]):
            return
        yield local_batch


@contextlib.contextmanager
def inference(model: Model, world: World) -> Iterator[None]:
    """Leaves the run as it was, so that validating does not change its curve."""
    modes = {module: module.training for module in model.root.modules()}
    model.root.eval()
    with randomness.undisturbed(world.device):
        randomness.seed(world.rank, device=world.device)
        yield
    for module, mode in modes.items():
        module.training = mode
