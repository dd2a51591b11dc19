"""The tasks that use torch's TCPStore outside a process group."""

import os
import signal
from datetime import timedelta

import torch.distributed as dist

from zdoctor.launch import network
from zdoctor.launch.events import emit


def share_port(port: int | None, timeout_s: float) -> None:
    """Publish the coordinator's `port` in torchrun's store, or fetch it where it is None."""
    rank, timeout = os.environ["RANK"], timedelta(seconds=timeout_s)
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout
    )
    # torchrun's store outlives a probe, and a job may run several, so each gets its own key.
    prefix = f"zdoctor/meeting/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    key = f"{prefix}/{store.add(f'{prefix}/turns/{rank}', 1)}/port"
    if port is not None:
        store.set(key, str(port))
    emit("port", number=int(store.get(key)))


def host_store(address: str) -> None:
    """Serve the store of all process groups. In a process of its own, it outlives any rank."""
    server = network.listen(address)
    port = server.getsockname()[1]
    _store = dist.TCPStore(
        "localhost" if server.getsockname()[0] in ("::", "0.0.0.0") else server.getsockname()[0],
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=server.detach(),
    )
    emit("port", number=port)
    while True:
        signal.pause()
