"""Rules for state that does not come back from a checkpoint as it was saved."""

from __future__ import annotations

import re
from collections.abc import Iterator

from zdoctor.model.events import (
    FileUsed,
    LoopEnded,
    ScheduleReplayed,
    StateSaved,
    TrainerStarted,
    Weights,
)
from zdoctor.model.trace import Runs, Trace
from zdoctor.parsers.files import display_path
from zdoctor.rules.base import Label
from zdoctor.rules.runtime.base import Symptom, called, here, runtime_rule, some

# A checkpoint in half precision, or of an average of the weights, differs by less than this share.
_ROUNDING = 0.1
# Below this, a schedule that has gone on by a step looks like one that has doubled.
_MIN_POSITION = 5
# Such a job computes its epoch from the step and the real length, which the short run upsets.
_EPOCH_FROM_STEP = r"(//|divmod\().*(len\(|per_epoch)"
_LOADS_BY_HAND = r"(\.copy_\(|\.data *=[^=]).*(\[|state|load|ckpt|checkpoint)"


def _loaded(runs: Runs) -> list[tuple[FileUsed, int]]:
    """Return the resumed run's reads of the first run's checkpoints, each with the step saved."""
    if not runs.resumed or not runs.resumed.steps:
        return []
    files = runs.first.checkpoint_files()
    reads = (each for each in runs.resumed.all(FileUsed) if each.action == "read" and not each.step)
    return [(each, files[each.path]) for each in reads if each.path in files]


def _labels(runs: Runs) -> list[Label]:
    assert runs.resumed
    loads = [e for e in runs.resumed.leader.observed("state-loaded") if not e.facts["step"]]
    saves = [each for each in runs.first.all(StateSaved) if each.step]
    return [
        *called(_loaded(runs)[-1][0].stack, "the checkpoint is read here"),
        *(x for each in loads[-1:] for x in here(each.stack, "the weights are loaded here")),
        *(x for each in saves[:1] for x in here(each.stack, "it is saved here")),
    ]


@runtime_rule("error", "start", confirms="wrapper-prefix-in-checkpoint resume-loads-into-wrapper")
def load_matches_nothing(runs: Runs) -> Iterator[Symptom]:
    """`load_state_dict(strict=False)` matches none of the keys, so nothing is loaded."""
    for trace in runs.judged:
        for seen in trace.observed("state-loaded"):
            facts = seen.facts
            is_unmatched = facts["unexpected"] == facts["given"] > 0 and facts["missing"]
            if is_unmatched and not facts["package"]:
                given, expected = facts["examples"]
                yield Symptom(
                    f"None of the {facts['given']} keys matches {facts['model']}, which keeps its "
                    f"weights: the state dict has {given}, and the model expects {expected}.",
                    "save and load the same module, with or without its wrapper, and be strict.",
                    called(seen.stack, ""),
                    trace.ranks,
                )
                return


@runtime_rule(
    "error", "resume", explained_by="load-matches-nothing checkpoint-incomplete replicas-diverge"
)
def resume_loses_weights(runs: Runs) -> Iterator[Symptom]:
    """After a resume, parameters are back at their initial values, or at new random ones."""
    if not (loaded := _loaded(runs)) or not runs.resumed:
        return
    for rank, process in runs.resumed.ranks.items():
        resumed = process.weights_by_step().get(0)
        history = runs.first.ranks.get(rank, runs.first.leader).weights_by_step()
        saved = history.get(step := max(step for _, step in loaded))
        if not (resumed and saved and 0 in history):
            continue
        if lost := _lost(resumed, saved, history):
            yield Symptom(
                f"After the resume, {len(lost)} of {len(resumed.digests)} parameters do not have "
                f"the values that they had at step {step}: {some(lost)}.",
                "save every trained module, and load it into the model that then trains.",
                _labels(runs),
                [rank],
            )
            return


def _lost(resumed: Weights, saved: Weights, history: dict[int, Weights]) -> list[str]:
    if not resumed.digests.keys().isdisjoint(saved.digests):
        return [name for name in resumed.digests if _is_lost(name, resumed, saved, history)]
    # The resumed model is wrapped differently, so its parameters can be known only by value.
    trained = {digest for step in history if step for digest in history[step].digests.values()}
    is_alike = len(resumed.digests) == len(saved.digests)
    return [*resumed.digests] if is_alike and trained.isdisjoint(resumed.digests.values()) else []


