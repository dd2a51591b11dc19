"""The parent of all ranks: it imports the frameworks once, then forks ranks on request.

Requests come as JSON lines on standard input. When that closes, the supervisor is gone, however
it died, and the nursery takes its whole process group down.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import select
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import psutil

from zdoctor.launch.events import emit, log_of
from zdoctor.launch.stalls import format_top_frames, start_status_thread

_PR_SET_PDEATHSIG = 1
_LOG_VARIABLE = "ZDOCTOR_LOG"
_REAP_INTERVAL_S = 0.02


def serve() -> None:
    """The command's arguments are the modules to import."""
    # A scheduler signals every process of a job, and the ranks may need us while they save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    preload, sys.argv[1:] = sys.argv[1:], []
    # The imports make no garbage worth the sixth of their time that looking for it takes.
    gc.disable()
    try:
        for number, module in enumerate(preload):
            try:
                importlib.import_module(module)
            except Exception:
                # A rank that needs the module will meet this error itself, and report it.
                traceback.print_exc()
            if _has_started_cuda():
                print(f"{module} starts CUDA, which no fork survives; each rank will import it.")
                os.execv(sys.executable, sys.orig_argv[: number - len(preload)])
        # Spares each fork from scanning, and so copying, all that the imports made.
        gc.freeze()
        gc.enable()
        _serve_requests()
    except Exception:
        traceback.print_exc()
    finally:
        # A rank's children may have groups of their own, as ninja's compilers do.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        os.killpg(0, signal.SIGKILL)


def _has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    # Until cuInit, every call answers with an error.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _serve_requests() -> None:
    ranks: dict[int, int] = {}
    while True:
        if select.select([sys.stdin], [], [], _REAP_INTERVAL_S if ranks else None)[0]:
            line = sys.stdin.readline()
            if not line:
                return
            request = json.loads(line)
            for rank, log, variables in request["ranks"]:
                pid = os.fork()
                if pid == 0:
                    _run_rank(rank, log, variables, request)
                ranks[pid] = rank
            emit("started")
        for pid in list(ranks):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                emit("exit", rank=ranks.pop(pid), code=os.waitstatus_to_exitcode(status))


def _run_rank(rank: int, log: str, variables: dict[str, str], request: dict[str, Any]) -> NoReturn:
    code = 1
    try:
        _init_rank_process(rank, request["world_size"], log, variables)
        module, function = request["task"].split(":")
        getattr(importlib.import_module(module), function)(**request["arguments"])
        emit("done")
        code = 0
    except BaseException as error:
        # The log's disk may be full.
        with contextlib.suppress(OSError):
            traceback.print_exc()
        emit(
            "error",
            message=_one_line(error),
            stack=format_top_frames(traceback.extract_tb(error.__traceback__)),
        )
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)


def _one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    # torch's checkpoint errors hold each rank's whole traceback, and end with the cause.
    if any(line.startswith("Traceback") for line in lines):
        lines = lines[-1:]
    return f"{type(error).__name__}: {' '.join(' '.join(lines).split())}"


def _init_rank_process(rank: int, size: int, log: str, variables: dict[str, str]) -> None:
    """Give a fresh fork its own identity and log."""
    identity = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size), **variables}
    os.environ.update(identity, RANK=str(rank), WORLD_SIZE=str(size))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _redirect_output(log)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    faulthandler.register(signal.SIGTERM, chain=True)
    start_status_thread()


def switch_log(name: str) -> None:
    """In a rank: from here on, its log is that of a run called `name`."""
    sys.stdout.flush()
    sys.stderr.flush()
    _redirect_output(
        str(log_of(Path(os.environ[_LOG_VARIABLE]).parent, name, int(os.environ["RANK"])))
    )
    emit("log", name=name)


def _redirect_output(log: str) -> None:
    os.environ[_LOG_VARIABLE] = log
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
