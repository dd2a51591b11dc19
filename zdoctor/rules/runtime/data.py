"""Rules for how the ranks divide the training data between them."""

from __future__ import annotations

from collections.abc import Iterator

from zdoctor.model.events import Backward, LoaderEpoch, LoopEnded
from zdoctor.model.probe import named_ranks
from zdoctor.model.trace import Runs, Trace
from zdoctor.rules.base import Label
from zdoctor.rules.runtime.base import Symptom, called, here, runtime_rule

_SHARD = "use a DistributedSampler with the global rank, or let the framework prepare the loader."
# `drop_last` and the padding of shards change the number of draws by less than this share.
_SLACK = 0.15
_MIN_ROWS = 32


def _first_epochs(trace: Trace) -> list[LoaderEpoch]:
    """Return each rank's first pass over its training data, if their data sets are as long."""
    epochs = [epoch for each in trace.ranks.values() if (epoch := each.first(LoaderEpoch))]
    is_whole = len(epochs) == trace.world_size > 1 and not trace.is_model_parallel
    return epochs if is_whole and len({each.dataset_length for each in epochs}) == 1 else []


def _has_same_rows(epochs: list[LoaderEpoch]) -> bool:
    return all(each.rows[:2] == epochs[0].rows[:2] != [] for each in epochs)


def _is_without_replacement(epochs: list[LoaderEpoch]) -> bool:
    return all(len(set(each.low_indices)) >= len(each.low_indices) - 1 for each in epochs)


def _loader(trace: Trace) -> list[Label]:
    epoch = trace.first(LoaderEpoch)
    return called(epoch.stack, "the data is loaded here") if epoch else []


@runtime_rule(
    "error",
    "step",
    confirms="data-not-sharded local-rank-as-global",
    explained_by="ranks-never-join",
)
def ranks_get_same_data(runs: Runs) -> Iterator[Symptom]:
    """Several ranks train on the same samples, so the extra GPUs add nothing.

    zdoctor compares the model's inputs between the ranks, and the indices that each rank's sampler
    draws in a whole epoch. It is a warning if each rank goes through all the data in its own order.
    """
    trace = runs.first
    by_inputs: dict[tuple[str, ...], list[int]] = {}
    count = min((len(each.all(Backward)) for each in trace.ranks.values()), default=0)
    for rank, process in trace.ranks.items():
        inputs = tuple(each.inputs for each in process.all(Backward)[:count])
        # An input that never changes, such as a grid of coordinates, is not the data.
        if len(set(inputs) - {""}) > 1 and not trace.is_model_parallel:
            by_inputs.setdefault(inputs, []).append(rank)
    epochs = _first_epochs(trace)
    alike = next((ranks for ranks in by_inputs.values() if len(ranks) > 1), None)
    if not alike and epochs and _has_same_rows(epochs):
        same = [r for r, e in zip(trace.ranks, epochs, strict=True) if e.order == epochs[0].order]
        alike = same if len(same) > 1 else None
    labels = _loader(trace)
    if alike:
        seeds = [(at, "all ranks get this seed") for at in runs.lines_matching(r"[\s._]seed\w*\(")]
        yield Symptom(
            f"{named_ranks(alike).capitalize()} get the same batches at every step, so they "
            "compute the same gradients and the effective batch is smaller than it seems.",
            _SHARD if labels else "draw each rank's batches with a seed or an offset of its own.",
            [
                *(labels or seeds[:2]),
                (trace.leader.all(Backward)[0].at, "the model gets them here"),
            ],
            alike,
        )
    elif epochs and _has_same_rows(epochs) and _is_without_replacement(epochs):
        by_epochs = any(each.kind == "epochs" and each.length for each in trace.all(LoopEnded))
        if by_epochs and all(e.draws > (1 - _SLACK) * e.dataset_length for e in epochs):
            yield Symptom(
                f"Each rank goes through all {epochs[0].dataset_length:,} samples, so an epoch "
                "does not get shorter with more GPUs, and sees every sample once per rank.",
                _SHARD,
                labels,
                trace.ranks,
                "warning",
            )


