"""What launchers, SLURM and the shell say about a process that has ended."""

from __future__ import annotations

import re
from collections.abc import Callable

from zdoctor.log_analysis import signatures
from zdoctor.log_analysis.events import Event
from zdoctor.log_analysis.prefixes import MOST_RANKS, Origin
from zdoctor.log_analysis.ranks import RankTable

# Linux's numbers, whatever system reads the log.
_SIGNALS = {
    "killed": ("-9", "137", "SIGKILL", "Killed"),
    "segmentation-fault": ("-11", "139", "SIGSEGV", "Segmentation fault"),
    "bus-error": ("-7", "135", "SIGBUS", "Bus error"),
    "aborted": ("-6", "134", "SIGABRT", "Aborted"),
    "crashed": ("-4", "-8", "132", "SIGILL", "SIGFPE", "Illegal instruction"),
    "stopped": ("-15", "-2", "-1", "143", "130", "SIGTERM", "SIGINT", "SIGHUP", "Terminated"),
    "host-out-of-memory": ("Out Of Memory",),
}
_NAMES = {how: name for name, ways in _SIGNALS.items() for how in ways}
_WORDS = "Killed|Segmentation fault|Bus error|Aborted|Illegal instruction|Terminated|Out Of Memory"
_CODE, _RANK = r"-?\d{1,4}", r"\d{1,6}"
_REPORTS = [
    re.compile(pattern)
    for pattern in (
        rf"failed \(exitcode: (?P<how>{_CODE})\) local_rank: (?P<local_rank>{_RANK})",
        # It prints the command of the last rank that it started, not of the one that failed.
        rf"exits with return code = (?P<how>{_CODE})",
        rf"\[rank: (?P<local_rank>{_RANK})\] Child process .* with code (?P<how>{_CODE})",
        rf"process (?P<local_rank>{_RANK}) terminated with (?:signal|exit code) (?P<how>\w+)",
        rf"^srun: error: (?P<host>[^\s:]{{1,80}}): tasks? (?:(?P<task>{_RANK})|[\d,-]+): "
        rf"(?:Exited with exit code )?(?P<how>{_WORDS}|{_CODE})",
        rf"noticed that process rank (?P<task>{_RANK}) with PID \d+ on node (?P<host>\S{{1,80}}) "
        r"exited on signal \d+ \((?P<how>[\w ]+)\)",
        rf", rank (?P<rank>{_RANK}) (?:died of signal \d+ \(|exited early with code )"
        r"(?P<how>[\w ]+?)(?:\)| \(log)",
        r"^subprocess.CalledProcessError.* died with <Signals\.(?P<how>\w+)",
        rf"^pdsh@\S+ (?P<host>\S{{1,80}}): ssh exited with exit code (?P<how>{_CODE})",
        rf"^(?:\S+: line \d+: +\d+ )?(?P<how>{_WORDS})(?: +\(core dumped\)|  |\s*$)",
    )
]
_ENTRY = re.compile(
    rf"\s*(?:host +: (?P<host>\S{{1,80}})"
    rf"|rank +: (?P<rank>{_RANK}) \(local_rank: (?P<local>{_RANK})"
    rf"|exitcode +: (?P<how>{_CODE}) \(pid: (?P<pid>\d{{1,9}})|(?P<root>Root Cause \(first))"
)
_SIGNALLED = re.compile(r"Sending process (\d{1,9}) closing signal|Killing subprocess")


class Exits:
    def __init__(self, emit: Callable[[Event], None], rank_table: RankTable) -> None:
        self._emit, self._rank_table = emit, rank_table
        # The entry that each torchrun is printing in its summary, and whether it is the root's.
        self.entries: dict[Origin, tuple[Origin, bool]] = {}
        self._signalled: set[int] = set()

    def hear(self, number: int, origin: Origin, text: str, progress: int) -> bool:
        if found := _SIGNALLED.search(text):
            self._rank_table.has_launcher = True
            if found[1] and len(self._signalled) < MOST_RANKS:
                self._signalled.add(int(found[1]))
            return True
        if found := _ENTRY.match(text):
            self._read_entry(number, origin, found, progress)
            return True
        for report in _REPORTS:
            if found := report.search(text):
                self._read_report(number, origin, text, found.groupdict(), progress)
                return True
        return False

    def _read_entry(self, number: int, origin: Origin, found: re.Match[str], progress: int) -> None:
        if len(self.entries) > 1024:
            self.entries.clear()
        who, is_root = self.entries.get(origin, (origin, False))
        if found["root"]:
            is_root = True
        elif found["host"]:
            who = origin._replace(host=found["host"])
        elif found["rank"]:
            who = who._replace(rank=int(found["rank"]), local_rank=int(found["local"]))
            self._rank_table.see(who)
            self._rank_table.see(who._replace(host=origin.host))
        else:
            # torchrun lists the ranks that it stopped itself among the failures.
            if is_root or int(found["pid"]) not in self._signalled:
                text = f"torchrun reports the exit code {found['how']}"
                self._report(number, who, text, found["how"], progress, is_root)
            is_root = False
        self.entries[origin] = who, is_root

    def _read_report(
        self, number: int, origin: Origin, text: str, said: dict[str, str], progress: int
    ) -> None:
        self._rank_table.has_launcher |= "local_rank" in said or "return code" in text
        numbers = {key: int(said[key]) for key in ("rank", "local_rank", "task") if said.get(key)}
        who = Origin(
            numbers.get("rank"),
            numbers.get("local_rank"),
            numbers.get("task", origin.task),
            said.get("host", origin.host),
        )
        if "return code" in text:
            text = f"deepspeed reports the exit code {said['how']}"
        elif "failed (exitcode" in text:
            text = f"torchrun reports the exit code {said['how']}"
        self._report(number, who, text.strip()[:300], said["how"], progress, False)

    def _report(
        self, number: int, who: Origin, text: str, how: str, progress: int, is_root: bool
    ) -> None:
        if how != "0":
            is_signal = how.startswith(("-", "SIG"))
            signature = signatures.named(_NAMES.get(how, "crashed" if is_signal else "rank-failed"))
            self._emit(Event(number, who, text, signature, progress, True, is_root=is_root))
