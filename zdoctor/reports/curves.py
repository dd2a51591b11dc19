"""Draws a probe run's loss curve on top of its reference curve, as SVG."""

from __future__ import annotations

from collections.abc import Sequence

from zdoctor.model.probe import RunResult

_WIDTH, _HEIGHT = 440, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 430, 10, 186
_GRID_LINES = 4


def svg(run: RunResult) -> str:
    """Return the chart, or an empty string for a run that took no step."""
    if not run.losses:
        return ""
    every = [*run.losses, *run.reference_losses, *run.resumed_losses]
    # The axis spans at least a tenth of the loss, so that a flat loss looks flat.
    span = max(max(every) - min(every), abs(max(every)) / 10, 1e-9)
    low = (max(every) + min(every) - span) / 2
    steps = max(len(run.losses), len(run.reference_losses), 2)

    def x(step: int) -> float:
        return round(_LEFT + (step - 1) / (steps - 1) * (_RIGHT - _LEFT), 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (loss - low) / span * (_BOTTOM - _TOP), 1)

    def line(kind: str, losses: Sequence[float]) -> str:
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in enumerate(losses, 1))
        return f'<polyline class="{kind}" points="{points}"/>'

    parts = []
    for loss in (low + span * index / _GRID_LINES for index in range(_GRID_LINES + 1)):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(loss)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(loss) + 4:.1f}" class="end">{loss:.3g}</text>')
    for step in (1, *range(10, steps + 1, 10)):
        parts.append(f'<text x="{x(step)}" y="{_BOTTOM + 16}">{step}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 3}">step</text>')
    parts += [line("reference", run.reference_losses), line("run", run.losses)]
    first_resumed = run.resumed_at or len(run.losses) - len(run.resumed_losses)
    for step, loss in enumerate(run.resumed_losses, first_resumed + 1):
        parts.append(f'<circle class="resumed" cx="{x(step)}" cy="{y(loss)}" r="3.5"/>')
    label = f"The loss goes from {run.losses[0]:.3g} to {run.losses[-1]:.3g}"
    box = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}"'
    return f"<svg {box}>{''.join(parts)}</svg>"
