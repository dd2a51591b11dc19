"""Track a job's ranks: which exist, where they run, and which collectives they reached."""

from __future__ import annotations

import re
from collections.abc import Iterable

from zdoctor.log_analysis.prefixes import MAX_RANKS, Origin
from zdoctor.log_analysis.records import ErrorRecord

_SIZE = re.compile(
    r"(?:(?<![a-z_])(?:dist_)?world[_ ]size[\"']?\s?[=:]\s?|\bnranks |MEMBER: \d+/)(\d{1,6})\b",
    re.I,
)
_LAUNCHER = re.compile(r"WORLD INFO DICT|torch[./]distributed[./](?:run|elastic)")
_RANK_PREFIX = re.compile(rb"\[rank ?(\d{1,6})\]")
_RANK_WITH_LOSS = re.compile(rb"\[rank ?(\d{1,6})\][^\n]{0,200}?loss")
_GROUP = re.compile(r"\[PG (?:ID )?(\d{1,6})")
_ENQUEUED = re.compile(r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,18})")
_STUCK_AT = re.compile(r"(?:at (?:NCCL )?work|work sequence id): (\d{1,18})")
_WORK = re.compile(r"WorkNCCL\(SeqNum=(\d{1,18}), OpType=(\w{1,40})(?:, NumelIn=(\d{1,18}))?")
_ABSENT = re.compile(r"Ranks? ([\d, ]{1,400}) failed to pass monitoredBarrier")
_SEVERAL_TASKS = re.compile(r"^srun: error: \S+ tasks \d")
# Errors that imply a job of several ranks, whether or not the log has rank prefixes.
_MULTI_RANK_ERRORS = (
    "log/collective-timeout",
    "log/gpu-shared",
    "log/interface-not-found",
    "log/memlock-too-low",
    "log/models-differ",
    "log/nccl-error",
    "log/network-fault",
    "log/nodes-never-met",
    "log/peer-gpu-hidden",
    "log/peer-unreachable",
    "log/ranks-disagree",
)


