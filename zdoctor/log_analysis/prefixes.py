"""Identify the process that printed a line, from the prefixes that launchers and torch add."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

# The limit on the ranks and hosts that are tracked, which keeps memory bounded.
MAX_RANKS = 1 << 15


class Origin(NamedTuple):
    """What a line's prefixes reveal about the process that printed it."""

    rank: int | None = None
    local_rank: int | None = None
    # The task number from `srun --label` or mpirun. It equals the rank only if no other launcher
    # runs in between.
    task: int | None = None
    host: str | None = None
    pid: int | None = None

    @property
    def node(self) -> tuple[int | None, str | None]:
        """A key for the node: the srun task if there is one, and otherwise the host."""
        return self.task, self.host if self.task is None else None


UNKNOWN_ORIGIN = Origin()
_PREFIX = re.compile(
    r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]{0,10}(?:Z|[+-]\d\d:?\d\d)?\]?(?: |$)"
    r"|std(?:out|err) [FP](?: |$)"
    r"| {0,5}(?P<task>\d{1,6}):(?: |$)"
    r"|\[(?:[Rr]ank |RANK ?|Rank)(?P<rank>\d{1,6})\]:? "
    r"|\[(?P<mpich>\d{1,4})\] "
    r"|\[\d{1,9},(?:mpirank:)?(?P<mpi>\d{1,6})(?:,[\w.-]{1,64})?\] ?<std(?:out|err)>:"
    r"|\[(?!rank\d)[a-z_]{1,32}(?P<tee>\d{1,3})\]:"
    r"|\((?:[\w.]{1,80} )?pid=(?P<pid>\d{1,9})(?:, ip=(?P<ip>[\w.:]{1,64}))?\) ?"
    r"|\[(?P<espnet>[\w.-]{1,64}):(?P<espnet_rank>\d{1,6})/\d{1,6}\] "
    r"|\[pod/(?P<pod>[\w.-]{1,80})/[\w.-]{1,64}\] "
    r"|(?P<host>[A-Za-z\d][\w.-]{0,79}):(?: |$)"
)
# pdsh's `host: ` prefix has the same form as `ValueError: ` or `srun: `, so the word must look like
# a host name, or be followed by one of `_AFTER_HOST`.
_HOST = re.compile(
    r"(?!slurmstepd|python|collect2|.*\.(?:py|sh)$)"
    r"(?:localhost|[a-z\d_.-]*\d[a-z\d_.-]*|[\w.]+-[\w.-]*\d[\w.-]*)"
)
_AFTER_HOST = ("Traceback (most", "[rank", "[20")
_TORCH_PREFIX = re.compile(r"\[rank(\d{1,6})\]:")
_RANK_IN_TEXT = re.compile(r"\b(?:Rank |RANK |rank: )(\d{1,6})[\])]")


class PrefixParser:
    """Strips prefixes from lines, and remembers the host names that it has seen."""

    def __init__(self) -> None:
        self._hosts: set[str] = set()

    def split(self, line: str, line_start: str = "") -> Iterator[tuple[Origin, str, bool]]:
        """Yield the origin and text of each part of `line`, and whether torch prefixed that part.

        A line has several parts when several ranks write to it at once. If the line has no prefix,
        the prefix of `line_start` is used (see `LineHandler.scan_line`).
        """
        origin, text = self._strip(line)
        if line_start and origin is UNKNOWN_ORIGIN:
            origin = self._strip(line_start)[0]
        first, *others = _TORCH_PREFIX.split(text) if "[rank" in text else [text]
        if first.strip() or not others:
            yield origin, first, False
        for rank, part in zip(others[::2], others[1::2], strict=True):
            yield Origin(int(rank), *origin[1:]), part.removeprefix(" "), True

    def _strip(self, line: str) -> tuple[Origin, str]:
        origin, at = UNKNOWN_ORIGIN, 0
        while found := _PREFIX.match(line, at):
            kind = found.lastgroup
            if kind == "host":
                if origin.host or not self._is_host(found["host"], line[found.end() :]):
                    break
                origin = origin._replace(host=found["host"])
            elif kind in ("task", "mpich"):
                if origin.task is not None:
                    break
                origin = origin._replace(task=int(found[kind]))
            elif kind == "rank":
                origin = origin._replace(rank=int(found["rank"]))
            elif kind == "mpi":
                origin = origin._replace(task=int(found["mpi"]))
            elif kind == "tee":
                origin = origin._replace(local_rank=int(found["tee"]))
            elif kind in ("pid", "ip"):
                origin = origin._replace(pid=int(found["pid"]), host=found["ip"])
            elif kind == "espnet_rank":
                origin = origin._replace(rank=int(found["espnet_rank"]), host=found["espnet"])
            elif kind == "pod":
                origin = origin._replace(host=found["pod"])
            at = found.end()
        return origin, line[at:]

    def _is_host(self, word: str, rest: str) -> bool:
        if word in self._hosts or _HOST.fullmatch(word):
            return True
        if word.islower() and word != "wandb" and rest.startswith(_AFTER_HOST):
            if len(self._hosts) < 1024:
                self._hosts.add(word)
            return True
        return False


def with_named_rank(origin: Origin, text: str) -> Origin:
    """Return `origin`, taking the rank from `text` if no prefix gave one.

    NCCL's watchdog writes `[Rank 3]` in its messages, and Lightning writes `[rank: 3]`.
    """
    found = origin.rank is None and "rank" in text.lower() and _RANK_IN_TEXT.search(text)
    return origin._replace(rank=int(found[1])) if found else origin
