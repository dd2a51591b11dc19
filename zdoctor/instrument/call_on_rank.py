"""The rank-side task that calls a user's function once the process group is initialized."""

from __future__ import annotations

import os
import pickle
import sys
import traceback
from pathlib import Path

from zdoctor.instrument import cpu_patches
from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.launch.serialization import dumps


def call(folder: str, device: str) -> None:
    """Run the function pickled in `folder`, and write this rank's result or traceback there."""
    # The frameworks require these variables. The process group already exists when they read
    # them, so nothing listens on this port.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    world = World.join(device, os.path.join(folder, "rendezvous"))
    try:
        function, arguments = pickle.loads(Path(folder, "call").read_bytes())
        if device == "cpu" and "deepspeed" in sys.modules:
            cpu_patches.skip_deepspeed_shm_op()
        world.barrier()
        emit("ready")
        emit("phase", name="the function")
        result = dumps(function(*arguments))
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("zdoctor."):
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames)
        Path(folder, f"traceback{world.rank}").write_text("".join(lines), "utf-8", "replace")
        raise
    Path(folder, f"result{world.rank}").write_bytes(result)
    world.leave()