class RankTable:
    """What the log has revealed so far about the job's ranks."""

    def __init__(self) -> None:
        # The largest world size that the log states, or 0.
        self.size = 0
        self.seen: set[int] = set()
        # Whether parts of the log were not read. A rank's silence then means nothing, unless the
        # ranks that report an error there were noted.
        self.is_partial = self.has_roll_call = False
        # The ranks whose NCCL watchdog reports a timeout in those parts.
        self.timed_out_unread: set[int] = set()
        # Whether a launcher such as torchrun starts the ranks. If so, an srun task is a node and
        # not a rank.
        self.has_launcher = False
        # The sequence number and description of the collective in which each rank timed out.
        self.stuck_in: dict[int, tuple[int, str]] = {}
        # For each rank, a line number at or after which it last reported progress.
        self.last_progress_line: dict[int, int] = {}
        self._tasks: set[int] = set()
        # The global rank of local rank 0, by node. None if the log gives conflicting values, which
        # happens when it does not tell the nodes apart.
        self._first_rank_by_node: dict[object, int | None] = {}
        self._origin_by_pid: dict[object, Origin] = {}
        self._hosts: dict[int, str] = {}
        # By process group: the last collective that each rank enqueued, and the one that timed out.
        self._enqueued: dict[tuple[str, int], int] = {}
        self._stuck_at: dict[str, int] = {}
        # The ranks that monitoredBarrier reports as missing.
        self._absent: set[int] = set()

    def add_origin(self, origin: Origin) -> None:
        """Record a process, and how its rank maps to its host, PID and local rank."""
        rank, local_rank, task, host, pid = origin
        if task is not None and task < MAX_RANKS:
            self._tasks.add(task)
        self.has_launcher |= local_rank is not None
        if rank is None or rank >= MAX_RANKS:
            return
        self.seen.add(rank)
        self.has_launcher |= task is not None and task != rank
        if host:
            self._hosts[rank] = host
        if local_rank is not None and len(self._first_rank_by_node) < MAX_RANKS:
            first = rank - local_rank
            is_same = self._first_rank_by_node.get(origin.node, first) == first
            self._first_rank_by_node[origin.node] = first if is_same else None
        if pid and len(self._origin_by_pid) < MAX_RANKS:
            self._origin_by_pid[host, pid] = origin

    def skim(self, line_number: int, lines: bytes) -> None:
        """Record the ranks that appear, and those that report a loss, in skimmed lines."""
        for rank in map(int, set(_RANK_WITH_LOSS.findall(lines[-8192:]))):
            self.note_progress(rank, line_number)
        ranks = map(int, set(_RANK_PREFIX.findall(lines)))
        self.seen.update(rank for rank in ranks if rank < MAX_RANKS)

    def note_progress(self, rank: int | None, line_number: int) -> None:
        if rank is not None and rank < MAX_RANKS:
            self.last_progress_line[rank] = line_number

    def scan_line(self, origin: Origin, text: str) -> None:
        """Record any world size, launcher or collective state that a line shows."""
        lower = text.lower()
        may_have_size = "world" in lower or "nranks" in lower or "member" in lower
        if may_have_size and (size := _SIZE.search(text)) and int(size[1]) <= MAX_RANKS:
            self.size = max(self.size, int(size[1]))
        self.has_launcher = self.has_launcher or bool(_LAUNCHER.search(text))
        if "monitoredBarrier" in text and (absent := _ABSENT.search(text)):
            self._absent = {int(rank) for rank in re.findall(r"\d{1,6}", absent[1])}
        if origin.rank is None or len(self._enqueued) + len(self.stuck_in) > 2 * MAX_RANKS:
            return
        if "WorkNCCL" in text and (work := _WORK.search(text)):
            size_text = f" of {work[3]} elements" if work[3] else ""
            self.stuck_in.setdefault(origin.rank, (int(work[1]), work[2] + size_text))
        if "enqueued" in text and (enqueued := _ENQUEUED.search(text)):
            group = found[1] if (found := _GROUP.search(text)) else "0"
            self._enqueued[group, origin.rank] = int(enqueued[1])
            if stuck := _STUCK_AT.search(text):
                self._stuck_at.setdefault(group, int(stuck[1]))

    def resolve(self, origin: Origin) -> Origin:
        """Return `origin` with its rank and host filled in from other lines, where possible."""
        rank = self._origin_by_pid.get((origin.host, origin.pid), origin).rank
        if rank is None and origin.local_rank is not None:
            first = self._first_rank_by_node.get(origin.node)
            rank = None if first is None else first + origin.local_rank
        elif rank is None and not self.has_launcher:
            rank = origin.task
        host = origin.host or (None if rank is None else self._hosts.get(rank))
        return origin._replace(rank=rank, host=host)

    def ranks_of(self, origins: Iterable[Origin]) -> list[int]:
        """Return the sorted ranks of `origins`, leaving out those that cannot be resolved."""
        return sorted({rank for each in origins if (rank := self.resolve(each).rank) is not None})

    def ranks_behind(self) -> list[int]:
        """Return the ranks that the log shows never entered the collective that timed out."""
        late = {
            rank
            for (group, rank), enqueued in self._enqueued.items()
            if enqueued < self._stuck_at.get(group, -1)
        }
        return sorted(self._absent or late)

    def all_ranks(self) -> set[int]:
        """Return every rank up to the world size or the highest rank seen, whichever is more."""
        ranks = self.seen | (set() if self.has_launcher else self._tasks)
        return set(range(max(self.size, max(ranks, default=-1) + 1)))

    def silent_ranks(self, waiting: Iterable[int]) -> list[int]:
        """Return the ranks that the log shows are not among `waiting`."""
        if self.is_partial and not self.has_roll_call:
            return []
        return sorted(self.all_ranks().difference(waiting))

    def is_multi_rank(self, records: list[ErrorRecord]) -> bool:
        """Return whether the log, whose errors are `records`, shows any sign of several ranks."""
        origins = {origin for each in records for origin in each.origins}
        if (
            self.size > 1
            or any(self.seen | self._tasks)
            or any(each.rank or each.local_rank or each.task for each in origins)
            or len({each.host for each in origins} - {None}) > 1
            or any(map(_implies_peers, records))
        ):
            return True
        # A launcher or a `[rank0]` prefix suggests other ranks, unless the world size is 1.
        return self.size == 0 and (self.has_launcher or bool(self.seen))


def _implies_peers(record: ErrorRecord) -> bool:
    if record.kind == "lost":
        # A connection in `multiprocessing` may lead to a DataLoader worker instead of a rank.
        return "multiprocessing/" not in record.frames.rpartition("\n")[2]
    return record.name in _MULTI_RANK_ERRORS or bool(_SEVERAL_TASKS.match(record.text))
