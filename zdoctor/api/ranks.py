"""`zdoctor.run_on_ranks`: call a function on several ranks, typically from a test."""

from __future__ import annotations

import contextlib
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle

from zdoctor.environment import devices
from zdoctor.frontends.live.locations import is_user_file
from zdoctor.launch.events import Event
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.serialization import dumps
from zdoctor.model.errors import UsageError
from zdoctor.model.probe import named_ranks

Result = TypeVar("Result")
_STARTUP_TIMEOUT_S = 300.0
_LOG_LINES = 40


def run_on_ranks(
    function: Callable[..., Result],
    *arguments: Any,
    gpus: int | None = None,
    cpu: int | None = None,
    share_gpu: bool = False,
    timeout: float = 300.0,
) -> list[Result]:
    """Call `function(*arguments)` on new ranks, and return their results in rank order.

    The default process group is initialised, and each rank's GPU is its current device. If a rank
    fails, or the function takes more than `timeout` seconds, this raises AssertionError with that
    rank's traceback.
    """
    __tracebackhide__ = True
    if not timeout > 0:
        raise UsageError("the timeout must be more than 0 seconds.")
    if missing := devices.missing_packages_message("a rank", ["torch"]):
        raise UsageError(missing)
    chosen = devices.choose(gpus, cpu, share_gpu=share_gpu)
    with tempfile.TemporaryDirectory(prefix="zdoctor-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(_pickle_call(function, arguments))
        with chosen.supervisor(folder, ["torch"], silence_s=_STARTUP_TIMEOUT_S) as supervisor:

            def start_timeout(event: Event) -> None:
                if event["kind"] == "ready":
                    supervisor.silence_s = timeout

            task_arguments = {"folder": name, "device": chosen.kind}
            task = "zdoctor.instrument.call_on_rank:call"
            outcome = supervisor.run("call", task, task_arguments, chosen.count, start_timeout)
        for rank, log in enumerate(outcome.logs):
            sys.stdout.writelines(f"[rank{rank}] {line}\n" for line in _read_lines(log))
        if outcome.failure:
            raise AssertionError(_failure_message(outcome, folder))
        return [pickle.loads((folder / f"result{r}").read_bytes()) for r in range(chosen.count)]


def _pickle_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    try:
        with _tests_by_value():
            return dumps((function, arguments))
    except Exception as error:
        raise UsageError(f"the function and its arguments cannot be pickled: {error}.") from error


@contextlib.contextmanager
def _tests_by_value() -> Iterator[None]:
    """Make cloudpickle serialise the user's test modules by value instead of by import.

    A rank may be unable to import a test module, and an import would lose pytest's rewritten
    asserts.
    """
    known = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name, module in [*sys.modules.items()]:
            names = vars(module) if type(module) is ModuleType else {}
            is_rewritten = "pytest" in type(names.get("__loader__")).__module__
            is_test = is_rewritten and is_user_file(names.get("__file__") or "")
            if is_test and names.get("__name__") == name and name not in known:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _failure_message(outcome: Outcome, folder: Path) -> str:
    """Return the text of the AssertionError: the failure, then the traceback or the log's end."""
    assert outcome.failure
    # These edits depend on the wording of `Supervisor._explain_stall` and `Outcome.blame`. The log
    # paths are removed because their folder is temporary.
    detail = re.sub(r" \(log: .*\)$|, and each rank's stack is in .*$", "", outcome.failure.detail)
    detail = detail.replace("no progress for", "timed out after", 1)
    ranks = outcome.failure.ranks
    parts = [f"The run failed{f' on {named_ranks(ranks)}' * bool(ranks)}: {detail}"]
    for rank in ranks[:1] or range(len(outcome.logs)):
        lines = (
            _read_lines(folder / f"traceback{rank}")
            or _read_lines(outcome.logs[rank])[-_LOG_LINES:]
        )
        parts.append("\n".join([f"Rank {rank}:", *lines]))
    return "\n\n".join(parts)


def _read_lines(file: Path) -> list[str]:
    return file.read_text("utf-8", "replace").splitlines() if file.exists() else []
