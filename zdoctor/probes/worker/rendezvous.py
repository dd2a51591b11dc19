"""Pass rank 0's join token to the other ranks of torchrun or srun through torch's TCPStore."""

import contextlib
import os
import time
from datetime import timedelta

import torch.distributed as dist

from zdoctor.launch.events import emit


def share_join_token(join_token: str | None, timeout_s: float, until: float | None) -> None:
    """Publish `join_token` on rank 0, or fetch and emit it on a rank where it is None.

    Waits at most `timeout_s`, and no later than the wall-clock time `until`.
    """
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    deadline = min(time.time() + timeout_s, until or float("inf"))

    def time_left() -> timedelta:
        return timedelta(seconds=max(deadline - time.time(), 0.1))

    hosts_store = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, None, hosts_store, time_left(), wait_for_workers=False)
    # torchrun's store outlives a probe, and a job may run several, so each gets its own keys.
    prefix = f"zdoctor/meeting/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix += f"/{store.add(f'{prefix}/turns/{rank}', 1)}"
    if join_token is None:
        store.wait([f"{prefix}/join_token"], time_left())
        emit("join_token", text=store.get(f"{prefix}/join_token").decode())
        store.set(f"{prefix}/{rank}", "")
        return
    store.set(f"{prefix}/join_token", join_token)
    with contextlib.suppress(RuntimeError):
        store.wait([f"{prefix}/{other}" for other in range(1, size)], time_left())
