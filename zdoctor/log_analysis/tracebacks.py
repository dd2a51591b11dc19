"""Puts Python's tracebacks together again, from lines that many ranks printed at once."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from zdoctor.log_analysis import signatures
from zdoctor.log_analysis.events import Doubt, Event
from zdoctor.log_analysis.prefixes import Origin, with_named_rank
from zdoctor.model.values import Location

_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "([^"]{1,400})", line (\d{1,9})(?:, in ([\w<>.]{1,80})|$)')
_RICH_FRAME = re.compile(r"│ (\S{1,400}\.py):(\d{1,9}) in ([\w<>.]{1,80})")
_NAME = r"(?:[A-Za-z_][\w.<>]{0,160})?(?:Error|Exception|Interrupt|SystemExit|ExceptionGroup)"
_EXCEPTION = re.compile(rf"{_NAME}(?:\(\w+\))?(?::(?: |$)|$)")
_EXCEPTION_LATER = re.compile(rf"(?<=[\s\]|:]){_NAME}: ")
# StopIteration, queue.Empty: an exception by its place after the frames, not by its name.
_ANY_CLASS = re.compile(r"(?:[\w.<>]{1,160}\.[A-Za-z]\w*|[A-Z][a-z]+[A-Z]\w*)(?::(?: |$)|$)")
_ANY_WORD = re.compile(r"[A-Z]\w*[a-z]\w*(?::(?: |$)|$)")
# Python writes the name, the colon and the message one by one, so ranks in step double each.
_DOUBLED = re.compile(r"^([\w.]{4,160}?)\1+(?:: )+")
_CHAINED = re.compile(r"During handling of the above exception|was the direct cause of the follow")
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error")
_LOGGED = re.compile(
    r"\s*(?:(?i:step|epoch|iter(?:ation)?)\W{1,3}\d|\{['\"]loss|"
    r"\[|[WEIF]\d{4} |(?:WARNING|ERROR|INFO)\b|srun:|slurmstepd|\S+:\d+:\d+ \[)"
)
_AS_WARNING = re.compile(r"\b(?:[WIV]\d{3,4} \d\d:|WARNING|DEBUG|INFO)")
# Where a script, a module, a spawned process and a rank of our own start.
_TOPS = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap", "_be_rank")
_LIBRARY = re.compile(r"-packages/|/lib/python|^<|\.pyx$|/bin/[\w-]+$|/deepspeed/runtime/")
_MOST_STREAMS = 1024
_MOST_LINKS = 6
# For how many of the log's lines a rank may be silent amid its frames, and after its message.
_PATIENCE = 5000, 60


@dataclass
class _Stream:
    """What one process, or several that share a prefix, is in the middle of printing."""

    origin: Origin
    first: int
    last: int
    doubt: Doubt
    is_hooked: bool
    is_fatal: bool = False
    # Headers whose exception has not come yet.
    awaited: int = 0
    is_first_frame: bool = False
    is_chained: bool = False
    # The column of the exception's name, which is past any prefix that we do not know.
    margin: int = 0
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=40))
    own_code: Location | None = None
    links: list[Event] = field(default_factory=list)
    # How many more lines the last link's message may take.
    room: int = 0


class Tracebacks:
    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._streams: dict[Origin, _Stream] = {}
        self.attentive_until = 0
        self._progress = self._swept = 0

    def hear(
        self, number: int, origin: Origin, text: str, is_hooked: bool, progress: int, doubt: Doubt
    ) -> bool:
        """Whether the line was part of a traceback. `doubt` is from the line before it."""
        self._progress = progress
        if number - self._swept > _PATIENCE[1]:
            self._sweep(number)
        stream = self._streams.get(origin)
        if stream and number - stream.last > _PATIENCE[not stream.awaited]:
            self._close(origin)
            stream = None

        is_uncaught = is_hooked and doubt in (None, "warned")

        def opened() -> _Stream:
            self._close(origin)
            if len(self._streams) >= _MOST_STREAMS:
                self._close(next(iter(self._streams)))
            self._streams[origin] = _Stream(origin, number, number, doubt, is_uncaught)
            return self._streams[origin]

        if (at := text.find(_HEADER)) >= 0 and not text[:at].endswith(("'", '"')):
            is_nested = text[:at].endswith("Original ") or "(RANK " in text
            if not (stream and (stream.awaited or stream.is_chained or is_nested)):
                stream = opened()
            _begin(stream, text, at, is_nested)
        elif frame := ('File "' in text and _FRAME.search(text)) or _RICH_FRAME.match(text):
            if not stream or (stream.links and not (stream.awaited or _wraps(stream))):
                stream = opened()
                stream.is_first_frame = True
            _add_frame(stream, frame)
        elif headline := _headline(stream, text):
            if not (stream and (stream.awaited or stream.frames)):
                stream = opened()
            self._add_link(stream, number, headline)
        elif not (stream and _continues(stream, text)):
            return False
        stream.last = number
        self.attentive_until = max(self.attentive_until, number + _PATIENCE[not stream.awaited])
        return True

    def attribute(self, origin: Origin, to: Origin) -> None:
        """The traceback that has just begun is the one that a launcher quotes for a rank."""
        if stream := self._streams.get(origin):
            stream.origin, stream.is_fatal, stream.doubt = to, True, None

    def finish(self) -> None:
        for origin in list(self._streams):
            self._close(origin)

    def _sweep(self, number: int) -> None:
        self._swept, self.attentive_until = number, 0
        for origin, stream in list(self._streams.items()):
            until = stream.last + _PATIENCE[not stream.awaited]
            if number > until:
                self._close(origin)
            else:
                self.attentive_until = max(self.attentive_until, until)

    def _add_link(self, stream: _Stream, number: int, headline: str) -> None:
        if stream.links and not stream.is_chained:
            self._report(stream)
        link = Event(number, stream.origin, headline, None, self._progress)
        link.frames, link.own_code = "\n".join(stream.frames), stream.own_code
        del stream.links[1 : 2 - _MOST_LINKS]
        stream.links.append(link)
        stream.awaited = max(stream.awaited - 1, 0)
        stream.is_chained, stream.room = False, 8
        if not stream.awaited:
            stream.frames.clear()

    def _close(self, origin: Origin) -> None:
        stream = self._streams.pop(origin, None)
        if stream and not stream.links and stream.awaited and stream.frames:
            text = "a traceback that breaks off before its error"
            stream.links = [Event(stream.first, stream.origin, text, None, self._progress)]
            stream.links[0].own_code, stream.links[0].is_remark = (
                stream.own_code,
                not stream.is_fatal,
            )
        if stream and stream.links:
            self._report(stream)

    def _report(self, stream: _Stream) -> None:
        links, stream.links = stream.links, []
        for link in links:
            link.signature = signatures.of_error(link.text, link.frames)
            link.text = _shown(link.text)
        told = _telling(links)
        if told.text in ("SystemExit", "SystemExit: 0"):
            return
        event = Event(told.line, stream.origin, told.text, told.signature, links[-1].progress)
        event.is_fatal = stream.is_fatal or (stream.is_hooked and not stream.doubt)
        event.is_hooked, event.doubt, event.is_remark = (
            stream.is_hooked,
            stream.doubt,
            told.is_remark,
        )
        event.is_from_top = stream.is_fatal
        event.frames, event.own_code = told.frames[-1500:], told.own_code
        event.chain = [(each.line, each.text[:300]) for each in links if each is not told]
        self._emit(event)


def _begin(stream: _Stream, text: str, at: int, is_nested: bool) -> None:
    stream.awaited += text.count(_HEADER)
    stream.is_first_frame, stream.room = True, 0
    stream.is_chained |= is_nested
    if _AS_WARNING.search(text, 0, at):
        stream.doubt, stream.is_hooked = "warned", False
    if is_nested:
        stream.origin = with_named_rank(stream.origin, text)


def _add_frame(stream: _Stream, frame: re.Match[str]) -> None:
    path, line, function = frame.groups()
    # A traceback starts where the exception was caught, so at the top if it never was. An
    # optional import is caught at the top of a library's module.
    if stream.is_first_frame and function in _TOPS:
        stream.is_fatal |= function != "<module>" or "-packages/" not in path
    stream.is_chained |= _wraps(stream)
    stream.is_first_frame, stream.room = False, 0
    stream.margin = max(frame.start() - 2, 0)
    stream.frames.append(f"{path[-90:]} {function}")
    if not _LIBRARY.search(path):
        stream.own_code = Location(path, max(int(line), 1))


def _wraps(stream: _Stream) -> bool:
    """Ray quotes a worker's frames under its own error, with no header."""
    return bool(stream.links) and "RayTaskError" in stream.links[-1].text[:80]


