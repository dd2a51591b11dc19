"""Ask libcuda which GPUs it can use.

This file also runs as a script, so it imports only the standard library.
"""

from __future__ import annotations

import ctypes
import json
import subprocess
import sys
import uuid
from typing import NamedTuple


class Answer(NamedTuple):
    """What libcuda said. The GPUs are in CUDA's order, after CUDA_VISIBLE_DEVICES."""

    # The CUresult of the call that failed, 0 if none did, and None if CUDA could not be asked.
    status: int | None
    # The name of that CUresult, or why CUDA could not be asked.
    reason: str = ""
    # The newest CUDA version that the driver supports, such as 12080.
    version: int = 0
    names: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()


def ask(timeout_s: float) -> Answer:
    """Ask in a new process, since one that has initialised CUDA cannot fork ranks."""
    try:
        child = subprocess.Popen(
            [sys.executable, "-S", __file__],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError as error:
        return Answer(None, str(error))
    try:
        output = child.communicate(timeout=timeout_s)[0]
    except subprocess.TimeoutExpired:
        # Do not wait for it: a process that is stuck in the driver does not die.
        child.kill()
        return Answer(None, f"it did not answer within {timeout_s:.0f} s")
    try:
        # A library that intercepts CUDA may print lines of its own.
        line = next(each for each in output.splitlines() if each.startswith(b'{"cuda": '))
        status, reason, version, names, uuids = json.loads(line)["cuda"]
    except (StopIteration, ValueError):
        return Answer(None, f"the process that asked it exited with code {child.returncode}")
    return Answer(status, reason, version, tuple(names), tuple(uuids))


def ask_in_this_process() -> Answer:
    """Initialise CUDA and list its GPUs."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Answer(None, "libcuda.so.1 cannot be loaded")
    version, count, device = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, identifier = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    names, uuids = [], []
    status = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGetCount(ctypes.byref(count))
    )
    for index in range(count.value):
        status = (
            status
            or driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceGetUuid(identifier, device)
        )
        names.append(name.value.decode(errors="replace"))
        uuids.append(f"GPU-{uuid.UUID(bytes=identifier.raw)}")
    if status:
        reason = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(reason))
        return Answer(status, (reason.value or b"an unknown error").decode())
    return Answer(0, "", version.value, tuple(names), tuple(uuids))


if __name__ == "__main__":
    print("\n" + json.dumps({"cuda": ask_in_this_process()}))
