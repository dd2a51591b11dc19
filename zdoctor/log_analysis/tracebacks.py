"""Reassemble Python tracebacks from the interleaved output of many ranks."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from zdoctor.log_analysis import signatures
from zdoctor.log_analysis.prefixes import Origin, with_named_rank
from zdoctor.log_analysis.records import ErrorRecord, HandledAs
from zdoctor.model.values import Location

_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "([^"]{1,400})", line (\d{1,9})(?:, in ([\w<>.]{1,80})|$)')
_RICH_FRAME = re.compile(r"│ (\S{1,400}\.py):(\d{1,9}) in ([\w<>.]{1,80})")
_NAME = r"(?:[A-Za-z_][\w.<>]{0,160})?(?:Error|Exception|Interrupt|SystemExit|ExceptionGroup)"
_EXCEPTION = re.compile(rf"{_NAME}(?:\(\w+\))?(?::(?: |$)|$)")
_EXCEPTION_LATER = re.compile(rf"(?<=[\s\]|:]){_NAME}: ")
# Exceptions such as StopIteration and queue.Empty have no telltale suffix, so they are recognised
# by their position after the frames.
_ANY_CLASS = re.compile(r"(?:[\w.<>]{1,160}\.[A-Za-z]\w*|[A-Z][a-z]+[A-Z]\w*)(?::(?: |$)|$)")
_ANY_WORD = re.compile(r"[A-Z]\w*[a-z]\w*(?::(?: |$)|$)")
# Python writes the name, the colon and the message separately, so ranks that fail at the same
# moment print `ValueErrorValueError: : `.
_DOUBLED = re.compile(r"^([\w.]{4,160}?)\1+(?:: )+")
_CHAINED = re.compile(r"During handling of the above exception|was the direct cause of the follow")
# torch puts this line into the message of an NCCL error, where it looks like another exception.
_NCCL_RESULT = re.compile(r"nccl[A-Z]\w+: ")
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error")
_LOGGER_LINE = re.compile(
    r"\s*(?:(?i:step|epoch|iter(?:ation)?)\W{1,3}\d|\{['\"]loss|"
    r"\[|[WEIF]\d{4} |(?:WARNING|ERROR|INFO)\b|srun:|slurmstepd|\S+:\d+:\d+ \[)"
)
_AS_WARNING = re.compile(r"\b(?:[WIV]\d{3,4} \d\d:|WARNING|DEBUG|INFO)")
# The outermost function of a script, a module, a spawned process and a rank of zdoctor's fork
# server.
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap", "_run_rank")
_LIBRARY = re.compile(r"-packages/|/lib/python|^<|\.pyx$|/bin/[\w-]+$|/deepspeed/runtime/")
_UNEXPLAINED = ("log/unrecognised-error", "log/script-error")
_MAX_STREAMS = 1024
_MAX_CHAIN_LENGTH = 6
# How many log lines may pass without output from a process before its traceback is closed: among
# its frames, and after its exception line.
_MAX_GAP_LINES = 5000, 60


@dataclass
class _Stream:
    """A traceback that one process, or several with the same prefix, has partly printed."""

    origin: Origin
    first: int
    last: int
    handled_as: HandledAs
    from_excepthook: bool
    is_fatal: bool = False
    # The number of "Traceback" headers whose exception line has not been seen yet.
    open_headers: int = 0
    is_first_frame: bool = False
    is_chained: bool = False
    has_direct_cause: bool = False
    # The column at which the traceback's text starts. It is past any unrecognised prefix.
    margin: int = 0
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=40))
    user_frames: tuple[Location, ...] = ()
    # The exceptions of the current chain, oldest first.
    links: list[ErrorRecord] = field(default_factory=list)
    # How many more lines may be appended to the last exception's message.
    message_lines_left: int = 0


class TracebackParser:
    """Tracks one open traceback per origin, and emits a record when the traceback ends."""

    def __init__(self, emit: Callable[[ErrorRecord], None]) -> None:
        self._emit = emit
        self._streams: dict[Origin, _Stream] = {}
        # Up to this line number, some traceback is open and no line may be skipped.
        self.active_until = 0
        self._progress = self._last_idle_check = 0

    def scan_line(
        self,
        line_number: int,
        origin: Origin,
        text: str,
        from_excepthook: bool,
        progress: int,
        handled_as: HandledAs,
    ) -> bool:
        """Consume a line, and return whether it belongs to a traceback.

        `handled_as` is the hint from the line that introduced the traceback, if there was one.
        """
        self._progress = progress
        if line_number - self._last_idle_check > _MAX_GAP_LINES[1]:
            self._close_idle(line_number)
        stream = self._streams.get(origin)
        if stream and line_number - stream.last > _MAX_GAP_LINES[not stream.open_headers]:
            self._close(origin)
            stream = None

        is_uncaught = from_excepthook and handled_as in (None, "warned")

        def open_stream() -> _Stream:
            self._close(origin)
            if len(self._streams) >= _MAX_STREAMS:
                self._close(next(iter(self._streams)))
            self._streams[origin] = _Stream(
                origin, line_number, line_number, handled_as, is_uncaught
            )
            return self._streams[origin]

        if (at := text.find(_HEADER)) >= 0 and not text[:at].endswith(("'", '"')):
            is_nested = text[:at].endswith("Original ") or "(RANK " in text
            if not (stream and (stream.open_headers or stream.is_chained or is_nested)):
                stream = open_stream()
            _add_header(stream, text, at, is_nested)
        elif frame := ('File "' in text and _FRAME.search(text)) or _RICH_FRAME.match(text):
            if not stream or (
                stream.links and not (stream.open_headers or _is_ray_wrapper(stream))
            ):
                stream = open_stream()
                stream.is_first_frame = True
            _add_frame(stream, frame)
        elif headline := _exception_line(stream, text):
            if not (stream and (stream.open_headers or stream.frames)):
                stream = open_stream()
            self._add_link(stream, line_number, headline)
        elif not (stream and _add_continuation(stream, text)):
            return False
        stream.last = line_number
        self.active_until = max(
            self.active_until, line_number + _MAX_GAP_LINES[not stream.open_headers]
        )
        return True

    def mark_fatal(self, origin: Origin, failed_process: Origin) -> None:
        """Mark the traceback that `origin` has just begun as the one that ended `failed_process`.

        The two origins differ when a launcher quotes the traceback of one of its ranks.
        """
        if stream := self._streams.get(origin):
            stream.origin, stream.is_fatal, stream.handled_as = failed_process, True, None

    def finish(self) -> None:
        """Emit the tracebacks that are still open at the end of the log."""
        for origin in list(self._streams):
            self._close(origin)

    def interrupt(self) -> None:
        """Close every traceback before lines that are not read, and forget the unfinished ones."""
        for stream in self._streams.values():
            stream.open_headers = 0
        self.finish()
        self.active_until = 0

    def _close_idle(self, line_number: int) -> None:
        self._last_idle_check, self.active_until = line_number, 0
        for origin, stream in list(self._streams.items()):
            until = stream.last + _MAX_GAP_LINES[not stream.open_headers]
            if line_number > until:
                self._close(origin)
            else:
                self.active_until = max(self.active_until, until)

    def _add_link(self, stream: _Stream, line_number: int, headline: str) -> None:
        """Add an exception to the stream's chain, or start a new chain with it."""
        if stream.links and not stream.is_chained:
            self._report(stream)
        link = ErrorRecord(line_number, stream.origin, headline, None, self._progress)
        link.frames, link.user_frames = "\n".join(stream.frames), stream.user_frames
        link.has_direct_cause, stream.has_direct_cause = stream.has_direct_cause, False
        del stream.links[1 : 2 - _MAX_CHAIN_LENGTH]
        stream.links.append(link)
        stream.open_headers = max(stream.open_headers - 1, 0)
        stream.is_chained, stream.message_lines_left = False, 8
        if not stream.open_headers:
            stream.frames.clear()

    def _close(self, origin: Origin) -> None:
        stream = self._streams.pop(origin, None)
        if stream and not stream.links and stream.open_headers and stream.frames:
            text = "a traceback that breaks off before its exception"
            stream.links = [ErrorRecord(stream.first, stream.origin, text, None, self._progress)]
            stream.links[0].user_frames = stream.user_frames
            stream.links[0].is_log_message = not stream.is_fatal
        if stream and stream.links:
            self._report(stream)

    def _report(self, stream: _Stream) -> None:
        """Emit one record for the stream's chain of exceptions."""
        links, stream.links = stream.links, []
        for link in links:
            link.signature = signatures.match_error(link.text, link.frames)
            link.message, link.text = link.text, _summary_line(link.text)
        main = _most_informative(links)
        if main.text in ("SystemExit", "SystemExit: 0"):
            return
        record = ErrorRecord(
            main.line, stream.origin, main.text, main.signature, links[-1].progress
        )
        record.is_fatal = stream.is_fatal or (stream.from_excepthook and not stream.handled_as)
        record.from_excepthook, record.handled_as, record.is_log_message = (
            stream.from_excepthook,
            stream.handled_as,
            main.is_log_message,
        )
        record.from_entry_point = stream.is_fatal
        record.frames, record.user_frames = main.frames[-1500:], main.user_frames
        record.message = main.message
        record.chain = [(each.line, each.text[:300]) for each in links if each.text != main.text]
        self._emit(record)


