"""Rules for ranks that would wait for each other until NCCL's timeout."""

from __future__ import annotations

from collections.abc import Iterator

from zdoctor.model.events import Collective, Decided, Exited, Forced, Noted, Stalled
from zdoctor.model.probe import named_ranks
from zdoctor.model.trace import Deadlock, Runs, Trace
from zdoctor.model.values import Unknown
from zdoctor.rules.base import Label
from zdoctor.rules.runtime.base import Symptom, called, here, line_of, runtime_rule

State = Collective | Stalled | Exited
_ON_SOME_RANKS = (
    "collective-on-some-ranks save-on-some-ranks sharded-forward-on-some-ranks "
    "loop-left-on-some-ranks step-skipped-on-some-ranks collective-depends-on-data "
    "ddp-forward-on-some-ranks monitored-metric-not-synced training-step-returns-none "
    "stop-flag-on-some-ranks decoding-ends-on-some-ranks"
)


@runtime_rule("error", None, confirms=_ON_SOME_RANKS, explained_by="uneven-batches")
def job_hangs(runs: Runs) -> Iterator[Symptom]:
    """Some ranks wait in a collective that the others never call, or call differently.

    zdoctor records every collective before it runs, including those inside DDP, FSDP and DeepSpeed,
    and compares the ranks' sequences. Under NCCL the job would hang until the timeout, or exchange
    the wrong tensors without an error.
    """
    for trace in runs.judged:
        if isinstance(deadlock := trace.failure, Deadlock):
            text, labels = _describe(deadlock, trace)
            fix = "make every rank call the same collectives, in the same order."
            if _differs_only_in_size(deadlock):
                fix = "give the tensor the same shape and dtype on every rank, by padding it."
            yield Symptom(text, fix, labels, deadlock.states)


@runtime_rule("warning", "step", confirms=_ON_SOME_RANKS)
def branch_splits_ranks(runs: Runs) -> Iterator[Symptom]:
    """A condition can turn out differently on some ranks, and the job then hangs.

    A test of a rank's own loss or metric agrees on all ranks for the first steps, and splits them
    hours later. So zdoctor runs the job again with the outcome reversed on one rank. It does so
    only if the compared values differ between the ranks, or if only some ranks make the test.
    """
    for trace in runs.trials:
        if not isinstance(deadlock := trace.failure, Deadlock):
            continue
        forced = [(rank, e) for rank, process in trace.ranks.items() for e in process.all(Forced)]
        stages = {each.at for each in trace.all(Decided) if each.kind == "stage"}
        if all(each.at in stages for _, each in forced):
            continue
        rank, last = max(forced, key=lambda each: trace.ranks[each[0]].time_of(each[1]))
        testers = [
            rank
            for rank, process in runs.first.ranks.items()
            if any(each.at == last.at for each in process.all(Decided))
        ]
        why = "This condition depends on values that differ between the ranks."
        if len(testers) < trace.world_size:
            why = f"This condition is tested only on {named_ranks(testers or [rank])}."
        text, labels = _describe(deadlock, trace)
        earlier = [(each.at, "this condition was reversed too") for _, each in forced]
        yield Symptom(
            f"{why} With its outcome reversed on rank {rank}, the job hung. {text}",
            "reduce the value over all ranks before the test, or broadcast the decision.",
            [(last.at, "the ranks can disagree here"), *labels, *earlier],
            deadlock.states,
        )


