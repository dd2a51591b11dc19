"""Dispatch each line of a log to the parsers for tracebacks, exits, ranks and the loss."""

from __future__ import annotations

import json
import re

from zdoctor.log_analysis import signatures
from zdoctor.log_analysis.exits import ExitParser
from zdoctor.log_analysis.keywords import Block
from zdoctor.log_analysis.loss_curve import LossCurve
from zdoctor.log_analysis.prefixes import Origin, PrefixParser, with_named_rank
from zdoctor.log_analysis.ranks import RankTable
from zdoctor.log_analysis.reading import clean
from zdoctor.log_analysis.records import ErrorBuffer, ErrorRecord, HandledAs
from zdoctor.log_analysis.tracebacks import TracebackParser
from zdoctor.log_analysis.unread import RollCall

_IGNORED = re.compile(r"Exception ignored (?:in|on|while)|--- Logging error ---|Error in atexit")
_RETRIED = re.compile(
    r"retry(?<!\wretry)|ignor(?:ed|ing)\b|skipping\b|fall(?:ing)? back|continuing\b|will try again"
)
_WARNED = re.compile(r"\bWARN(?:ING)?\b|\[W\d{3,4} |^W\d{4} |Exception in thread|^wandb: ")
_ABOUT_AN_ERROR = re.compile(r"fail|error|exception|could not|cannot|unable|:\s*$")
_ERROR_LEVEL = re.compile(
    r"(?:(?<!=)(?<![Ll]evel: )(?<![Ll]evel to )\b(?:ERROR|CRITICAL|FATAL)\b"
    r"|^(?:[Ee]rror|[Ff]atal)(?=[: ])|^slurmstepd\S* error(?=: ))"
    # An error that has a rate, or just a number, is a metric.
    r"(?! (?i:rate)|[:=]? *0\s*$"
    r"|(?:[\w ()@]{0,30}[:=])? *-?\d+(?:\.\d+(?:e-?\d+)?%?|%)(?![\w.]))"
)
_PYTHON_WARNING = re.compile(r"Warning: (?<=\wWarning: )")
# The keys under which Docker, CloudWatch, Google Cloud and journald store a line of output.
_COLLECTED_KEYS = ("log", "message", "textPayload", "MESSAGE")
_CPP_EXCEPTION = re.compile(r"^\s*what\(\): +(.+)|watchdog thread terminated with exception: (.+)")
_PARENT_EXCEPTION = re.compile(r"ProcessExitedException|CalledProcessError")
# The wording of `Outcome.blame` in launch/outcome.py.
_SUPERVISOR_FAILURE = re.compile(r"\bduring [^,]{1,80}, rank (\d{1,6}) raised (.+) \(log: ")
_FINISHED = re.compile(
    r"exits successfully|`trainer.fit` stopped|train_runtime|worker group successfully finished"
    r"|training (?:was |has |is )?(?:finished|complete|done)|finished training"
    r"|finished(?<!.finished)"
)


