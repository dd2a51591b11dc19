"""Splits a model into FSDP's units, and finds where a pass enters and leaves each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from zdoctor.estimation.trace import Segment, Trace
from zdoctor.memory.job import Job

ROOT = 0


class Units(NamedTuple):
    """The unit of each parameter, and the units that stay gathered until their backward pass."""

    of_parameter: list[int]
    kept: set[int]


class Visit(NamedTuple):
    """A segment, with the units that start before it and end after it."""

    segment: Segment
    entered: list[int]
    left: list[int]


def split(trace: Trace, job: Job) -> Units:
    """A parameter belongs to the innermost wrapped module around it, or else to the root."""
    wrapped = dict.fromkeys(_wrapped_modules(trace, job))
    numbers = {name: number for number, name in enumerate(wrapped, ROOT + 1)}
    of_parameter = [
        next((numbers[name] for name in _lineage(each.module) if name in numbers), ROOT)
        # The modules that share a tied weight have only the root in common.
        if each.names == 1
        else ROOT
        for each in trace.parameters
    ]
    head = {numbers[trace.head]} if job.fsdp.splits_root and trace.head in numbers else set()
    return Units(of_parameter, {ROOT} | head)


def _wrapped_modules(trace: Trace, job: Job) -> Iterator[str]:
    options = job.fsdp
    if options.splits_root and job.strategy == "fsdp2":
        yield from filter(None, (trace.embedding, trace.head))
    if not options.wraps_blocks:
        return
    if job.adapter and job.strategy == "fsdp1":
        # PEFT's wrap policy, without which the frozen weights would get gradients too.
        yield from (each.module for each in trace.parameters if each.is_trainable)
    if options.min_parameters:
        sizes: Counter[str] = Counter()
        for each in trace.parameters:
            sizes[each.module] += each.numel
        for name, cls in trace.classes.items():
            if name and sizes[name] >= options.min_parameters and cls != "ModuleList":
                yield name
            elif name:
                sizes[name.rpartition(".")[0]] += sizes[name]
    else:
        named = [name for name, cls in trace.classes.items() if cls in options.classes]
        yield from named or trace.blocks


def _lineage(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def visits(segments: list[Segment], units: Units) -> list[Visit]:
    """A unit lasts from its first to its last use or gradient, and the root for the whole pass."""
    first, last = {ROOT: 0}, {}
    for position, segment in enumerate(segments):
        for index in segment.uses if segment.gradient is None else (segment.gradient,):
            first.setdefault(units.of_parameter[index], position)
            last[units.of_parameter[index]] = position
    last.pop(ROOT, None)
    last[ROOT] = len(segments) - 1
    result = [Visit(segment, [], []) for segment in segments]
    for unit, position in first.items():
        result[position].entered.append(unit)
    for unit, position in last.items():
        result[position].left.append(unit)
    return result
