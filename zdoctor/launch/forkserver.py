"""The fork server: it imports the frameworks once, then forks ranks on request.

Requests arrive as JSON lines on standard input. That pipe closes however the supervisor exits, and
the server then kills its whole process group.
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

from zdoctor.launch.events import emit, rank_log_path
from zdoctor.launch.stalls import format_top_frames, start_status_thread

_PR_SET_PDEATHSIG = 1
_LOG_VARIABLE = "ZDOCTOR_LOG"
_REAP_INTERVAL_S = 0.02


def serve() -> None:
    """Import the modules named on the command line, then serve requests until stdin closes."""
    # A scheduler sends these to every process of a job. The server must survive them, because the
    # ranks may still be saving a checkpoint.
    for stopping in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(stopping, signal.SIG_IGN)
    preload, sys.argv[1:] = sys.argv[1:], []
    # Garbage collection takes about a sixth of the import time and frees little, so pause it.
    gc.disable()
    try:
        for number, module in enumerate(preload):
            try:
                importlib.import_module(module)
            except Exception:
                # A rank that needs the module will hit the same error and report it.
                traceback.print_exc()
            if _has_started_cuda():
                print(f"{module} initialises CUDA, which breaks fork; each rank will import it.")
                os.execv(sys.executable, sys.orig_argv[: number - len(preload)])
        # Otherwise the garbage collector in each fork would touch, and so copy, every object that
        # the imports created.
        gc.freeze()
        gc.enable()
        _serve_requests()
    except Exception:
        traceback.print_exc()
    finally:
        # A rank's children may be in other process groups, as ninja's compilers are.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        os.killpg(0, signal.SIGKILL)


def _has_started_cuda() -> bool:
    # ROCm has no call that would not start it, but opens its driver's device when it does start.
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if descriptor.readlink().name == "kfd":
                return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    # Before cuInit, every driver call returns an error.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _serve_requests() -> None:
    """Fork the requested ranks, and emit an "exit" event for each one that ends."""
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
    """Run the requested task in a forked process, report the result, and exit."""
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
    """Format an exception as a single line."""
    lines = str(error).strip().splitlines()
    # torch's checkpoint errors contain each rank's whole traceback. The cause is the last line.
    if any(line.startswith("Traceback") for line in lines):
        lines = lines[-1:]
    return f"{type(error).__name__}: {' '.join(' '.join(lines).split())}"


def _init_rank_process(rank: int, size: int, log: str, variables: dict[str, str]) -> None:
    """Set up a new fork's environment variables, log file and signal handlers."""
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
    """Redirect this rank's further output to its log file for the run called `name`."""
    sys.stdout.flush()
    sys.stderr.flush()
    _redirect_output(
        str(rank_log_path(Path(os.environ[_LOG_VARIABLE]).parent, name, int(os.environ["RANK"])))
    )
    emit("log", name=name)


def _redirect_output(log: str) -> None:
    os.environ[_LOG_VARIABLE] = log
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