class Scanner:
    """The `LineHandler` that collects a log's errors, ranks and loss curve."""

    def __init__(self) -> None:
        self.records, self.rank_table, self.curve = ErrorBuffer(), RankTable(), LossCurve()
        # The number of the last line that reports the end of training.
        self.finished_at = 0
        self.has_deepspeed = False
        self.work = 0
        self._prefixes = PrefixParser()
        self._roll_call = RollCall(self.records, self.rank_table)
        self._tracebacks = TracebackParser(self.records.add)
        self._exits = ExitParser(self.records.add, self.rank_table)
        # For each origin, the last line that may introduce a traceback: its number, its hint, and
        # whether it is Hydra's error banner.
        self._intros: dict[Origin, tuple[int, HandledAs, bool]] = {}

    def needs_every_line(self, line_number: int) -> bool:
        return line_number <= self._tracebacks.active_until or self.curve.needs_every_line(
            line_number
        )

    def skim(self, line_number: int, lines: bytes) -> None:
        self.work += 1 + lines.count(b"\n", 0, 4096)
        self.rank_table.skim(line_number, lines[-65536:])
        self.curve.skim(line_number, lines)

    def pass_over(self, line_number: int, block: Block) -> None:
        self._tracebacks.interrupt()
        self._roll_call.take(block)
        self.rank_table.skim(line_number, block.flat[-65536:])
        self.curve.skim(line_number, block.flat)

    def scan_line(self, line_number: int, text: str, line_start: str, has_keyword: bool) -> None:
        for printed in _unwrap(text) if text.startswith('{"') else (text,):
            self.work += (1 + len(printed) // 100) * (4 if has_keyword else 1)
            for origin, part, from_excepthook in self._prefixes.split(printed, line_start):
                self.rank_table.add_origin(origin)
                # A JSON logger writes a whole traceback as one string.
                for line in part.split("\\n") if '\\n  File \\"' in part else (part,):
                    line = line if line is part else line.replace('\\"', '"').removesuffix('"}')
                    self._scan_part(line_number, origin, line, from_excepthook, has_keyword)

    def finish(self) -> None:
        self._tracebacks.finish()

    def _scan_part(
        self, line_number: int, origin: Origin, text: str, from_excepthook: bool, has_keyword: bool
    ) -> None:
        progress = self.curve.progress
        if has_keyword:
            self.rank_table.scan_line(with_named_rank(origin, text), text)
            # A parent process's exception can report a child's exit, and must still close its own
            # traceback.
            if self._exits.scan_line(
                line_number, origin, text, progress
            ) and not _PARENT_EXCEPTION.search(text):
                return
        at, handled_as, is_hydra_error = self._intros.get(origin, (0, None, False))
        is_near = line_number - at <= 2
        if self._tracebacks.scan_line(
            line_number, origin, text, from_excepthook, progress, handled_as if is_near else None
        ):
            if "Traceback (most" in text:
                self._intros.pop(origin, None)
                if "traceback : " in text and origin in self._exits.entries:
                    self._tracebacks.mark_fatal(origin, self._exits.entries[origin][0])
                elif is_hydra_error and is_near:
                    self._tracebacks.mark_fatal(origin, origin)
            return
        is_skip = self.curve.scan_line(line_number, origin, text, has_keyword)
        if self.curve.progress > progress:
            self.rank_table.note_progress(origin.rank, line_number)
        if is_skip or not has_keyword:
            return
        lower = text.lower()
        if _FINISHED.search(lower):
            self.finished_at = line_number
        self.has_deepspeed = self.has_deepspeed or "deepspeed" in lower
        handled_as = _handled_as(text)
        # Hydra removes the top frames of a fatal traceback, so its banner is the only sign that the
        # error is fatal.
        is_intro = handled_as and _ABOUT_AN_ERROR.search(lower) and "NCCL WARN" not in text
        if is_intro or "Error executing job with" in text:
            if len(self._intros) > 4096:
                self._intros.clear()
            self._intros[origin] = line_number, handled_as, "Error executing job with" in text
        if record := _match_standalone_error(
            line_number, with_named_rank(origin, text), text, progress, handled_as
        ):
            self.rank_table.add_origin(record.origin)
            self.records.add(record)


def _unwrap(text: str) -> list[str]:
    """Return the lines that a job printed, if `text` is a log collector's JSON record of them."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return [text]
    printed = next((record[key] for key in _COLLECTED_KEYS if key in record), None)
    # A record with a level comes from the job's own logger, and the level belongs to the line.
    if not isinstance(printed, str) or "level" in record or "levelname" in record:
        return [text]
    return clean(printed.encode(errors="replace")).decode().splitlines() or [""]


def _handled_as(text: str) -> HandledAs:
    """Return the hint, if any, that `text` gives about an error being handled."""
    if _IGNORED.search(text):
        return "ignored"
    # Python's own warnings have no traceback and often come just before a crash, so they say
    # nothing about the next error.
    if _PYTHON_WARNING.search(text):
        return None
    return (
        "retried" if _RETRIED.search(text.lower()) else "warned" if _WARNED.search(text) else None
    )


def _match_standalone_error(
    line_number: int, origin: Origin, text: str, progress: int, handled_as: HandledAs
) -> ErrorRecord | None:
    """Return a record for an error in a line that is not part of a traceback."""
    if native := _CPP_EXCEPTION.search(text):
        message = native[1] or native[2]
        return ErrorRecord(
            line_number, origin, message[:600], signatures.match_error(message), progress, True
        )
    if failure := _SUPERVISOR_FAILURE.search(text):
        process, message = origin._replace(rank=int(failure[1])), failure[2]
        return ErrorRecord(
            line_number, process, message[:600], signatures.match_error(message), progress, True
        )
    if matched := signatures.match_line(text):
        signature, found = matched
        origin = origin._replace(host=found.groupdict().get("host") or origin.host)
        start = found.start()
        # The text before the match may be a whole progress bar.
        shown = text[start if start > 200 else 0 :].strip()[:600]
        is_fatal = signature.bare != "maybe"
        # NCCL reports its errors as warnings.
        if signature.bare == "fatal" or "NCCL WARN" in text:
            handled_as = None
        elif _PYTHON_WARNING.search(text):
            handled_as = "warned"
        return ErrorRecord(
            line_number, origin, shown, signature, progress, is_fatal, handled_as=handled_as
        )
    if _ERROR_LEVEL.search(text) and "Error executing job with" not in text:
        return ErrorRecord(
            line_number,
            origin,
            text.strip()[:600],
            None,
            progress,
            handled_as=handled_as,
            is_log_message=True,
        )
    return None
