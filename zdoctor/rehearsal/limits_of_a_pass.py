"""Says what a rehearsal could not check, so that a pass is not taken for more than it is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from zdoctor.model import events
from zdoctor.model.findings import Undecided
from zdoctor.parsers.files import display_path
from zdoctor.rehearsal.session import Session


def describe(session: Session, undecided: Iterable[Undecided]) -> Iterator[str]:
    first = session.runs.first
    if not first.steps:
        return
    if first.plan.device == "cpu":
        yield "GPU memory: see `zdoctor estimate`."
        yield "GPU kernels and the network between nodes: see `zdoctor probe`."
    if first.real_world_size != first.world_size:
        real = f"{first.real_world_size} ranks" if first.real_world_size else "more ranks"
        yield f"Sizes that divide by {first.world_size} but not by {real}: pass --cpu N."
    if first.world_size == 1:
        yield "Whether ranks agree: the job ran as one process."
    elif first.is_model_parallel:
        yield "Whether the ranks get different data: the job has groups of model-parallel ranks."
    if first.first(events.ModelShrunk):
        yield "What depends on the pretrained weights' values: the model had random ones."
    if first.observed("made-up-tokenizer"):
        yield "The labels, the chat template and the lengths in tokens: the tokenizer was made up."
    has_scheduler = any(each.scheduler_positions for each in first.steps)
    if first.is_complete and has_scheduler and not first.first(events.ScheduleReplayed):
        yield "The learning rate schedule: its values over the real length could not be computed."
    for each in undecided:
        yield f"{each.rule}: it depends on {each.needs}."
    for site in session.untried:
        path, line, _ = site.rsplit(":", 2)
        yield f"Whether ranks can part ways at {display_path(path)}:{line}: it was not tried."
    for trace in session.runs.judged:
        for failed in trace.all(events.RecorderFailed):
            yield f"What the recorder of {failed.recorder} would see: it raised {failed.error}."
