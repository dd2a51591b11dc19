"""Decides how a run ended: well, by the job's own fault, or at an obstacle of the rehearsal's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from zdoctor.log_analysis.signatures import Signature, match_error
from zdoctor.model.events import Backward, Blocked, Crashed, Exited, ShellFailed
from zdoctor.model.rehearsal import Obstacle
from zdoctor.model.trace import Crash, Deadlock, Process, Trace
from zdoctor.model.values import Location
from zdoctor.rehearsal import blame, deadlocks

# Gloo's errors after a peer has died, or has passed it a tensor of another size.
_FOLLOW_ON = re.compile(
    r"(closed|reset) by peer|Broken pipe|Socket closed|pair\.cc|Failed to recv|was shutdown"
)
_FOLLOW_ON_TYPES = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")
_LOG_LINES = 6
_SHELL_SYNTAX = re.compile(r"^(.+): line (\d+): ((?:syntax error|unexpected EOF).*)", re.MULTILINE)
_ARGUMENT_RULES = (
    *("unknown-key", "local-rank-not-accepted"),
    *("launcher-flag-after-script", "command-cut-short"),
)


def conclude(trace: Trace, status: int | None, log: str) -> None:
    """Set the trace's failure or obstacle. `status` is None if the run was stopped."""
    if blocked := trace.first(Blocked):
        trace.obstacle = Obstacle(*blocked)
        return
    labels = [each.facts["taught"] for each in trace.observed("labels")]
    if (
        labels
        and not all(labels)
        and (doubt := blame.tokenizer_doubt(trace, "a batch has no labels"))
    ):
        trace.obstacle = doubt
        # What the steps showed says nothing about the real job.
        trace.processes.clear()
        return
    crash, deadlock = _first_crash(trace), _deadlock(trace)
    if deadlock and not crash and (hidden := _hidden_crash(trace, deadlock)):
        crash, deadlock = hidden, None
    elif deadlock and crash and _is_before(crash, deadlock):
        deadlock = None
    if deadlock:
        trace.failure = deadlock
    elif crash:
        trace.obstacle = blame.obstacle_for(crash, trace)
        trace.failure = None if trace.obstacle else crash
    elif status is not None:
        _conclude_from_status(trace, status, log)


def _deadlock(trace: Trace) -> Deadlock | None:
    for ranks in trace.launches:
        is_cut_off = any(_is_follow_on(e) for each in ranks.values() for e in each.all(Crashed))
        found = deadlocks.find_mismatch(ranks)
        if found := found or deadlocks.find_hang(ranks, has_ended=is_cut_off):
            return found
    return None


def _is_before(crash: Crash, deadlock: Deadlock) -> bool:
    state = next(each for each in deadlock.states.values() if _has(deadlock.process, each))
    is_earlier = crash.process.time_of(crash.error) < deadlock.process.time_of(state)
    return is_earlier or not deadlock.is_mismatch


def _has(process: Process, event: object) -> bool:
    return any(each is event for each in process.events)


def _hidden_crash(trace: Trace, deadlock: Deadlock) -> Crash | None:
    """Return the exception whose handler made a call that the other ranks did not join."""
    for process in trace.processes:
        for state in (*deadlock.diverged.values(), *deadlock.states.values()):
            if _has(process, state):
                error = process.events[process.index_of(state) - 1]
                if isinstance(error, Crashed) and not _is_follow_on(error):
                    return _crash(error, (error.rank,), process)
    return None


def real_errors(trace: Trace) -> Iterator[tuple[Process, Crashed]]:
    for process in trace.processes:
        for error in process.all(Crashed):
            if error.is_final and not _is_follow_on(error):
                yield process, error


def _first_crash(trace: Trace) -> Crash | None:
    errors = sorted(real_errors(trace), key=lambda each: each[0].time_of(each[1]))
    if not errors:
        return None
    first = errors[0][1]
    same = [(p, e) for p, e in errors if (e.types, e.stack) == (first.types, first.stack)]
    process, error = min(same, key=lambda each: each[1].rank)
    return _crash(error, tuple(sorted({each.rank for _, each in same})), process)


