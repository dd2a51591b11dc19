"""Hands each line of a log to the parts that follow tracebacks, exits, ranks and the loss."""

from __future__ import annotations

import re

from zdoctor.log_analysis import signatures
from zdoctor.log_analysis.events import Doubt, Event, Events
from zdoctor.log_analysis.exits import Exits
from zdoctor.log_analysis.loss_curve import Curve
from zdoctor.log_analysis.prefixes import Origin, Prefixes, with_named_rank
from zdoctor.log_analysis.ranks import RankTable
from zdoctor.log_analysis.tracebacks import Tracebacks

_IGNORED = re.compile(r"Exception ignored (?:in|on|while)|--- Logging error ---|Error in atexit")
_RETRIED = re.compile(
    r"\bretry|\bignor(?:ed|ing)\b|\bskipping\b|fall(?:ing)? back|\bcontinuing\b|will try again",
    re.I,
)
_WARNED = re.compile(r"\bWARN(?:ING)?\b|\[W\d{3,4} |^W\d{4} |Exception in thread|^wandb: ")
_ABOUT_AN_ERROR = re.compile(r"fail|error|exception|could not|cannot|unable|:\s*$", re.I)
_REMARK = re.compile(r"\b(?:ERROR|CRITICAL|FATAL)\b|^(?:[Ee]rror|[Ff]atal)[: ]")
_NATIVE = re.compile(r"^\s*what\(\): +(.+)|watchdog thread terminated with exception: (.+)")
_PARENTS = re.compile(r"ProcessExitedException|CalledProcessError")
_OURS = re.compile(r"\bduring [^,]{1,80}, rank (\d{1,6}) raised (.+) \(log: ")
_FINISHED = re.compile(
    r"exits successfully|`Trainer.fit` stopped|train_runtime|worker group successfully finished"
    r"|\btraining (?:was |has |is )?(?:finished|complete)|\bfinished training|^finished",
    re.I,
)


class Scanner:
    def __init__(self) -> None:
        self.events, self.rank_table, self.curve = Events(), RankTable(), Curve()
        # The last line that says that training came to its end.
        self.finished_at = 0
        self.has_deepspeed = False
        self._prefixes = Prefixes()
        self._tracebacks = Tracebacks(self.events.add)
        self._exits = Exits(self.events.add, self.rank_table)
        # The last line that may introduce a traceback, for each origin.
        self._intros: dict[Origin, tuple[int, Doubt, bool]] = {}

    def is_attentive(self, number: int) -> bool:
        return number <= self._tracebacks.attentive_until or self.curve.is_attentive(number)

    def skim(self, number: int, lines: bytes) -> None:
        self.rank_table.skim(number, lines[-65536:])
        self.curve.skim(number, lines)

    def hear(self, number: int, text: str, lead: str, is_marked: bool) -> None:
        for origin, part, is_hooked in self._prefixes.split(text, lead):
            self.rank_table.see(origin)
            # A JSON logger writes a whole traceback as one string.
            for line in part.split("\\n") if '\\n  File \\"' in part else (part,):
                line = line if line is part else line.replace('\\"', '"').removesuffix('"}')
                self._hear(number, origin, line, is_hooked, is_marked)

    def finish(self) -> None:
        self._tracebacks.finish()

    def _hear(
        self, number: int, origin: Origin, text: str, is_hooked: bool, is_marked: bool
    ) -> None:
        progress = self.curve.progress
        if is_marked:
            self.rank_table.hear(with_named_rank(origin, text), text)
            # A parent's exception may report a death too, and still has a traceback to end.
            if self._exits.hear(number, origin, text, progress) and not _PARENTS.search(text):
                return
        at, doubt, is_hydras = self._intros.get(origin, (0, None, False))
        is_near = number - at <= 2
        if self._tracebacks.hear(
            number, origin, text, is_hooked, progress, doubt if is_near else None
        ):
            if "Traceback (most" in text:
                self._intros.pop(origin, None)
                if "traceback : " in text and origin in self._exits.entries:
                    self._tracebacks.attribute(origin, self._exits.entries[origin][0])
                elif is_hydras and is_near:
                    self._tracebacks.attribute(origin, origin)
            return
        is_skip = self.curve.hear(number, origin, text, is_marked)
        if self.curve.progress > progress:
            self.rank_table.note_work(origin.rank, number)
        if is_skip or not is_marked:
            return
        if _FINISHED.search(text):
            self.finished_at = number
        self.has_deepspeed = self.has_deepspeed or "deepspeed" in text.lower()
        doubt = _doubt(text)
        # Hydra cuts the top off a traceback that ends the job.
        if (doubt and _ABOUT_AN_ERROR.search(text)) or "Error executing job with" in text:
            if len(self._intros) > 4096:
                self._intros.clear()
            self._intros[origin] = number, doubt, "Error executing job with" in text
        if event := _event(number, with_named_rank(origin, text), text, progress, doubt):
            self.rank_table.see(event.origin)
            self.events.add(event)


def _doubt(text: str) -> Doubt:
    if _IGNORED.search(text):
        return "ignored"
    # Python prints its own warnings with no traceback, and often just before a crash.
    if re.search(r"\wWarning: ", text):
        return None
    return "retried" if _RETRIED.search(text) else "warned" if _WARNED.search(text) else None


def _event(number: int, origin: Origin, text: str, progress: int, doubt: Doubt) -> Event | None:
    """The error in a line that is no part of a traceback."""
    if native := _NATIVE.search(text):
        said = native[1] or native[2]
        return Event(number, origin, said[:600], signatures.of_error(said), progress, True)
    if ours := _OURS.search(text):
        who, said = origin._replace(rank=int(ours[1])), ours[2]
        return Event(number, who, said[:600], signatures.of_error(said), progress, True)
    if signature := signatures.of_line(text):
        start = found.start() if signature.says and (found := signature.says.search(text)) else 0
        # What comes before may be a whole progress bar.
        shown = text[start if start > 200 else 0 :].strip()[:600]
        is_fatal = signature.bare == "fatal"
        # NCCL reports its errors as warnings.
        doubt = None if is_fatal or "NCCL WARN" in text else doubt
        return Event(number, origin, shown, signature, progress, is_fatal, doubt=doubt)
    if _REMARK.search(text) and "Error executing job with" not in text:
        return Event(number, origin, text.strip()[:600], None, progress, is_remark=True)
    return None
