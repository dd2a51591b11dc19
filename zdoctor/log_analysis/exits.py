"""Parse the reports that launchers, SLURM and the shell print when a process exits."""

from __future__ import annotations

import re
from collections.abc import Callable

from zdoctor.log_analysis import signatures
from zdoctor.log_analysis.phrases import Phrases
from zdoctor.log_analysis.prefixes import MAX_RANKS, Origin
from zdoctor.log_analysis.ranks import RankTable
from zdoctor.log_analysis.records import ErrorRecord

# The ways to report each signature's exit status. The signal numbers are Linux's, whichever system
# reads the log.
_SIGNALS = {
    "killed": ("-9", "137", "SIGKILL", "Killed"),
    "segmentation-fault": ("-11", "139", "SIGSEGV", "Segmentation fault"),
    "bus-error": ("-7", "135", "SIGBUS", "Bus error"),
    "aborted": ("-6", "134", "SIGABRT", "Aborted"),
    "crashed": ("-4", "-8", "132", "SIGILL", "SIGFPE", "Illegal instruction"),
    "stopped": ("-15", "-2", "-1", "143", "130", "SIGTERM", "SIGINT", "SIGHUP", "Terminated"),
    "host-out-of-memory": ("Out Of Memory",),
}
_SIGNATURE_BY_STATUS = {status: name for name, statuses in _SIGNALS.items() for status in statuses}
_SIGNAL_WORDS = (
    "Killed|Segmentation fault|Bus error|Aborted|Illegal instruction|Terminated|Out Of Memory"
)
_CODE, _RANK = r"-?\d{1,4}", r"\d{1,6}"
_REPORTS = Phrases(
    (
        rf"failed \(exitcode: (?P<status>{_CODE})\) local_rank: (?P<local_rank>{_RANK})",
        # DeepSpeed prints the command of the last rank that it started, not of the one that failed,
        # so the rank in this line is ignored.
        rf"exits with return code = (?P<status>{_CODE})",
        rf"\[rank: (?P<local_rank>{_RANK})\] Child process .* with code (?P<status>{_CODE})",
        rf"process (?P<local_rank>{_RANK}) terminated with (?:signal|exit code) (?P<status>\w+)",
        rf"^srun: error: (?P<host>[^\s:]{{1,80}}): tasks? (?:(?P<task>{_RANK})|[\d,-]+): "
        rf"(?:Exited with exit code )?(?P<status>{_SIGNAL_WORDS}|{_CODE})",
        rf"noticed that process rank (?P<task>{_RANK}) with PID \d+ on node (?P<host>\S{{1,80}}) "
        r"exited on signal \d+ \((?P<status>[\w ]+)\)",
        rf", rank (?P<rank>{_RANK}) (?:died of signal \d+ \(|exited early with code )"
        r"(?P<status>[\w ]+?)(?:\)| \(log)",
        r"^subprocess.CalledProcessError.* died with <Signals\.(?P<status>\w+)",
        rf"^pdsh@\S+ (?P<host>\S{{1,80}}): ssh exited with exit code (?P<status>{_CODE})",
        rf"^(?:\S+: line \d+: +\d+ )?(?P<status>{_SIGNAL_WORDS})(?: +\(core dumped\)|  |\s*$)",
    )
)
_TORCHRUN_ENTRY = re.compile(
    rf"\s*(?:host +: (?P<host>\S{{1,80}})"
    rf"|rank +: (?P<rank>{_RANK}) \(local_rank: (?P<local>{_RANK})"
    rf"|exitcode +: (?P<status>{_CODE}) \(pid: (?P<pid>\d{{1,9}})|(?P<root>Root Cause \(first))"
)
_SIGNALLED = re.compile(r"Sending process (\d{1,9}) closing signal|Killing subprocess")


class ExitParser:
    """Emits a record for each reported exit with a non-zero code or a signal."""

    def __init__(self, emit: Callable[[ErrorRecord], None], rank_table: RankTable) -> None:
        self._emit, self._rank_table = emit, rank_table
        # For each torchrun, the process that its summary is currently describing, and whether that
        # entry is under "Root Cause".
        self.entries: dict[Origin, tuple[Origin, bool]] = {}
        # The PIDs that a launcher has signalled to stop.
        self._signalled: set[int] = set()

    def scan_line(self, line_number: int, origin: Origin, text: str, progress: int) -> bool:
        """Consume a line, and return whether it is part of an exit report."""
        if found := _SIGNALLED.search(text):
            self._rank_table.has_launcher = True
            if found[1] and len(self._signalled) < MAX_RANKS:
                self._signalled.add(int(found[1]))
            return True
        if found := _TORCHRUN_ENTRY.match(text):
            self._read_entry(line_number, origin, found, progress)
            return True
        for _, found in _REPORTS.search(text):
            self._read_report(line_number, origin, text, found.groupdict(), progress)
            return True
        return False

    def _read_entry(
        self, line_number: int, origin: Origin, found: re.Match[str], progress: int
    ) -> None:
        """Read one line of the failure summary that torchrun prints with ChildFailedError."""
        if len(self.entries) > 1024:
            self.entries.clear()
        process, is_first_failure = self.entries.get(origin, (origin, False))
        if found["root"]:
            is_first_failure = True
        elif found["host"]:
            process = origin._replace(host=found["host"])
        elif found["rank"]:
            process = process._replace(rank=int(found["rank"]), local_rank=int(found["local"]))
            self._rank_table.add_origin(process)
            self._rank_table.add_origin(process._replace(host=origin.host))
        else:
            # torchrun also lists the ranks that it stopped itself as failures, so skip those.
            if is_first_failure or int(found["pid"]) not in self._signalled:
                text = f"torchrun reports exit code {found['status']}"
                self._report(
                    line_number, process, text, found["status"], progress, is_first_failure
                )
            is_first_failure = False
        self.entries[origin] = process, is_first_failure

    def _read_report(
        self, line_number: int, origin: Origin, text: str, groups: dict[str, str], progress: int
    ) -> None:
        self._rank_table.has_launcher |= "local_rank" in groups or "return code" in text
        numbers = {
            key: int(groups[key]) for key in ("rank", "local_rank", "task") if groups.get(key)
        }
        process = Origin(
            numbers.get("rank"),
            numbers.get("local_rank"),
            numbers.get("task", origin.task),
            groups.get("host", origin.host),
        )
        if "return code" in text:
            text = f"deepspeed reports exit code {groups['status']}"
        elif "failed (exitcode" in text:
            text = f"torchrun reports exit code {groups['status']}"
        self._report(line_number, process, text.strip()[:300], groups["status"], progress, False)

    def _report(
        self,
        line_number: int,
        process: Origin,
        text: str,
        status: str,
        progress: int,
        is_first_failure: bool,
    ) -> None:
        if status != "0":
            is_signal = status.startswith(("-", "SIG"))
            signature = signatures.by_name(
                _SIGNATURE_BY_STATUS.get(status, "crashed" if is_signal else "rank-failed")
            )
            self._emit(
                ErrorRecord(
                    line_number,
                    process,
                    text,
                    signature,
                    progress,
                    True,
                    is_first_failure=is_first_failure,
                )
            )