def _crash(error: Crashed, ranks: tuple[int, ...], process: Process) -> Crash:
    known = _signature(error)
    details = (known.name, known.cause, known.fix, (known.name, *known.rules)) if known else ()
    return Crash(error, ranks, process, *details)


def _signature(error: Crashed) -> Signature | None:
    frames = "\n".join(f"{path} {function}" for path, _, function, _ in error.frames)
    found = match_error(f"{error.types[0]}: {error.message}", frames)
    # That signature only says where the error is, and advises a rehearsal.
    return found if found and found.name != "log/script-error" else None


def _is_follow_on(error: Crashed) -> bool:
    is_interrupt = error.types[0] in ("KeyboardInterrupt", "SignalException", "SIGTERMException")
    return (
        is_interrupt or error.types[0] in _FOLLOW_ON_TYPES or bool(_FOLLOW_ON.search(error.message))
    )


def _conclude_from_status(trace: Trace, status: int, log: str) -> None:
    exits = [(p, e) for p in trace.processes for e in p.all(Exited) if e.status]
    exits.sort(key=lambda each: each[0].time_of(each[1]))
    has_trained = trace.first(Backward) is not None
    for process, exited in exits:
        if exited.rejects_arguments:
            types, message = ["ArgumentError"], exited.message[:1500]
            error = Crashed(exited.rank, True, types, message, [], False, None, exited.stack)
            fix = "correct the command line, or add the option to the script's parser."
            trace.failure = Crash(
                error, (), process, "log/bad-arguments", None, fix, _ARGUMENT_RULES
            )
            return
    if status and (syntax := _SHELL_SYNTAX.search(log)) and os.path.isfile(syntax[1]):
        at = Location(os.path.abspath(syntax[1]), int(syntax[2]))
        error = Crashed(0, True, ["a shell error"], syntax[3], [], False, None, (at,))
        trace.failure = Crash(
            error,
            (),
            Process(),
            fix="correct the script; `bash -n` checks it.",
            rules=("unparsable-file",),
        )
        return
    is_whole = all(each.first(Exited) for ranks in trace.launches for each in ranks.values())
    if has_trained and is_whole and not status and not any(e.stack for _, e in exits):
        return
    ending = "\n".join([line for line in log.splitlines() if line.strip()][-_LOG_LINES:])
    ending = f" Its last output was:\n{ending}" if ending else ""
    failed = [*trace.all(ShellFailed)]
    missing = next((each for each in failed if each.status == 127), None)
    keep = "pass --keep DIR to read the whole log."
    if stopped := next((exited for _, exited in exits if exited.stack), None):
        reason = f"The job's own code exited with status {stopped.status}.{ending}"
        help = f"if the condition for this exit also holds in the real job, fix that; {keep}"
        trace.obstacle = Obstacle(reason, help, stopped.stack[0])
    elif missing:
        reason = f"A command of the job was not found here: {missing.command}"
        trace.obstacle = Obstacle(reason, "install it, or rehearse where the job runs.", missing.at)
    elif not is_whole:
        reason = f"A rank died in native code or by a signal, without a Python error.{ending}"
        help = f"this may come from running on the CPU, so try --gpus N; {keep}"
        trace.obstacle = Obstacle(reason, help)
    elif status:
        command = f"`{failed[-1].command}`" if failed else "The job"
        when = "after training" if has_trained else "before training"
        reason = f"{command} exited with status {status} {when}.{ending}"
        trace.obstacle = Obstacle(reason, keep, failed[-1].at if failed else None)
    else:
        reason = f"The job ended without a backward pass, so no training was checked.{ending}"
        help = f"give the script the arguments and the data that make it train; {keep}"
        trace.obstacle = Obstacle(reason, help, failed[0].at if failed else None)
