"""The text report of `zdoctor estimate`, and the wording that the other formats share with it."""

from __future__ import annotations

from collections.abc import Iterator

from tabulate import tabulate

from zdoctor.model.environment import gibibytes
from zdoctor.model.estimate import PARTS, Change, EstimateResult, GpuEstimate, Suggestion
from zdoctor.reports import check_text, terminal
from zdoctor.reports.color import Paint, plain
from zdoctor.reports.terminal import paragraph, printable, section

ASSUMED, NOT_MODELLED = "Assumed", "Not modelled or not known"
SUGGESTED = "Changes that fit, the least costly first"
_BAR_WIDTH = 80
# The letter of each stretch of the bar. They tell the stretches apart where there is no colour.
_LETTERS = dict(zip((*PARTS, "cached", "context", "free"), "PGOAX-#.", strict=True))
_TITLES = {"cached": "cached by the allocator", "context": "used by CUDA"}


def render(result: EstimateResult, paint: Paint = plain) -> str:
    headings, rows = table(result)
    columns = ("left", *["right"] * (len(headings) - 2), "left")
    grid = tabulate(rows, headings, disable_numparse=True, colalign=columns)
    advice = [
        line
        for number, each in enumerate(result.suggestions, 1)
        for line in (
            f"  {number}. {outcome(each)}",
            *(line for c in each.changes for line in paragraph(f"- {edit(c)}", " " * 5, 2)),
        )
    ]
    left_out = check_text.listed([*map(str, result.not_modelled)])
    return terminal.page(
        [
            [line for text in context(result) for line in paragraph(text, "")],
            ["One rank's GPU memory, in GiB:", *(line.rstrip() for line in grid.split("\n"))],
            bar(result.gpu, paint),
            [line for text in host_and_disk(result) for line in paragraph(text, "", 2)],
            section(f"{ASSUMED}:", check_text.listed(result.assumptions), paint),
            section(f"{NOT_MODELLED}:", left_out, paint, "unknown"),
            section(f"{SUGGESTED}:", advice, paint),
            terminal.titled(_title(result), " ".join(result.reasons), result.status, paint, "", 2),
        ]
    )


def _title(result: EstimateResult) -> str:
    doubt = {"fits": "too-low", "too-big": "too-high"}.get(result.verdict)
    is_in_doubt = any(each.direction == doubt for each in result.not_modelled)
    caveat = ", apart from what is not modelled" * is_in_doubt
    return f"{result.verdict.replace('-', ' ').upper()}{caveat}:"


def verdict(result: EstimateResult) -> str:
    return printable(f"{_title(result)} {' '.join(result.reasons)}")


def context(result: EstimateResult) -> list[str]:
    total, trainable = result.parameters, result.trainable_parameters
    share = "all" if trainable == total else f"{trainable:,}"
    return [f"{result.model}: {total:,} parameters, {share} trainable", "; ".join(result.settings)]


def table(result: EstimateResult) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            phase.name.replace("-", " "),
            *(
                f"{size / 2**30:.{_decimals(result.gpu)}f}"
                for size in (*phase[1:3], *phase.parts.values())
            ),
            phase.moment.removeprefix("the ").split(" ")[0],
        ]
        for phase in result.gpu.phases
    ]
    return ["phase", "allocated", "reserved", *PARTS, "peak in"], rows


def _decimals(gpu: GpuEstimate) -> int:
    return 1 if gpu.allocated_bytes >= 4 << 30 else 3


def stretches(gpu: GpuEstimate) -> Iterator[tuple[str, str, int]]:
    """Yield the name, the title and the bytes of each stretch of the bar that is not empty."""
    cached = gpu.reserved_bytes - gpu.allocated_bytes
    sizes = {"context": gpu.context_bytes, **gpu.parts}
    # A full GPU makes the allocator return its cache, so that never reaches past the capacity.
    room = cached if gpu.capacity_bytes is None else gpu.capacity_bytes - sum(sizes.values())
    sizes |= {"cached": min(cached, room), "free": room - cached}
    return ((name, _TITLES.get(name, name), size) for name, size in sizes.items() if size > 0)


def bar(gpu: GpuEstimate, paint: Paint = plain) -> list[str]:
    """Draw the peak as one stacked bar, with a mark at the GPU's capacity."""
    found = [*stretches(gpu)]
    whole, drawn, total, cells = sum(size for *_, size in found), 0, 0, ""
    for name, _, size in found:
        total += size
        width = round(total / whole * _BAR_WIDTH) - drawn
        cells += paint(name, _LETTERS[name] * width) if width else ""
        drawn += width
    lines = [f"[{cells}]"]
    if gpu.capacity_bytes is not None:
        column = min(round(gpu.capacity_bytes / whole * _BAR_WIDTH), _BAR_WIDTH) + 1
        name = printable(f"{gpu.name}, {gibibytes(gpu.capacity_bytes)}")
        is_left = column > len(name)
        lines.append(f"{name} ^".rjust(column + 1) if is_left else f"{' ' * column}^ {name}")
    keys = [
        f"{paint(name, _LETTERS[name])} {title} {gibibytes(size)}" for name, title, size in found
    ]
    return [*lines, *("   ".join(keys[start : start + 3]) for start in range(0, len(keys), 3))]


def host_and_disk(result: EstimateResult) -> list[str]:
    host, saved = result.host, result.checkpoint
    phases = ", ".join(f"{gibibytes(each.peak_bytes)} {each.name}" for each in host.phases)
    limit = f", of {gibibytes(host.capacity_bytes)}" if host.capacity_bytes else ""
    kept = f"; the {saved.kept} that are kept take {gibibytes(saved.kept_bytes)}"
    free = f"; {gibibytes(saved.free_bytes)} is free for {saved.folder}" if saved.free_bytes else ""
    return [
        f"Host memory of a node: {phases}{limit}.",
        f"A checkpoint: {gibibytes(saved.bytes)}{kept * ((saved.kept or 1) > 1)}{free}.",
    ]


def outcome(suggestion: Suggestion) -> str:
    return (
        f"{gibibytes(suggestion.allocated_bytes)} on each GPU "
        f"({gibibytes(suggestion.reserved_bytes)} reserved), {gibibytes(suggestion.host_bytes)} "
        "on a node's host:"
    )


def edit(change: Change) -> str:
    return f"{change.at.path}:{change.at.line}: {change.what}" if change.at else change.what


def advice(suggestion: Suggestion) -> str:
    """Return a suggestion on one line."""
    return f"{outcome(suggestion)} {'; '.join(map(edit, suggestion.changes))}"
