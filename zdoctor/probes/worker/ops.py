"""Build DeepSpeed's ops in the directory that TORCH_EXTENSIONS_DIR names."""

import contextlib
import fcntl
import os
import re
import time
import traceback
from pathlib import Path

from deepspeed.accelerator import get_accelerator

from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.user_code import UserCode


def build(config: TrainConfig, code: UserCode, world: World, names: list[str]) -> None:
    """Build and load each op, one rank at a time, and report its error message if it fails."""
    folder = Path(os.environ["TORCH_EXTENSIONS_DIR"])
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        emit("phase", name=f"building {name}")
        started, problem = time.monotonic(), ""
        with open(folder / "turn", "w") as lock_file:
            # Some cluster file systems have no locks.
            with contextlib.suppress(OSError):
                fcntl.flock(lock_file, fcntl.LOCK_EX)
                # A killed build leaves torch's lock file, and the next build would wait forever.
                for stale in folder.glob("*/lock"):
                    stale.unlink()
            try:
                get_accelerator().create_op_builder(f"{name}Builder").load()
            except Exception as error:
                traceback.print_exc()
                lines = str(error).splitlines() or [type(error).__name__]
                problem = next(
                    (e for e in lines[1:] if re.search(r"error:|not found", e)), lines[0]
                )
        emit("op", name=name, message=problem.strip(), seconds=time.monotonic() - started)
