"""Rules for how the training data is sharded across the ranks."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, or_default
from zdoctor.rules.base import (
    Violation,
    absent,
    equals,
    holds,
    is_lightning_deepspeed,
    known,
    label,
    matches,
    on,
    rule,
)


@rule("error", "torch")
def data_not_sharded(setup: Setup) -> Iterator[Violation]:
    """Every rank trains on the same samples.

    Samplers do not apply to an `IterableDataset`, so it must shard itself by rank. One that does
    not is reported as an error. A map-style dataset needs a `DistributedSampler`, from the code or
    from the framework, and a missing sampler is reported as a warning. A dataset that uses the
    rank, or draws random samples without a shared seed, is not reported.
    """
    if not isinstance(setup.loader, Known) or not setup.trains:
        return
    loader = setup.loader.value
    adds_sampler = (
        setup.framework == "lightning"
        and equals(setup.arguments.flag("use_distributed_sampler"), False) is not True
    )
    # Unlike Lightning, Accelerate also shards the batches of an iterable dataset.
    is_split = (loader.is_prepared or adds_sampler) and (
        not loader.is_iterable or setup.framework == "accelerate"
    )
    if (
        is_split
        or on(setup, "model-parallel") is True
        or not holds(matches(setup.is_distributed), matches(loader.is_same_on_all_ranks))
    ):
        return
    fix = {
        "fabric": "pass the loader through fabric.setup_dataloaders.",
        "accelerate": "pass the loader through accelerator.prepare, and loop over the result.",
    }
    yield Violation(
        (
            "This IterableDataset does not use the rank, and a sampler cannot shard it. "
            if loader.is_iterable
            else "This DataLoader's samples are not sharded across the ranks. "
        )
        + "Every rank iterates over the same data, so the extra GPUs silently repeat each "
        "other's work.",
        "give each rank its own part of the data, such as shards[rank::world_size]."
        if loader.is_iterable
        else fix.get(setup.framework or "", "give the loader a DistributedSampler."),
        [
            (loader.at, "the loader"),
            *label(loader.is_same_on_all_ranks, "the dataset"),
            *label(
                setup.arguments["use_distributed_sampler"], "the use_distributed_sampler setting"
            ),
        ],
        "error" if loader.is_iterable else "warning",
    )


@rule("warning", "torch")
def sampler_epoch_not_set(setup: Setup) -> Iterator[Violation]:
    """`set_epoch` is never called on a shuffling `DistributedSampler`.

    The sampler seeds its shuffle with the epoch number. Without `set_epoch`, every epoch has the
    same order, and each rank sees the same samples every time.
    """
    if (
        not isinstance(setup.loader, Known)
        or setup.framework == "lightning"
        or setup.loader.value.is_prepared
    ):
        return
    passes = [action for action in setup.did("backward") if action.details.get("repeats")]
    sampler = setup.loader.value.reshuffles_by_epoch
    if passes and holds(
        matches(sampler),
        absent(setup.uses("set_epoch", "sampler.epoch=", "DistributedSampler.epoch=")),
    ):
        loop = next(iter(passes[0].loops), None)
        yield Violation(
            "The DistributedSampler seeds its shuffle with the epoch, but set_epoch is never "
            "called. Every epoch has the same order, and each rank sees the same samples every "
            "time.",
            "call sampler.set_epoch(epoch) at the start of each epoch.",
            [
                *label(sampler, "the sampler"),
                (loop, "the epoch loop"),
                (setup.loader.value.at, "the loader"),
            ],
        )


@rule("error", "torch")
def sampler_with_shuffle(setup: Setup) -> Iterator[Violation]:
    """A DataLoader is given both a sampler and `shuffle=True`, which are mutually exclusive."""
    for action in setup.did("make-loader", "shuffle"):
        yield Violation(
            "The DataLoader is given both a sampler and shuffle=True. It raises a ValueError.",
            "remove shuffle=True; a DistributedSampler does its own shuffling.",
            [(action.at, "shuffle=True"), (action.details["sampler_at"], "the sampler")],
        )


@rule("warning", "torch")
def split_differs_by_rank(setup: Setup) -> Iterator[Violation]:
    """The dataset is split at random without a seed that all ranks share.

    Each rank then gets a different split, so one rank validates on samples that another trains on.
    """
    seed = None
    for action in setup.actions:
        if action.kind == "seed":
            seed = action
        if action.kind != "split-data" or action.rank_guard:
            continue
        is_shared = seed is not None and not seed.details["by_rank"]
        takes_other_seed = seed is None and not action.name.startswith(
            ("torch", "random_split", "default_rng")
        )
        # A global seed does not affect a default_rng() generator. A split that is made before the
        # ranks are spawned is passed to all of them.
        is_shared &= not action.name.startswith("default_rng")
        is_shared |= matches(setup.spawns) is not False and not action.within
        if not is_shared and holds(
            matches(setup.is_distributed), not takes_other_seed or absent(setup.uses("random.seed"))
        ):
            yield Violation(
                f"{action.name} runs on every rank without a shared seed. Each rank gets a "
                "different split, so validation samples leak into training.",
                "pass a generator or random_state with a fixed seed, or set the same seed on all "
                "ranks before the split.",
                [
                    (action.at, "the split"),
                    (seed and seed.at, "each rank sets a different seed here"),
                ],
            )


@rule("error", "lightning")
def loader_without_batch_size(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, Lightning needs the DataLoader's batch size, but `batch_size` is `None`.

    If the DeepSpeed config has no `train_micro_batch_size_per_gpu`, Lightning reads the value from
    the loader's batch sampler. A loader with `batch_size=None` has no batch sampler.
    """
    if isinstance(setup.loader, Known) and holds(
        is_lightning_deepspeed(setup),
        equals(setup.loader.value.is_batched, False),
        absent(setup.deepspeed["train_micro_batch_size_per_gpu"]),
    ):
        yield Violation(
            "The training DataLoader has batch_size=None, so it has no batch sampler from which "
            "Lightning can read DeepSpeed's micro-batch size. Lightning raises an AttributeError "
            "when fit starts.",
            "pass logging_batch_size_per_gpu to DeepSpeedStrategy, or set "
            "train_micro_batch_size_per_gpu in its config.",
            [
                *label(setup.loader.value.is_batched, "the loader"),
                *label(setup.engine, "the strategy is DeepSpeed"),
            ],
        )