def _is_lost(name: str, resumed: Weights, saved: Weights, history: dict[int, Weights]) -> bool:
    values = resumed.samples[name]
    seen = [each for each in history.values() if len(each.samples.get(name, ())) == len(values)]
    if saved not in seen or resumed.digests[name] == saved.digests[name]:
        return False
    if resumed.digests[name] == seen[0].digests[name]:
        return seen[0].samples[name] != saved.samples[name]
    scale = max(abs(value) for each in (resumed, *seen) for value in each.samples[name])
    return all(
        max(abs(a - b) for a, b in zip(values, each.samples[name], strict=True)) > _ROUNDING * scale
        for each in seen
    ) and seen[0].samples[name] != [0.0] * len(values)


@runtime_rule("warning", "resume", explained_by="resume-loses-weights")
def resume_loses_average(runs: Runs) -> Iterator[Symptom]:
    """A moving average of the weights is saved, but a resume never loads it, so it starts over."""
    if not _loaded(runs) or not runs.resumed or runs.lines_matching(_LOADS_BY_HAND):
        return
    following = {e.stack for e in runs.first.observed("copy-saved") if e.facts["has_changed"]}
    again = [each for each in runs.resumed.observed("copy-saved") if each.stack in following]
    for seen in [each for each in again if not each.facts["was_loaded"]][:1]:
        yield Symptom(
            f"This second {seen.facts['model']} changes during training and is saved, but the "
            "resumed job never loads it, so all that it had gathered is lost.",
            "load its state dict when the job resumes.",
            [*called(seen.stack, ""), *_labels(runs)[:1]],
            runs.resumed.ranks,
        )


@runtime_rule(
    "error",
    "resume",
    confirms="optimizer-state-not-loaded nvme-resume-drops-optimizer "
    "sharded-resume-drops-optimizer",
    explained_by="resume-loses-weights load-matches-nothing",
)
def resume_loses_optimizer(runs: Runs) -> Iterator[Symptom]:
    """After a resume, the optimizer starts without its moments or momentum.

    The loss then jumps, and the run leaves the path that it would have taken.
    """
    if not _loaded(runs) or not runs.resumed:
        return
    for rank, process in runs.resumed.ranks.items():
        before = runs.first.ranks.get(rank, runs.first.leader)
        for number in process.optimizers():
            taken = [each for each in process.all_steps_of(number) if not each.is_skipped]
            saved_at = max(step for _, step in _loaded(runs))
            steps = [e for e in before.all_steps_of(number) if e.step <= saved_at + 1]
            if taken and taken[0].had_state is False and any(each.had_state for each in steps):
                yield Symptom(
                    f"The resumed {taken[0].name} takes its first step on rank {rank} with no "
                    f"state, although it had that of {saved_at} steps when the job saved.",
                    "save the optimizer's state, and load it into the optimizer that then steps.",
                    _labels(runs),
                    [rank],
                )
                return


@runtime_rule("error", "resume", explained_by="resume-loses-weights resume-restarts-steps")
def resume_loses_schedule(runs: Runs) -> Iterator[Symptom]:
    """After a resume, the learning rate schedule starts again, or is twice as far as it was."""
    if not (loaded := _loaded(runs)) or not runs.resumed:
        return
    saved_at = max(step for _, step in loaded)
    before = [each for each in runs.first.leader.all_steps_of(0) if not each.is_skipped]
    after = [each for each in runs.resumed.leader.all_steps_of(0) if not each.is_skipped]
    saved = next((each for each in reversed(before) if each.step <= saved_at), None)
    if not saved or len(after) < 2 or len(before) < 3 or saved.step <= before[2].step:
        return
    # The first step may still have the rate that came back with the optimizer's state.
    old, new = before[1].learning_rates, after[1].learning_rates
    repeats_rates = old == new != saved.learning_rates
    # A LambdaLR may be built anew with an offset in its function.
    has_offset = any(each.name == "LambdaLR" for each in runs.first.all(ScheduleReplayed))
    positions = before[0].scheduler_positions
    restarts = after[0].scheduler_positions == positions != saved.scheduler_positions
    made = [x for e in runs.first.all(ScheduleReplayed) for x in here(e.stack, "the scheduler")]
    for was, now in zip(saved.scheduler_positions, after[0].scheduler_positions, strict=False):
        if was >= _MIN_POSITION and 2 * was <= now <= 2 * (was + was / saved.step) + 2:
            steps = [(at, "") for at in runs.lines_matching(r"sched\w*\.step\(")[:2]]
            yield Symptom(
                f"The schedule was at position {was} when the job saved, and resumes at {now}. It "
                "is restored, and then also stepped forward.",
                "either load the scheduler's state or step it forward, and not both.",
                [*steps, *_labels(runs)[:1], *made[:1]],
                runs.resumed.ranks,
            )
            return
    if repeats_rates or (restarts and not has_offset and runs.first.has(ScheduleReplayed)):
        yield Symptom(
            f"The job saved at step {saved_at}, but the resumed schedule is back at its start.",
            "save and load the scheduler's state, or compute the rate from the restored step.",
            [*_labels(runs), *made[:1]],
            runs.resumed.ranks,
        )