@runtime_rule("error", "epoch-end")
def uneven_batches(runs: Runs) -> Iterator[Symptom | Unknown]:
    """The ranks have different numbers of batches, so the job hangs where the first one runs out.

    zdoctor counts each rank's batches at the real size. If they differ, it runs the loop with one
    more iteration on the ranks that have more, and reports only if the job then hangs.
    """
    first = runs.first
    hung = [t for t in (first, *runs.trials) if isinstance(t.failure, Deadlock)]
    for trace in (each for each in hung if not each.plan.forced):
        for loops in first.uneven_loops():
            assert isinstance(trace.failure, Deadlock)
            if trace is first and any(each.was_cut for each in loops.values()):
                continue
            if first.real_world_size != first.world_size:
                yield Unknown(f"the numbers of batches on {first.real_world_size} ranks")
                return
            lengths = {rank: loop.length or 0 for rank, loop in loops.items()}
            short, long = (pick(lengths, key=lengths.__getitem__) for pick in (min, max))
            text, labels = _describe(trace.failure, trace)
            yield Symptom(
                f"This loop has {lengths[short]} iterations on rank {short} and {lengths[long]} on "
                f"rank {long}, so the job hangs when the shorter one ends. {text}",
                "give all ranks as many batches: pad or trim the data to a multiple of the ranks.",
                [(loops[short].at, "the ranks' lengths differ"), *labels],
                loops,
            )
            return


def _differs_only_in_size(deadlock: Deadlock) -> bool:
    calls = [each for each in deadlock.states.values() if isinstance(each, Collective)]
    is_alike = len({(each.op, each.stack, each.within) for each in calls}) == 1
    return deadlock.is_mismatch and is_alike and len({each.size for each in calls}) > 1


def _grouped(states: dict[int, State]) -> list[tuple[State, list[int]]]:
    """Group the ranks by what they do. Those that left the common path come first."""
    groups: dict[object, tuple[State, list[int]]] = {}
    for rank, state in sorted(states.items()):
        key = state[:1] + state[3:] if isinstance(state, Collective) else (type(state), state.stack)
        groups.setdefault(key, (state, []))[1].append(rank)

    def order(group: tuple[State, list[int]]) -> tuple[bool, bool, int]:
        state, ranks = group
        return isinstance(state, Exited), bool(getattr(state, "within", "")), len(ranks)

    return sorted(groups.values(), key=order)[:3]


def _doing(state: State, ranks: list[int], shows_size: bool) -> str:
    verb = "waits" if len(ranks) == 1 else "wait"
    if isinstance(state, Exited):
        return f"{named_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} exited"
    if isinstance(state, Stalled):
        what = state.where.rpartition(":")[2]
    else:
        what = state.op + f" of {state.size} values" * bool(shows_size and state.size)
        what += f" from rank {state.root}" * (shows_size and state.root is not None)
        what += f" in {state.within}" * bool(state.within)
    place = f" at {line_of(state.stack[0])}" if state.stack else ""
    return f"{named_ranks(ranks)} {verb} in {what}{place}"


def _describe(deadlock: Deadlock, trace: Trace) -> tuple[str, list[Label]]:
    """Return what each rank does, and the lines of it."""
    groups = _grouped(deadlock.states)
    operations = [getattr(state, "op", None) for state, _ in groups]
    shows_size = len(set(operations)) < len(operations)
    text = "; ".join(_doing(state, ranks, shows_size) for state, ranks in groups)
    text = f"{text[0].upper()}{text[1:]}."
    labels: list[Label] = []
    if earlier := _grouped({**deadlock.diverged}):
        places = [f"{named_ranks(r)} at {line_of(s.stack[0])}" for s, r in earlier if s.stack]
        text += f" Before that, calls from different lines were paired: {' and '.join(places)}."
    for state, ranks in (*earlier, *groups):
        labels += called(state.stack, f"{named_ranks(ranks)} got here")
    causes = [*_on_some_ranks(trace)]
    is_one_line = len({state.stack[:1] for state, _ in groups if state.stack}) == 1
    return text, [*causes, *labels] if is_one_line else [*labels, *causes]


def _on_some_ranks(trace: Trace) -> Iterator[Label]:
    """Yield the calls that only some ranks made, and whose collectives a Trainer makes later."""
    ranks: dict[Noted, list[int]] = {}
    for rank, process in trace.ranks.items():
        for note in dict.fromkeys(process.all(Noted)):
            if note.kind in ("log", "stop"):
                ranks.setdefault(note, []).append(rank)
    for note, found in ranks.items():
        if len(found) < trace.world_size:
            verb = "logs" if note.kind == "log" else "sets"
            yield from here(note.stack, f"{note.detail}: only {named_ranks(found)} {verb} it")