@runtime_rule(
    "error",
    "epoch-end",
    confirms="loader-sharded-twice local-rank-as-global split-differs-by-rank",
    explained_by="ranks-get-same-data set-order-differs",
)
def epoch_misses_data(runs: Runs) -> Iterator[Symptom]:
    """The ranks' shares of an epoch do not add up to the data set.

    The data may be sharded twice. Or the ranks shuffle or split it with different seeds before they
    take their shares, so that the shares overlap, and a validation split leaks into training.
    """
    trace = runs.first
    if not (epochs := _first_epochs(trace)) or epochs[0].dataset_length < _MIN_ROWS:
        return
    length, ranks, draws = epochs[0].dataset_length, len(epochs), sum(e.draws for e in epochs)
    labels, is_split = _loader(trace), abs(draws - length) < _SLACK * length
    covered = {index for each in epochs for index in each.low_indices}
    low = sum(len(each.low_indices) for each in epochs)
    one, other = epochs[0].rows, epochs[1].rows
    if abs(draws * ranks - length) < _SLACK * length:
        yield Symptom(
            f"In an epoch, all {ranks} ranks together draw {draws:,} of {length:,} samples, "
            "because the data is divided by the number of ranks twice.",
            "shard the data in one place: by your sampler, or by the framework.",
            labels,
            trace.ranks,
        )
    elif is_split and _is_without_replacement(epochs) and len(covered) < (1 - _SLACK) * low:
        samplers: list[Label] = [(at, "") for at in runs.lines_matching(r"DistributedSampler\(")]
        yield Symptom(
            f"The ranks' shares overlap, so about {1 - len(covered) / low:.0%} of the samples are "
            "left out of each epoch, and others are drawn twice.",
            "give the sampler the same seed and epoch on all ranks, and the global rank.",
            [*samplers[:1], *labels],
            trace.ranks,
        )
    elif is_split and _are_reordered(one, other):
        splits = runs.lines_matching(r"split\(.*[=\[]|shuffle\(|permutation\(|randperm\(|\bset\(")
        yield Symptom(
            "The ranks hold the same samples under different indices, so their shares overlap. If "
            "a validation set was split off in the same way, it leaks into training.",
            "shuffle or split the data with a seed that all ranks share.",
            [*((at, "this may differ by rank") for at in splits[:2]), *labels],
            trace.ranks,
        )


@runtime_rule("error", "start")
def set_order_differs(runs: Runs) -> Iterator[Symptom]:
    """The ranks number their labels or tokens from a `set`, whose order differs by process.

    Python salts the hashes of strings in each process. The ranks then train towards different ids
    for one class. zdoctor reports it if their data sets then differ.
    """
    trace = runs.first
    epochs = _first_epochs(trace)
    seen = trace.observed("set-order")
    if not epochs or _are_reordered(epochs[0].rows, epochs[1].rows):
        return
    rows = zip(*(each.rows for each in epochs), strict=False)
    is_split = sum(e.draws for e in epochs) < (1 + _SLACK) * epochs[0].dataset_length
    if seen and is_split and any(len(set(row)) > 1 for row in rows):
        yield Symptom(
            "This set has another order in each process, and the ranks' data sets differ at the "
            "same indices.",
            "wrap the set in sorted().",
            [*(x for each in seen for x in here(each.stack, "")), *_loader(trace)],
            trace.ranks,
        )


def _are_reordered(one: list[str], other: list[str]) -> bool:
    same_place = sum(a == b for a, b in zip(one, other, strict=False))
    is_varied = len(set(one)) > (1 - _SLACK) * len(one)
    return is_varied and len({*one} & {*other}) > 2 and same_place < min(len(one), len(other)) / 2


def _shuffled_epochs(trace: Trace) -> list[LoaderEpoch]:
    epochs = [each for each in trace.leader.all(LoaderEpoch) if each.reshuffles]
    return [each for each in epochs if each.stack == epochs[0].stack and each.draws > 8]


def _order_changes(runs: Runs) -> str | None:
    """Say if epochs drew other indices, or the same ones from a data set in a new order."""
    epochs = _shuffled_epochs(runs.first)
    starts = {tuple(each.rows[:2]) for each in epochs if each.rows}
    has_changed = len({each.order for each in epochs}) > 1 or len(starts) > 1
    return "the order did change between epochs" if has_changed else None


@runtime_rule("warning", "epoch-end", confirms="sampler-epoch-not-set", refutes=_order_changes)
def same_order_every_epoch(runs: Runs) -> Iterator[Symptom]:
    """A shuffling `DistributedSampler` gives the same batches in every epoch."""
    trace = runs.first
    epochs = _shuffled_epochs(trace)
    if len(epochs) > 1 and not _order_changes(runs):
        yield Symptom(
            f"All {len(epochs)} epochs drew the same samples in the same order, because the "
            "sampler's epoch never changes.",
            "call sampler.set_epoch(epoch) at the start of each epoch.",
            called(epochs[0].stack, ""),
            trace.ranks,
        )


@runtime_rule("error", "step")
def workers_repeat_data(runs: Runs) -> Iterator[Symptom]:
    """Every DataLoader worker reads the whole `IterableDataset`, so each batch is repeated."""
    for seen in runs.first.observed("workers-repeat")[:1]:
        streams = [(at, "every worker runs this") for at in runs.lines_matching(r"def __iter__\(")]
        yield Symptom(
            f"The {seen.facts['workers']} workers of this DataLoader produce the same batches.",
            "in __iter__, split the stream by torch.utils.data.get_worker_info().",
            [*here(seen.stack, ""), *streams[:1]],
            runs.first.ranks,
        )