@runtime_rule("error", "resume", explained_by="resume-loses-weights resume-picks-old-checkpoint")
def resume_restarts_steps(runs: Runs) -> Iterator[Symptom]:
    """A resumed job counts its steps from 0 again, and overwrites its earlier checkpoints."""
    if not (loaded := _loaded(runs)) or not runs.resumed:
        return
    saved_at, files = max(step for _, step in loaded), runs.first.checkpoint_files()
    trainer = runs.resumed.first(TrainerStarted)
    first_step = min(files.values())
    again = [
        path
        for path in runs.resumed.checkpoint_files()
        if files.get(path) == first_step < saved_at and _older_and_newer(path, files)
    ]
    if trainer and not trainer.first_step:
        effect = "the Trainer starts at step 0"
    elif again and not trainer and not runs.lines_matching(_EPOCH_FROM_STEP):
        effect = f"it counts from the start again, and overwrites {display_path(again[0])}"
    else:
        return
    yield Symptom(
        f"The resumed job loads the checkpoint of step {saved_at}, but {effect}.",
        "restore the step and the epoch along with the weights.",
        _labels(runs),
        runs.resumed.ranks,
    )


@runtime_rule("error", "resume")
def resume_shortens_epochs(runs: Runs) -> Iterator[Symptom]:
    """A resumed job skips the batches that it has seen in every epoch, not only in its first."""
    if not _loaded(runs) or not runs.resumed:
        return
    before, after = (
        [each for each in trace.leader.all(LoopEnded) if each.kind == "steps" and each.length]
        for trace in (runs.first, runs.resumed)
    )
    lengths = {(each.at, each.length or 0) for each in before}
    if len(lengths) == 1 and len(after) > 1 and len({(e.at, e.length) for e in after}) == 1:
        [(at, length)] = lengths
        if after[0].at == at and (after[0].length or 0) < length:
            skips = [(each, "this may skip them") for each in runs.lines_matching(r"skip|islice")]
            yield Symptom(
                f"After the resume, every epoch has {after[0].length:,} batches, not {length:,}.",
                "skip the batches that were seen only in the first epoch after the resume.",
                [(at, ""), *skips[:1]],
                runs.resumed.ranks,
            )


def _older_and_newer(path: str, files: dict[str, int]) -> list[str]:
    """Return the other checkpoints whose paths differ from this one only in their numbers."""
    pattern = re.sub(r"\d+", "#", path)
    return [p for p in files if re.sub(r"\d+", "#", p) == pattern and files[p] != files[path]]


@runtime_rule("warning", "resume")
def resume_picks_old_checkpoint(runs: Runs) -> Iterator[Symptom]:
    """The job looks for its newest checkpoint and finds an older one.

    The usual cause is sorting the names as text, where "step-8" comes after "step-12".
    """
    if not (loaded := _loaded(runs)) or not runs.resumed or _is_told_where(runs.resumed, loaded):
        return
    files = runs.first.checkpoint_files()
    read, step = max(loaded, key=lambda each: each[1])
    newer = [path for path in _older_and_newer(read.path, files) if files[path] > step]
    # A choice by a metric, or from a file that names the checkpoint, is not in the names' order.
    if newer and max([read.path, *newer]) == read.path:
        sorts = runs.lines_matching(r"(sorted|max)\(.*(glob|listdir|iterdir|ckpt|checkpoint)")
        yield Symptom(
            f"The job resumes from {display_path(read.path)}, although "
            f"{display_path(max(newer, key=files.__getitem__))} is newer.",
            "sort the checkpoints by their step as a number.",
            [*((at, "") for at in sorts[:1]), *_labels(runs)],
            runs.resumed.ranks,
        )


def _is_told_where(resumed: Trace, loaded: list[tuple[FileUsed, int]]) -> bool:
    return any(word.rstrip("/") in read.path for word in resumed.arguments for read, _ in loaded)