def _add_header(stream: _Stream, text: str, at: int, is_nested: bool) -> None:
    stream.open_headers += text.count(_HEADER)
    stream.is_first_frame, stream.message_lines_left = True, 0
    stream.is_chained |= is_nested
    if _AS_WARNING.search(text, 0, at):
        stream.handled_as, stream.from_excepthook = "warned", False
    if is_nested:
        stream.origin = with_named_rank(stream.origin, text)


def _add_frame(stream: _Stream, frame: re.Match[str]) -> None:
    path, line, function = frame.groups()
    path = path.replace("\\", "/")
    # A traceback starts at the frame that caught the exception, so an uncaught one starts at an
    # entry point. A library's `<module>` does not count, since optional imports are caught there.
    if stream.is_first_frame and function in _ENTRY_POINTS:
        stream.is_fatal |= function != "<module>" or "-packages/" not in path
    stream.is_chained |= _is_ray_wrapper(stream)
    stream.is_first_frame, stream.message_lines_left = False, 0
    stream.margin = max(frame.start() - 2, 0)
    stream.frames.append(f"{path[-140:]} {function}")
    if not _LIBRARY.search(path):
        stream.user_frames = (*stream.user_frames[-7:], Location(path, max(int(line), 1)))


def _is_ray_wrapper(stream: _Stream) -> bool:
    """Return whether the last exception is a RayTaskError, which quotes frames with no header."""
    return bool(stream.links) and "RayTaskError" in stream.links[-1].text[:80]


