"""The arguments of one probe, and what can be made of them before its devices are known."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from zdoctor import environment
from zdoctor.environment.devices import Devices, check_counts, missing_package
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.errors import UsageError
from zdoctor.probes import ops, transport
from zdoctor.probes.plan import Plan, Settings, make_plan, precisions_for, strategies_for
from zdoctor.probes.task_runner import SILENCE_S
from zdoctor.probes.tasks import FOLDER_PREFIX
from zdoctor.train import launcher
from zdoctor.train.text_files import text_path


@dataclass(frozen=True)
class Request:
    """The arguments of one probe."""

    # Under a launcher, a node that cannot read the files must still connect, to say so.
    read_settings: Callable[[], Settings]
    gpus: int | None
    cpu: int | None
    share_gpu: bool
    strategy: str | Sequence[str] | None
    precision: str | Sequence[str] | None
    model: str | None
    # The `time.monotonic()` value by which the ranks must have ended.
    deadline: float
    log_dir: Path | None
    checkpoint_dir: Path | None
    # The least bus bandwidth of an all-reduce, in bytes per second.
    least_rate: float

    def prepare(self) -> Prepared:
        """Read the setup and choose the runs. Raises UsageError for a bad argument."""
        check_counts(self.gpus, self.cpu)
        settings = self.read_settings()
        strategies = strategies_for(self.strategy, settings)
        precisions = precisions_for(self.precision, settings)
        missing = {name: why for name in strategies if (why := missing_package(name))}
        # Unless the user named the strategies, skip those whose engine is not installed.
        if missing and (self.strategy is not None or len(missing) == len(strategies)):
            raise UsageError(next(iter(missing.values())))
        return Prepared(self, settings, strategies, precisions, missing)


@dataclass
class Prepared:
    """A request whose arguments are valid."""

    request: Request
    settings: Settings
    strategies: list[str]
    precisions: list[str]
    # For each strategy that cannot run, the reason.
    missing: dict[str, str]
    _logs: Path | None = None

    @property
    def logs(self) -> Path:
        self._logs = self._logs or new_folder(self.request.log_dir, "logs")
        return self._logs

    def plan(self, world_size: int, on_cpu: bool) -> Plan:
        model = self.request.model
        plan = make_plan(self.settings, self.strategies, self.precisions, world_size, on_cpu, model)
        if not plan.has_user_model:
            text_path(plan.reference)
        return plan

    def supervisor(self, plan: Plan, devices: Devices) -> Supervisor:
        variables = transport.nccl_variables(self.logs) if devices.kind == "cuda" else {}
        if plan.ops:
            variables["TORCH_EXTENSIONS_DIR"] = str(ops.build_folder(environment.versions()))
        runnable = [name for name in self.strategies if name not in self.missing]
        return launcher.new_supervisor(
            devices, self.logs, runnable, self.request.deadline, SILENCE_S, plan.modules, variables
        )


def new_folder(parent: Path | None, content: str) -> Path:
    """Create a new directory, so that a probe overwrites nothing and reads nothing stale."""
    try:
        if parent is not None:
            parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=parent))
    except OSError as error:
        where = parent or tempfile.gettempdir()
        raise UsageError(f"cannot write {content} to {where}: {error.strerror}.") from error
    # Keep a relative path relative, so that each node resolves it in its own working directory.
    return parent / folder.name if parent else folder
