"""How the data is divided among the ranks."""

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

    No sampler applies to an `IterableDataset`, so it must split itself by rank; that is an error.
    A plain dataset needs a `DistributedSampler`, or the framework to add one; without, it is a
    warning. A dataset that uses a rank, or draws at random without a common seed, is not reported.
    """
    if not isinstance(setup.loader, Known) or not setup.trains:
        return
    loader = setup.loader.value
    adds_sampler = (
        setup.framework == "lightning"
        and equals(setup.arguments.flag("use_distributed_sampler"), False) is not True
    )
    # Accelerate deals out the batches of an iterable dataset too.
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
            "This IterableDataset takes no account of the rank, and no sampler can divide it. "
            if loader.is_iterable
            else "Nothing divides this loader's samples among the ranks. "
        )
        + "Every rank goes through all of the same data, so the added GPUs repeat each other's "
        "work, and nothing fails.",
        "give each rank its own part, such as every world_size-th shard from its rank on."
        if loader.is_iterable
        else fix.get(setup.framework or "", "give the loader a DistributedSampler."),
        [
            (loader.at, "the loader"),
            *label(loader.is_same_on_all_ranks, "the dataset"),
            *label(setup.arguments["use_distributed_sampler"], "no sampler is added"),
        ],
        "error" if loader.is_iterable else "warning",
    )


@rule("warning", "torch")
def sampler_epoch_not_set(setup: Setup) -> Iterator[Violation]:
    """A shuffling `DistributedSampler` is never told the epoch, so the order never changes."""
    if (
        not isinstance(setup.loader, Known)
        or setup.framework == "lightning"
        or setup.loader.value.is_prepared
    ):
        return
    passes = [action for action in setup.did("backward") if action.details.get("repeats")]
    sampler = setup.loader.value.reshuffles_by_epoch
    if passes and not setup.mentions(r"set_epoch|sampler\.epoch") and holds(matches(sampler)):
        loop = next(iter(passes[0].loops), None)
        yield Violation(
            "The DistributedSampler shuffles by its epoch, which is never set. Every epoch has "
            "the same order, and each rank the same samples.",
            "call sampler.set_epoch(epoch) at the start of each epoch.",
            [
                *label(sampler, "the sampler"),
                (loop, "the epochs"),
                (setup.loader.value.at, "the loader"),
            ],
        )


@rule("error", "torch")
def sampler_with_shuffle(setup: Setup) -> Iterator[Violation]:
    """A DataLoader is given both a sampler and `shuffle=True`."""
    for action in setup.did("make-loader", "shuffle"):
        yield Violation(
            "The DataLoader has a sampler and shuffle=True. It raises a ValueError.",
            "remove shuffle; a DistributedSampler shuffles by itself.",
            [(action.at, "shuffle"), (action.details["sampler_at"], "the sampler")],
        )


@rule("warning", "torch")
def split_differs_by_rank(setup: Setup) -> Iterator[Violation]:
    """The data is split at random with no seed that the ranks share.

    Each rank then draws its own split, so one rank validates on what another trains on.
    """
    seed = None
    for action in setup.actions:
        if action.kind == "seed":
            seed = action
        if action.kind != "split-data" or action.rank_guard:
            continue
        is_shared = seed is not None and not seed.details["by_rank"]
        if not action.name.startswith(("torch", "random_split")):
            is_shared |= seed is None and setup.mentions(r"random\.seed\(")
        # No seed reaches a generator of its own. A spawned rank is handed what its parent split.
        is_shared &= not action.name.startswith("default_rng")
        is_shared |= matches(setup.spawns) is not False and not action.within
        if not is_shared and holds(matches(setup.is_distributed)):
            yield Violation(
                f"{action.name} runs in every process without a seed that they share. Each "
                "rank gets another split, so validation samples leak into training.",
                "give it a generator or random_state with a fixed seed, or seed all ranks "
                "alike before it.",
                [(action.at, "the split"), (seed and seed.at, "seeded by rank here")],
            )


@rule("error", "lightning")
def loader_without_batch_size(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, Lightning reads the batch size from the loader, and this one has none."""
    if isinstance(setup.loader, Known) and holds(
        is_lightning_deepspeed(setup),
        equals(setup.loader.value.is_batched, False),
        absent(setup.deepspeed["train_micro_batch_size_per_gpu"]),
    ):
        yield Violation(
            "The training loader has batch_size=None, so there is no batch sampler to take "
            "DeepSpeed's micro-batch from. Lightning raises an AttributeError as fit starts.",
            "pass logging_batch_size_per_gpu to DeepSpeedStrategy, or set "
            "train_micro_batch_size_per_gpu in its config.",
            [
                *label(setup.loader.value.is_batched, "the loader"),
                *label(setup.engine, "the strategy is DeepSpeed"),
            ],
        )


@rule("error", "lightning")
def batch_sampler_takes_no_sampler(setup: Setup) -> Iterator[Violation]:
    """Lightning cannot put its distributed sampler into a batch sampler of the user's own."""
    at = setup.loader.value.own_batches_at if isinstance(setup.loader, Known) else None
    adds = or_default(setup.arguments.flag("use_distributed_sampler"), True)
    if (
        at
        and setup.framework == "lightning"
        and absent(setup.arguments["replace_sampler_ddp"]) is True
        and holds(matches(adds), matches(setup.is_distributed))
    ):
        yield Violation(
            "Lightning is to add a distributed sampler, and this batch sampler has no place for "
            "one. It raises a TypeError as fit starts.",
            "pass use_distributed_sampler=False to the Trainer, and divide the batches by rank "
            "yourself.",
            [(at, "the batch sampler"), (setup.at, "the Trainer")],
        )


@rule("error", "torch")
def local_rank_as_global(setup: Setup) -> Iterator[Violation]:
    """A sampler or the process group is given the local rank, which repeats on every node."""
    for action in setup.did("call", "local-as-global"):
        if setup.launcher and holds(matches(setup.launcher.nodes, lambda count: count > 1)):
            is_sampler = action.details["callee"] == "DistributedSampler"
            yield Violation(
                f"{action.details['callee']} is given the local rank, and the job has "
                f"{known(setup.launcher.nodes)} nodes. "
                + (
                    "They all read the same part of the data, and the rest is never seen."
                    if is_sampler
                    else "Their ranks clash, and the group never forms."
                ),
                "leave the rank out, or pass the global one.",
                [(action.at, "the local rank"), *label(setup.launcher.nodes, "the nodes")],
            )