def _exception_line(stream: _Stream | None, text: str) -> str | None:
    """Return the `SomeError: message` part of `text`, or None if there is none."""
    if stream and stream.message_lines_left and _NCCL_RESULT.match(text, stream.margin):
        return None
    if not (stream and (stream.frames or stream.open_headers)):
        text = _DOUBLED.sub(r"\1: ", text) if "Error" in text[:160] else text
        # Any program may print `Error: ...`, so that is no sign of an exception.
        is_exception = ": " in text and not text.startswith("Error:") and _EXCEPTION.match(text)
        return text if is_exception else None
    rest = text[stream.margin :]
    for candidate in (rest, text):
        candidate = _DOUBLED.sub(r"\1: ", candidate.rstrip())
        if _EXCEPTION.match(candidate):
            return candidate
    if rest.startswith(("  ", "│")):
        return None
    is_class = _ANY_CLASS.match(rest) or (stream.from_excepthook and _ANY_WORD.match(rest))
    if is_class and stream.open_headers and stream.frames:
        return rest
    found = _EXCEPTION_LATER.search(text, 0, 400)
    return text[found.start() :] if found else None


def _add_continuation(stream: _Stream, text: str) -> bool:
    """Handle a line that is no header, frame or exception, and return whether it was consumed.

    The line may be source code, a separator between chained exceptions, or more of a message.
    """
    if _CHAINED.search(text):
        stream.is_chained, stream.message_lines_left = True, 0
        stream.has_direct_cause = "direct cause" in text
        return True
    if spawned := _SPAWNED.search(text):
        stream.is_chained, stream.message_lines_left = True, 0
        stream.origin = stream.origin._replace(local_rank=int(spawned[1]))
        return True
    rest = text[stream.margin :]
    if not stream.message_lines_left:
        return bool(stream.frames) and rest.startswith(("  ", "│", "╰"))
    is_from_nccl = _NCCL_RESULT.match(rest) or stream.links[-1].text.endswith("Last error:")
    if not is_from_nccl and (_LOGGER_LINE.match(rest) or signatures.match_line(text)):
        stream.message_lines_left = 0
        return False
    stream.message_lines_left -= 1
    link = stream.links[-1]
    # Rejoin a name and its message if another rank's output came between them.
    separator = "" if rest.startswith(": ") and ":" not in link.text else "\n"
    link.text = f"{link.text[:1500]}{separator}{rest[:400]}"
    # Without torch's prefix, this may be a progress line instead, so let the caller read it too.
    return stream.from_excepthook


def _summary_line(text: str) -> str:
    """Return the first line of a message, with what follows if that line is only a lead-in."""
    first, *others = [line.strip() for line in text.split("\n") if line.strip("=- ")]
    if "\nLast error:" in text:
        return signatures.headline(text)[:600]
    if (first.endswith(":") and "ChildFailed" not in first) or "validation error" in first:
        first = " ".join([first, *others[: 1 + ("validation error" in first)]])
    return first[:600]


def _most_informative(links: list[ErrorRecord]) -> ErrorRecord:
    """Return the exception to report from a chain.

    A chain that starts with a peer's failure or a stop request is reported as that, since whatever
    was raised while handling it is a follow-on error too.
    """
    if links[0].kind in ("wait", "lost", "stop"):
        return links[0]
    # An unknown exception that was raised `from` a known one only passes it on.
    while len(links) > 1 and links[-1].has_direct_cause and not links[-1].signature:
        if all(link.name in _UNEXPLAINED for link in links):
            break
        links = links[:-1]
    for kinds in (("cause", "kill"), ("common", "suspect"), ("wait", "lost", "stop")):
        for link in reversed(links):
            if link.kind in kinds:
                return link
    return links[-1]
