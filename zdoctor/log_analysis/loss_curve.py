"""Track the loss in a log, and the steps that were skipped because gradients overflowed."""

from __future__ import annotations

import math
import re
from collections import deque
from dataclasses import dataclass, field
from itertools import chain, islice

from zdoctor.log_analysis.prefixes import Origin

_NUMBER = r"[-+]?(?:\d{1,20}\.?\d{0,20}(?:e[-+]?\d{1,3})?|nan|inf)(?![\w/])"
_LOSS = re.compile(
    r"(?:(?<![\w/])|(?<=train[_/])|(?<=total_)|(?<=training_))(?<!validation )(?<!val )(?<!eval )"
    rf"loss(?:_step)?[\"']?(?: ?[:=] *| )(?:tensor\()?[\"']?({_NUMBER})"
)
# In a long stretch of lines, the bytes that are read at each end, and searched for progress.
_END_BYTES, _COUNTED_BYTES = 2048, 1 << 15
# Step counters, starting with the one most likely to count optimizer steps.
_STEPS = (
    re.compile(
        r"(?:(?<![a-z_])|(?<=global_))(?:step|iteration|iter)[\"']?[ =:\[]{1,12}(\d{1,12})\b"
    ),
    re.compile(r"-(\d{1,12})batch:"),
    re.compile(r"[| ](\d{1,12})/\d{1,12} \["),
)
# Each group names one way in which a trainer reports skipped steps.
_SKIPS = re.compile(
    r"(?P<deepspeed>overflow! (?:rank 0 )?skipping step)"
    r"|grad overflow on iteration:? (?P<iteration>\d{1,12})"
    r"|(?P<scaler>overflow detected|gradient overflow\.)"
    r"|(?P<espnet>the grad norm is \S{1,8} skipping|grad norm is nan\. do not update)"
    r"|(?P<metrics>\"skipped\": true)"
    r"|(?P<norm>grad(?:ient)?_norm\W{1,5}(?:nan|inf))"
    r"|skipped=(?P<total>\d{1,12}), lr="
    r"|number of skipped iterations: +(?P<interval>[1-9]\d{0,11})"
)
_SCALE = re.compile(r"(?:attempted|reducing dynamic) loss scale(?::| from) (\d{1,40})")
_NEXT_SCALE = re.compile(r"(?:reducing|\d) to (\d{1,40})")
_PROGRESS_FORMS = (
    *(r"loss\W{1,4}\d", "it/s", "s/it"),
    *(rf"{word}\W{{1,3}}\d" for word in ("step", "epoch", "iter(?:ation)?")),
)
_PROGRESS = re.compile("|".join(_PROGRESS_FORMS))
# On a long text, one search for each is several times faster than a search for all.
_PROGRESS_BYTES = [re.compile(form.encode()) for form in _PROGRESS_FORMS]
# A streak ends after this many steps without a skip, or this many losses if steps are not numbered,
# or this many log lines.
_CLEAN_STEPS, _CLEAN_LOSSES, _CLEAN_LINES = 20, 10, 5000
_WINDOW = 10
MIN_SKIPS = 10