@rule("error", "lightning")
def batch_sampler_takes_no_sampler(setup: Setup) -> Iterator[Violation]:
    """Lightning cannot inject its `DistributedSampler` into a custom batch sampler.

    By default, Lightning rebuilds the batch sampler around a distributed sampler. That fails for a
    batch sampler that does not wrap a sampler.
    """
    at = setup.loader.value.own_batches_at if isinstance(setup.loader, Known) else None
    adds_sampler = or_default(setup.arguments.flag("use_distributed_sampler"), True)
    if (
        at
        and setup.framework == "lightning"
        and absent(setup.arguments["replace_sampler_ddp"]) is True
        and holds(matches(adds_sampler), matches(setup.is_distributed))
    ):
        yield Violation(
            "Lightning is configured to add a distributed sampler, but this batch sampler does "
            "not accept one. Lightning raises a TypeError when fit starts.",
            "pass use_distributed_sampler=False to the Trainer, and shard the batches by rank "
            "yourself.",
            [(at, "the batch sampler"), (setup.at, "the Trainer")],
        )


@rule("error", "torch")
def local_rank_as_global(setup: Setup) -> Iterator[Violation]:
    """A multi-node job passes the local rank to a sampler or to the process group.

    Both need the global rank, because local ranks repeat on every node. With the local rank, all
    nodes read the same part of the data, or the process group never forms.
    """
    for action in setup.did("call", "local-as-global"):
        if holds(matches(setup.nodes, lambda count: count > 1)):
            is_sampler = action.details["callee"] == "DistributedSampler"
            yield Violation(
                f"{action.details['callee']} is given the local rank, but the job has "
                f"{known(setup.nodes)} nodes. "
                + (
                    "Every node reads the same part of the data, and the rest is never used."
                    if is_sampler
                    else "Every node claims the same ranks, so the process group never forms."
                ),
                "omit the rank argument, or pass the global rank.",
                [
                    (action.at, "the local rank"),
                    *label(setup.nodes, "the number of nodes"),
                ],
            )
