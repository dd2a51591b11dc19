"""Report on the host's memory, disk space and resource limits."""

from __future__ import annotations

import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from zdoctor.model.environment import Fact, gibibytes

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_LOW_BYTES = 1 << 30
_LOW_FILES = 4096
# Bytes per parameter: offloaded AdamW keeps the parameter, its gradient and two moments in fp32.
_OFFLOADED_BYTES = 16


def facts(folder: Path) -> Iterator[Fact]:
    """Yield facts about memory, /dev/shm, the disk that holds `folder`, and the open-file limit."""
    memory = psutil.virtual_memory()
    total = min([memory.total, *_container_limits()])
    free = min(memory.available, total)
    yield Fact(
        "memory",
        f"{gibibytes(free)} free of {gibibytes(total)}, enough to offload AdamW for at most "
        f"{free / _OFFLOADED_BYTES / 1e9:.2g} billion parameters",
    )
    yield from _free_space(
        "/dev/shm",
        Path("/dev/shm"),
        "NCCL and DataLoader workers crash when it fills; in Docker, raise --shm-size",
    )
    yield from _free_space("disk", folder, "a real model's checkpoint is unlikely to fit")
    files, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= files < _LOW_FILES:
        remedy = (
            "raise it with ulimit -n"
            if hard_limit > files or hard_limit < 0
            else "ask for a higher hard limit"
        )
        yield Fact(
            "open files",
            f"a process may open only {files} files, which DataLoader workers can use up; {remedy}",
            "warning",
        )
    else:
        yield Fact("open files", f"{files if files > 0 else 'any number'} per process")


def _container_limits() -> Iterator[int]:
    """Yield the cgroup memory limits in bytes, if any are set."""
    for file in _CGROUP_LIMITS:
        try:
            yield int(Path(file).read_text())
        except (OSError, ValueError):
            continue


def _free_space(topic: str, folder: Path, consequence: str) -> Iterator[Fact]:
    """Yield the free space in `folder`, as a warning with `consequence` if it is low."""
    try:
        free = shutil.disk_usage(folder).free
    except OSError:
        return
    text = f"{folder} has {gibibytes(free)} free"
    yield (
        Fact(topic, f"{text}: {consequence}", "warning") if free < _LOW_BYTES else Fact(topic, text)
    )