@dataclass
class Losses:
    """The first and the last few values of a series of losses."""

    first: list[float] = field(default_factory=list)
    last: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    count: int = 0

    def add(self, loss: float) -> None:
        self.count += 1
        self.last.append(loss)
        if len(self.first) < _WINDOW:
            self.first.append(loss)

    @property
    def ends(self) -> tuple[float, float]:
        """The mean loss at the start and at the end of the series."""
        size = max(min(self.count // 3, _WINDOW), 1)
        return sum(self.first[:size]) / size, sum([*self.last][-size:]) / size

    @property
    def is_flat(self) -> bool:
        """Whether the loss fell by less than 3%, rose, or ended at zero or NaN."""
        if self.count < 3:
            return False
        start, end = self.ends
        return end == 0 or not end < start - 0.03 * abs(start)


@dataclass
class SkipStreak:
    """A stretch of training in which steps are skipped frequently."""

    line: int
    text: str
    # The group of `_SKIPS` and the process to count. Several ranks and libraries may report the
    # same skip, so only the first source is counted.
    source: tuple[str, Origin]
    last_line: int
    skips: int = 0
    steps: int = 0
    losses: Losses = field(default_factory=Losses)
    first_scale: int | None = None
    last_scale: int | None = None
    skips_since_numbered_step: int = 0
    # The steps and the logged losses since the last skip.
    steps_since: int = 0
    losses_since: int = 0
    is_over: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether the log reports each skip as it happens, rather than periodic totals."""
        return self.source[0] not in ("total", "interval")

    @property
    def observed_steps(self) -> int:
        """The number of steps for which the log would have reported a skip."""
        is_sampled = self.source[0] == "norm" or not self.steps
        return max(self.losses.count if is_sampled else self.steps, self.skips)

    @property
    def is_ongoing(self) -> bool:
        """Whether the last skip is recent, compared with the usual gap between skips."""
        since = (
            self.losses_since if self.source[0] == "norm" or not self.steps else self.steps_since
        )
        return not self.is_over and since <= max(3, 3 * (self.observed_steps - since) // self.skips)


class LossCurve:
    """Accumulates the progress, losses and skipped steps that a log reports."""

    def __init__(self) -> None:
        # The number of progress lines, and of steps according to the log's step counters.
        self.progress = self.steps = 0
        self.losses = Losses()
        self.streak: SkipStreak | None = None
        # The first streak of at least MIN_SKIPS skips that ended.
        self.earlier_streak: SkipStreak | None = None
        # The line number and text at which the loss became non-finite, and the number of such
        # losses since. A finite loss resets both.
        self.first_nonfinite: tuple[int, str] | None = None
        self.nonfinite_count = 0
        self._counters: dict[int, int] = {}
        self._last_reported: dict[str, int] = {}
        self._stride = 0
        self.has_skips = False

    def needs_every_line(self, line_number: int) -> bool:
        """Return whether a skip streak is open, after ending one that has gone quiet."""
        if self.streak and line_number - self.streak.last_line > _CLEAN_LINES:
            self._end_streak()
        return self.streak is not None

    def skim(self, line_number: int, lines: bytes) -> None:
        """Read only the two ends of `lines`, which is enough outside a skip streak."""
        if len(lines) <= 2 * _END_BYTES:
            return self._read_all(line_number, lines)
        head, tail = lines.find(b"\n", _END_BYTES) + 1, lines.rfind(b"\n", 0, -_END_BYTES) + 1
        if not 0 < head < tail:
            return self._read_all(line_number, lines[-_END_BYTES:])
        self._read_all(line_number, lines[:head])
        # A capped count is enough, since it is only compared with small thresholds.
        end = min(tail, head + _COUNTED_BYTES)
        found = chain.from_iterable(each.finditer(lines, head, end) for each in _PROGRESS_BYTES)
        self.progress += sum(1 for _ in islice(found, 200))
        return self._read_all(line_number + lines.count(b"\n", 0, tail), lines[tail:])

    def _read_all(self, line_number: int, lines: bytes) -> None:
        for offset, line in enumerate(lines.decode(errors="replace").split("\n")):
            self._read(line_number + offset, line)

    def scan_line(self, line_number: int, origin: Origin, text: str, has_keyword: bool) -> bool:
        """Consume a line, and return whether it reports a skipped step."""
        lower = text.lower()
        may_skip = has_keyword and ("skip" in lower or "overflow" in lower or "norm" in lower)
        skip = _SKIPS.search(lower) if may_skip else None
        if not skip or skip.lastgroup not in ("deepspeed", "scaler"):
            self._read(line_number, lower, counts_loss=not skip)
        else:
            # A progress bar may precede the skip message on the same line.
            self._read(line_number, lower[: skip.start()])
        if skip:
            self._read_skip(line_number, origin, text, skip)
            if skip.lastgroup in ("metrics", "norm", "interval"):
                self._read_loss(line_number, lower)
        return bool(skip)

    def _read(self, line_number: int, lower: str, counts_loss: bool = True) -> None:
        self.progress += bool(_PROGRESS.search(lower))
        self._read_step(lower)
        if counts_loss:
            self._read_loss(line_number, lower)
        streak = self.streak
        if streak and counts_loss:
            has_ended = streak.losses_since >= _CLEAN_LOSSES
            if streak.steps and streak.source[0] != "norm":
                has_ended = streak.steps_since >= (
                    _CLEAN_STEPS if streak.is_exact else 100 * _CLEAN_STEPS
                )
            if has_ended:
                self._end_streak()

    def _read_step(self, lower: str) -> None:
        for kind, pattern in enumerate(_STEPS):
            if found := pattern.search(lower):
                step, before = int(found[1]), self._counters.get(kind)
                # Ranks print out of order, so only a large drop in the counter means a new epoch.
                if before is None or step > before or step < before // 2:
                    self._counters[kind] = step
                advanced = (
                    0 if before is None or kind > min(self._counters) else max(step - before, 0)
                )
                self.steps += advanced
                self._stride = step if before is None else advanced
                if streak := self.streak:
                    streak.steps += advanced
                    # If only some steps are numbered, the last skip may be anywhere in the gap.
                    streak.steps_since += max(advanced - 4 * streak.skips_since_numbered_step, 0)
                    streak.skips_since_numbered_step *= not advanced
                return

    def _read_loss(self, line_number: int, lower: str) -> None:
        if "loss" not in lower or not (found := _LOSS.search(lower)):
            return
        loss = float(found[1])
        self.losses.add(loss)
        if self.streak:
            self.streak.losses.add(loss)
            self.streak.losses_since += 1
        if math.isfinite(loss):
            self.first_nonfinite, self.nonfinite_count = None, 0
        else:
            self.first_nonfinite = self.first_nonfinite or (line_number, lower.strip()[:300])
            self.nonfinite_count += 1

    def _read_skip(self, line_number: int, origin: Origin, text: str, skip: re.Match[str]) -> None:
        kind, count = skip.lastgroup or "", 1
        if kind in ("iteration", "total"):
            value, before = (
                int(skip[kind]),
                self._last_reported.get(kind, 0 if kind == "total" else -1),
            )
            self._last_reported[kind] = value
            count = max(value - before, 0) if kind == "total" else int(value != before)
        elif kind == "interval":
            count = int(skip[kind])
        scale = int(found[1]) if (found := _SCALE.search(skip.string)) else None
        streak = self.streak
        # In a healthy run the scale grows again between skips, so a higher scale means that the
        # last skip was long ago.
        if (
            streak
            and not streak.steps
            and scale
            and streak.last_scale
            and scale > streak.last_scale
        ):
            self._end_streak()
        if count and not self.streak:
            start = skip.start() if kind in ("deepspeed", "scaler", "espnet") else 0
            self.streak = SkipStreak(
                line_number, text[start:].strip()[:300], (kind, origin), line_number
            )
            self.streak.steps = 0 if self.streak.is_exact else self._stride
            self.has_skips = True
        streak = self.streak
        if not streak:
            return
        if not count:
            if kind == "total" and streak.source[0] == kind:
                self._end_streak()
            return
        if scale is not None:
            lowered = "hysteresis" not in skip.string and _NEXT_SCALE.search(
                skip.string, skip.end()
            )
            streak.first_scale = streak.first_scale or scale
            streak.last_scale = int(lowered[1]) if lowered else scale
        if (kind, origin) == streak.source:
            streak.skips += count
            streak.skips_since_numbered_step += count * streak.is_exact
            streak.last_line, streak.steps_since, streak.losses_since = line_number, 0, 0

    def _end_streak(self) -> None:
        if self.streak and self.streak.skips >= MIN_SKIPS and not self.earlier_streak:
            self.earlier_streak, self.streak.is_over = self.streak, True
        self.streak = None
