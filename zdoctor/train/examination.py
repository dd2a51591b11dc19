"""What a probe asks of the ranks, beyond training."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from zdoctor.launch.events import emit
from zdoctor.model.job import Job
from zdoctor.train import evaluation, rank
from zdoctor.train.code import Code
from zdoctor.train.data import Data
from zdoctor.train.gpt import GPT
from zdoctor.train.saved import open_state
from zdoctor.train.saved.ranks import rank_state
from zdoctor.train.store import RunFolder
from zdoctor.train.world import World

_SIDE = {"cpu": 128, "cuda": 2048}
_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 23}
_TIMINGS = 5


def train_and_compare(job: Job, code: Code, world: World, output: Path, steps: range) -> None:
    """Afterwards every rank takes the loss of one and the same batch."""
    loop = rank.train(job, code, world, output, steps, save_last=False)
    assert loop is not None
    emit("phase", name="comparing replicas")
    batch = torch.randint(
        256, (4, job.model.context + 1), generator=torch.Generator().manual_seed(0)
    )
    with evaluation.inference(loop.checkpointer.model, world):
        emit("replica", loss=loop.engine.infer(batch).item())


def reopen(job: Job, code: Code, world: World, output: Path, steps: range) -> None:
    """On one rank: the next step's loss from the merged file and from evaluation, then training."""
    checkpoint = RunFolder(output).checkpoint(steps.start - 1)
    feed = Data(job, code, world).training()
    if state := rank_state(checkpoint.path, 0):
        feed.load_state_dict(state["data"])
    share = feed.share(steps.start)

    def loss_by(infer: Callable[[torch.Tensor], torch.Tensor]) -> float:
        with torch.no_grad():
            parts = (
                infer(each.batch).item() * each.weight for each in share.batches if each.weight
            )
            return sum(parts) / share.weight

    emit("phase", name="merging")
    model = GPT(job.model)
    if find_spec("safetensors"):
        with tempfile.TemporaryDirectory(dir=output) as folder:
            file = Path(folder, "merged.safetensors")
            import_module("zdoctor.train.export").export(checkpoint, file)
            model.load_state_dict(import_module("safetensors.torch").load_file(file))
    else:
        saved = open_state(checkpoint)
        model.load_state_dict({name: saved.weight(name) for name in saved.names})
    emit("merged", loss=loss_by(model))

    loop = rank.assemble(job, code, world, output, steps)
    emit("phase", name="evaluating")
    with evaluation.inference(loop.checkpointer.model, world):
        emit("evaluated", loss=loss_by(loop.engine.infer))
    loop.train(steps, save_last=False)


def exercise(job: Job, code: Code, world: World) -> None:
    """Each device's arithmetic, and each collective, on numbers whose answers are known."""
    emit("phase", name="multiplying")
    side, generator = _SIDE[world.device.type], torch.Generator().manual_seed(0)
    # Small whole numbers make every sum exact, in any order and in TF32 too.
    left, right = torch.randint(-3, 4, (2, side, side), generator=generator).float()
    probe = torch.randint(1, 1000, (side, 1), generator=generator)
    on_device = left.to(world.device), right.to(world.device)
    # Freivalds' test, in integers on the host, which share no kernel with the product.
    product = torch.matmul(*on_device).cpu()
    is_whole = torch.equal(product, product.round())
    is_right = torch.equal(product.long() @ probe, left.long() @ (right.long() @ probe))
    seconds = _best_time(lambda: torch.matmul(*on_device), world)
    name = torch.cuda.get_device_name() if world.device.type == "cuda" else None
    emit("product", is_right=is_whole and is_right, seconds=seconds, gpu=name)

    emit("phase", name="exchanging")
    ones = torch.ones(_ELEMENTS[world.device.type], device=world.device)
    wrong = _wrong_collectives(world)
    seconds = _best_time(lambda: dist.all_reduce(ones.fill_(1)), world)
    wrong += ["a large all_reduce"] * bool((ones != world.size).any())
    # The bus bandwidth, as nccl-tests defines it.
    moved = ones.nbytes * 2 * (world.size - 1) / world.size
    emit("collectives", wrong=wrong, bytes_per_s=moved / seconds)


def _wrong_collectives(world: World) -> list[str]:
    def of(rank: int) -> torch.Tensor:
        rows = torch.arange(world.size * 64.0, device=world.device).view(world.size, 64)
        return rows % 251 + rank

    everyone = torch.stack([of(each) for each in range(world.size)])
    summed, sent = of(world.rank), of(world.rank)
    gathered, scattered = torch.zeros_like(everyone), torch.zeros_like(summed[0])
    dist.all_reduce(summed)
    dist.broadcast(sent, world.size - 1)
    dist.all_gather(list(gathered), of(world.rank))
    dist.reduce_scatter(scattered, list(of(world.rank)))
    results = {
        "all_reduce": (summed, everyone.sum(0)),
        "broadcast": (sent, everyone[-1]),
        "all_gather": (gathered, everyone),
        "reduce_scatter": (scattered, everyone.sum(0)[world.rank]),
    }
    return [name for name, (found, right) in results.items() if not torch.equal(found, right)]


def _best_time(work: Callable[[], object], world: World) -> float:
    times = []
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        work()
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)
