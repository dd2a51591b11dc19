"""Decides where the ranks run, and what they need."""

from __future__ import annotations

import math
import os
import platform
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.errors import UsageError
from zdoctor.model.job import zero_stage

_DEFAULT_CPU_RANKS = 2
_GPU_QUERY_S = 120.0
# `deepspeed.initialize` imports the last two when it is called, at 2 s for each set of ranks.
_DEEPSPEED_MODULES = [
    "zdoctor.train.engines.zero",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.reflow.reflow_cpu_adam",
]


@dataclass(frozen=True)
class Devices:
    kind: str
    count: int
    description: str
    # Set when the user named no devices and none but the CPU was found.
    notice: str | None = None

    def supervisor(
        self,
        log_dir: Path,
        strategies: Iterable[str],
        deadline: float = math.inf,
        silence_s: float = math.inf,
    ) -> Supervisor:
        environment = {
            "OMP_NUM_THREADS": str(max(1, _cores() // self.count)),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        environment = {key: os.environ.get(key, value) for key, value in environment.items()}
        # On GPUs each rank imports for itself: an import may start CUDA, which no fork survives.
        preload = []
        if self.kind == "cpu":
            environment.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
            preload = ["zdoctor.train.rank", "torch._dynamo", "zdoctor.train.engines.native"]
            if any(zero_stage(strategy) is not None for strategy in strategies):
                preload += _DEEPSPEED_MODULES
        return Supervisor(
            log_dir,
            environment=environment,
            preload=preload,
            deadline=deadline,
            silence_s=silence_s,
        )


def missing_package(strategy: str) -> str | None:
    """A sentence on what must be installed before `strategy` can run, if anything."""
    needed = ["torch", "numpy"] + ["deepspeed"] * (zero_stage(strategy) is not None)
    return not_installed(strategy, needed)


def not_installed(user: str, needed: Iterable[str]) -> str | None:
    missing = [package for package in needed if find_spec(package) is None]
    if not missing:
        return None
    return (
        f"{user} needs {' and '.join(missing)}, which this Python lacks; "
        f"run: pip install {' '.join(missing)}"
    )


def choose(gpus: int | None, cpu: int | None, deadline: float = math.inf) -> Devices:
    """The devices asked for, or every GPU, or two CPU ranks. GPUs never fall back to the CPU."""
    if gpus is not None and cpu is not None:
        raise UsageError("give --gpus or --cpu, not both.")
    if any(count is not None and count < 1 for count in (gpus, cpu)):
        raise UsageError("the number of ranks must be at least 1.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("zdoctor starts its own ranks on one machine; run it without torchrun.")
    if cpu is not None:
        return _cpu(cpu)
    names, why_none = _find_gpus(deadline)
    if gpus is not None and gpus > len(names):
        found = f"only {len(names)}" if names else f"none ({why_none})"
        raise UsageError(
            f"--gpus {gpus} asks for more GPUs than torch can see here, which is {found}; "
            f"use --cpu {_DEFAULT_CPU_RANKS} to run on CPU ranks."
        )
    if not names:
        notice = f"No GPU is visible ({why_none}), so this ran on {_DEFAULT_CPU_RANKS} CPU ranks."
        return _cpu(_DEFAULT_CPU_RANKS, notice)
    names = names[:gpus]
    cards = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return Devices("cuda", len(names), f"{cards} (NCCL)")


def _cpu(count: int, notice: str | None = None) -> Devices:
    ranks = f"{count} CPU rank{'s' * (count != 1)}"
    return Devices("cpu", count, f"{ranks} (gloo, {_cores()} {platform.machine()} cores)", notice)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _find_gpus(deadline: float) -> tuple[list[str], str]:
    """Ask torch, in another process: only it knows which GPUs it can really use."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Supervisor(Path(folder), deadline=deadline, silence_s=_GPU_QUERY_S) as supervisor,
    ):
        outcome = supervisor.run("gpus", "zdoctor.train.gpus:report", {}, 1)
    if outcome.failure:
        errors = outcome.of_kind("error")
        cause = errors[0]["message"] if errors else "it gave no answer in time"
        raise UsageError(f"torch could not list the GPUs: {cause}")
    names = [event["name"] for event in outcome.of_kind("gpu")]
    return names, "".join(event["message"] for event in outcome.of_kind("no-gpu"))
