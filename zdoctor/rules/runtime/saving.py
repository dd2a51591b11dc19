"""Rules for checkpoints that are incomplete, and for ranks that race for a file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from zdoctor.model.events import Collective, FileUsed, Joined, Launched, Stack, StateSaved
from zdoctor.model.probe import named_ranks
from zdoctor.model.trace import Crash, Runs, Trace
from zdoctor.parsers.files import display_path
from zdoctor.rules.runtime.base import Symptom, called, here, runtime_rule, some

# With these, a job can order its ranks' use of a file without a collective.
_OWN_SYNCHRONIZATION = r"FileLock|flock\(|sleep\("


class Use(NamedTuple):
    """A rank's use of a file. Uses with the same `moment` have no collective between them."""

    rank: int
    moment: int
    event: FileUsed
    has_tensors: bool


def _uses(trace: Trace) -> Iterator[Use]:
    for rank, process in trace.ranks.items():
        moment, previous = 0, None
        for event in process.events:
            moment += isinstance(event, Joined | Collective)
            if isinstance(event, FileUsed):
                yield Use(rank, moment, event, isinstance(previous, StateSaved))
            if isinstance(event, FileUsed | StateSaved):
                previous = event


def _races(trace: Trace) -> Iterator[list[Use]]:
    """Yield the uses of each file that several ranks make between the same two collectives."""
    together: dict[tuple[str, int], list[Use]] = {}
    for use in _uses(trace):
        together.setdefault((use.event.path, use.moment), []).append(use)
    return (uses for uses in together.values() if len({use.rank for use in uses}) > 1)


def _only(action: str, uses: list[Use]) -> dict[int, Use]:
    return {use.rank: use for use in uses if use.event.action == action}


def _crashed_at(trace: Trace, uses: list[Use]) -> bool:
    crash = trace.failure
    return isinstance(crash, Crash) and any(u.event.stack == crash.error.stack for u in uses)


@runtime_rule("error", "save", confirms="state-dict-holds-shards zero3-weights-not-gathered")
def checkpoint_incomplete(runs: Runs) -> Iterator[Symptom]:
    """A saved model lacks trained weights: it holds one rank's shards, or only the adapter.

    The save succeeds, and the loss shows only when someone loads the file.
    """
    trace = runs.first
    saves = [(rank, e) for rank, process in trace.ranks.items() for e in process.all(StateSaved)]
    for rank, save in saves:
        paths = {e.path for _, e in saves if (e.step, e.stack) == (save.step, save.stack)}
        has_other_shards = not save.is_empty and len(paths) >= trace.world_size
        if save.partial and save.package != "deepspeed" and not has_other_shards:
            what = "are empty" if save.is_empty else f"hold only rank {rank}'s shard"
            yield Symptom(
                f"In {display_path(save.path) if save.path else 'this checkpoint'}, "
                f"{len(save.partial)} of {save.tensors} tensors {what}, such as {save.partial[0]}.",
                "gather the full state dict first, or save with the engine's own function.",
                called(save.stack, ""),
                [rank],
            )
            return
    held = {name for _, save in saves for name in save.holds}
    adapters = [save for _, save in saves if save.package == "peft" and save.step and save.holds]
    sharded = {name for each in trace.leader.weights_by_step().values() for name in each.sharded}
    if adapters and (lost := sorted(trace.moved() - held - sharded)):
        model = adapters[0].holds[0].partition(".")[0]
        if lost := [name for name in lost if name.partition(".")[0] == model]:
            unfrozen = runs.lines_matching(r"requires_grad\w*(\(| *= *True)|LoraConfig\(")
            yield Symptom(
                f"Only the adapter is saved, but {some(lost)} also trained, and that is lost.",
                "list these modules in the adapter's modules_to_save.",
                [*called(adapters[-1].stack, ""), *((at, "") for at in unfrozen[:2])],
                trace.ranks,
            )