def _headline(stream: _Stream | None, text: str) -> str | None:
    if not (stream and (stream.frames or stream.awaited)):
        text = _DOUBLED.sub(r"\1: ", text) if "Error" in text[:160] else text
        # `Error: ...` is anybody's line.
        is_one = ": " in text and not text.startswith("Error:") and _EXCEPTION.match(text)
        return text if is_one else None
    rest = text[stream.margin :]
    for candidate in (rest, text):
        candidate = _DOUBLED.sub(r"\1: ", candidate.rstrip())
        if _EXCEPTION.match(candidate):
            return candidate
    if rest.startswith(("  ", "│")):
        return None
    is_class = _ANY_CLASS.match(rest) or (stream.is_hooked and _ANY_WORD.match(rest))
    if is_class and stream.awaited and stream.frames:
        return rest
    found = _EXCEPTION_LATER.search(text, 0, 400)
    return text[found.start() :] if found else None


def _continues(stream: _Stream, text: str) -> bool:
    if _CHAINED.search(text):
        stream.is_chained, stream.room = True, 0
        return True
    if spawned := _SPAWNED.search(text):
        stream.is_chained, stream.room = True, 0
        stream.origin = stream.origin._replace(local_rank=int(spawned[1]))
        return True
    rest = text[stream.margin :]
    if not stream.room:
        return bool(stream.frames) and rest.startswith(("  ", "│", "╰"))
    if _LOGGED.match(rest) or (
        signatures.of_line(text) and "Last error" not in stream.links[-1].text
    ):
        stream.room = 0
        return False
    stream.room -= 1
    link = stream.links[-1]
    # A bare name, whose message another rank's output has pushed to the next line.
    joint = "" if rest.startswith(": ") and ":" not in link.text else "\n"
    link.text = f"{link.text[:1500]}{joint}{rest[:400]}"
    # Without a prefix of its own, the line may as well be progress.
    return stream.is_hooked


def _shown(text: str) -> str:
    """The first line, and the next where the first only announces it."""
    first, *others = [line.strip() for line in text.split("\n") if line.strip("=- ")]
    if (first.endswith(":") and "ChildFailed" not in first) or "validation error" in first:
        first = " ".join([first, *others[: 1 + ("validation error" in first)]])
    return first[:600]


def _telling(links: list[Event]) -> Event:
    """The link that says most. What was raised while handling a peer's death is an echo too."""
    if links[0].kind in ("wait", "lost", "stop"):
        return links[0]
    for kinds in (("cause", "kill"), ("common", "suspect"), ("wait", "lost", "stop")):
        for link in reversed(links):
            if link.kind in kinds:
                return link
    return links[-1]