@runtime_rule("error", "save")
def ranks_write_one_path(runs: Runs) -> Iterator[Symptom]:
    """Several ranks write the same checkpoint file at the same time, which can corrupt it.

    It is a warning if the writers are on different nodes, since their disks may be separate.
    """
    trace = runs.first
    nodes = max((each.nodes for each in trace.all(Launched)), default=1)
    for uses in _races(trace):
        writers = {rank: use for rank, use in _only("write", uses).items() if use.has_tensors}
        if len(writers) > 1:
            event = next(iter(writers.values())).event
            is_one_per_node = len({r * nodes // trace.world_size for r in writers}) == len(writers)
            shared = " If the nodes share this folder, the file can be corrupt."
            yield Symptom(
                f"{named_ranks([*writers]).capitalize()} write {display_path(event.path)} at the "
                f"same time.{shared if is_one_per_node else ' The file can end up corrupt.'}",
                "save on global rank 0 only, and add a barrier after it.",
                called(event.stack, ""),
                writers,
                "warning" if is_one_per_node else None,
            )


@runtime_rule("error", "save", confirms="every-rank-deletes-checkpoint")
def ranks_delete_one_path(runs: Runs) -> Iterator[Symptom]:
    """Several ranks delete the same file or folder, and the slower ones crash.

    zdoctor delays each deletion a little, as shared storage does, so that the race is always lost.
    """
    for trace in runs.judged:
        for uses in _races(trace):
            deleting = _only("delete", uses)
            if len(deleting) > 1 and _crashed_at(trace, [*deleting.values()]):
                assert isinstance(trace.failure, Crash)
                event = next(iter(deleting.values())).event
                yield Symptom(
                    f"{named_ranks([*deleting]).capitalize()} delete {display_path(event.path)} at "
                    f"the same time, and one of them raises {trace.failure.error.types[0]}.",
                    "delete old checkpoints on global rank 0 only.",
                    called(event.stack, ""),
                    deleting,
                )


@runtime_rule("error", "save", confirms="read-before-written")
def read_races_write(runs: Runs) -> Iterator[Symptom]:
    """A rank reads a file that another rank writes, with no collective in between.

    It is an error if the read failed in the rehearsal, and a warning if it was lucky.
    """
    trace = runs.first
    for uses in _races(trace):
        writers = _only("write", uses)
        readers = {rank: use for rank, use in _only("read", uses).items() if rank not in writers}
        if not (writers and readers):
            continue
        has_failed = _crashed_at(trace, [*readers.values()])
        if has_failed or (trace.is_complete and not runs.lines_matching(_OWN_SYNCHRONIZATION)):
            write, read = (next(iter(each.values())) for each in (writers, readers))
            yield Symptom(
                f"Rank {read.rank} reads {display_path(read.event.path)} while rank {write.rank} "
                "may still be writing it, so it can find the file missing, old or cut short.",
                "add a barrier between the write and the read.",
                [*called(read.event.stack, ""), *here(write.event.stack, "it is written here")],
                [*writers, *readers],
                None if has_failed else "warning",
            )


@runtime_rule("error", "save", confirms="output-folder-differs-by-rank")
def checkpoint_scattered(runs: Runs) -> Iterator[Symptom]:
    """The ranks write their parts of one checkpoint into different folders.

    The folder's name holds the time or a random id, which each rank computes for itself. zdoctor
    shifts the clock on some ranks, because real ranks do not start in the same second.
    """
    trace = runs.first
    steps = {each.step for each in trace.all(StateSaved) if each.step}
    by_save: dict[tuple[int, Stack], dict[int, set[str]]] = {}
    for rank, _, event, _ in _uses(trace):
        is_temporary = event.path not in trace.written
        if event.action in ("write", "rename") and event.step in steps and not is_temporary:
            folders = by_save.setdefault((event.step, event.stack), {}).setdefault(rank, set())
            folders.add(os.path.dirname(event.path))
    for (_, stack), by_rank in by_save.items():
        (first, ours), *others = by_rank.items()
        for rank, theirs in others:
            if not any(_is_same_place(a, first, b, rank) for a in ours for b in theirs):
                clocks = runs.lines_matching(r"\bnow\(|strftime\(|time\.time\(\).*[/_-]|uuid\d\(")
                yield Symptom(
                    f"Rank {first} writes its part of a checkpoint to {display_path(min(ours))}, "
                    f"and rank {rank} to {display_path(min(theirs))}, so neither can be loaded.",
                    "choose the folder on rank 0 and broadcast it, or pass it in as an argument.",
                    [
                        *((at, "") for at in clocks[:1]),
                        *called(stack, "the checkpoint is saved here"),
                    ],
                    by_rank,
                )
                return


def _is_same_place(one: str, rank: int, other: str, other_rank: int) -> bool:
    """Return whether one folder is in the other, or the two differ only by the ranks' numbers."""
    pairs = zip(re.split(r"(\d+|/)", one), re.split(r"(\d+|/)", other), strict=False)
    return all(
        a == b or (a.isdigit() and b.isdigit() and int(a) - int(b) == rank - other_rank)
        for a, b in pairs
    )
