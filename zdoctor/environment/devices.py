"""Select the GPUs or CPU ranks to run on, and check that the required packages are installed."""

from __future__ import annotations

import math
import os
import platform
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from zdoctor.launch.placement import Placement, find_placement
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import zero_stage

_DEFAULT_CPU_RANKS = 2
_GPU_QUERY_S = 120.0


class FoundGpu(NamedTuple):
    name: str
    # Empty if the driver does not tell.
    uuid: str


@dataclass(frozen=True)
class Devices:
    """The devices of a run: `count` ranks of `kind` "cuda" or "cpu"."""

    kind: str
    count: int
    description: str
    # A message for the user, set when no devices were requested and no GPU was found.
    notice: str | None = None
    # Set when a launcher started this process as one of the ranks.
    placement: Placement | None = None
    # Whether all ranks use the first GPU.
    is_shared: bool = False
    # The ranks on this node, if a probe has others on other nodes.
    ranks_here: int | None = None
    # The GPUs of this machine that are used, or why there are none.
    gpus: tuple[FoundGpu, ...] = ()
    why_no_gpu: str = ""

    @property
    def is_main(self) -> bool:
        """Whether this process starts rank 0, and so is the one that prints and writes files."""
        return self.placement is None or self.placement.rank == 0

    def supervisor(
        self,
        log_dir: Path,
        preload: Sequence[str] = (),
        deadline: float = math.inf,
        silence_s: float = math.inf,
        variables: Mapping[str, str] | None = None,
    ) -> Supervisor:
        """Return a supervisor for ranks on these devices, which start with `preload` imported."""
        local_ranks = self.placement.local_size if self.placement else self.ranks_here or self.count
        environment = {"OMP_NUM_THREADS": str(max(1, _cores() // local_ranks))}
        if self.placement is None and self.ranks_here is None:
            environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        if self.kind == "cuda":
            # Otherwise `torch.cuda.is_available` initialises CUDA in the fork server, and each rank
            # has to repeat the imports.
            environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        environment = {key: os.environ.get(key, value) for key, value in environment.items()}
        # DeepSpeed looks for ninja on PATH, so add the scripts directory as activating the virtual
        # environment would.
        environment["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        if self.kind == "cpu":
            environment.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
        return Supervisor(
            log_dir,
            environment={**environment, **(variables or {})},
            preload=preload,
            deadline=deadline,
            silence_s=silence_s,
            placement=self.placement,
            variables_of=_shared_gpu_variables if self.is_shared else lambda rank: {},
        )


def _shared_gpu_variables(rank: int) -> dict[str, str]:
    """Return the environment variables that let `rank` share the first GPU.

    NCCL rejects two ranks on one GPU unless they appear to be on different hosts.
    """
    separate_host = {"NCCL_HOSTID": f"zdoctor-{rank}", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return {**separate_host, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def missing_package(strategy: str) -> str | None:
    """Return a message if `strategy` needs a package that is not installed."""
    needed = ["torch", "numpy"] + ["deepspeed"] * (zero_stage(strategy) is not None)
    return missing_packages_message(strategy, needed)


def missing_packages_message(needed_by: str, needed: Iterable[str]) -> str | None:
    """Return a message with the pip command if any package in `needed` is not installed."""
    missing = [package for package in needed if find_spec(package) is None]
    if not missing:
        return None
    return (
        f"{needed_by} needs {' and '.join(missing)}, which this Python environment does not have; "
        f"run: pip install {' '.join(missing)}"
    )


def choose(
    gpus: int | None, cpu: int | None, deadline: float = math.inf, share_gpu: bool = False
) -> Devices:
    """Return the requested devices. The default is every GPU, or two CPU ranks if there is none.

    An explicit request for GPUs never falls back to the CPU: it raises UsageError.
    """
    check_counts(gpus, cpu)
    if share_gpu and cpu is not None:
        raise UsageError("--share-gpu runs all ranks on one GPU; use it with --gpus, not --cpu.")
    if cpu is not None:
        return _cpu(cpu)
    visible, why_none = find_gpus(deadline)
    names = [gpu.name for gpu in visible]
    if share_gpu:
        if not names:
            raise UsageError(f"--share-gpu needs a GPU, but torch sees none ({why_none}).")
        count = gpus or _DEFAULT_CPU_RANKS
        description = f"{count} ranks on one {names[0]} (NCCL)"
        return Devices("cuda", count, description, is_shared=True, gpus=(visible[0],))
    if gpus is not None and gpus > len(names):
        found = f"only {len(names)}" if names else f"none ({why_none})"
        raise UsageError(
            f"--gpus {gpus} asks for more GPUs than torch can see here, which is {found}; "
            f"use --cpu {_DEFAULT_CPU_RANKS} to run on CPU ranks."
        )
    if not names:
        notice = f"No GPU is visible ({why_none}), so this ran on {_DEFAULT_CPU_RANKS} CPU ranks."
        return replace(_cpu(_DEFAULT_CPU_RANKS, notice), why_no_gpu=why_none)
    names = names[:gpus]
    models = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return Devices("cuda", len(names), f"{models} (NCCL)", gpus=tuple(visible[:gpus]))


def choose_or_join(gpus: int | None, cpu: int | None) -> Devices:
    """Return the devices of the launcher's job that this process is in, or else `choose`."""
    placement = find_placement(os.environ)
    if placement is None:
        return choose(gpus, cpu)
    check_counts(gpus, cpu)
    launcher, size = placement.launcher, placement.world_size
    if (gpus or cpu or size) != size:
        raise UsageError(
            f"--{'gpus' if gpus else 'cpu'} is {gpus or cpu}, but {launcher} started {size} ranks; "
            "start one rank per device."
        )
    names, why_none = ([], "") if cpu else find_gpus()
    if not names and not gpus:
        notice = None if cpu else f"No GPU is visible ({why_none}), so this ran on CPU ranks."
        return Devices("cpu", size, f"{size} CPU ranks under {launcher} (gloo)", notice, placement)
    if launcher == "srun" and len(names) == 1:
        # With --gpus-per-task, each task sees only its own GPU.
        placement = replace(placement, local_rank=0, local_size=1)
    if placement.local_rank >= len(names):
        visible = (
            f"only {len(names)} GPU{'s' * (len(names) > 1)}" if names else f"no GPU ({why_none})"
        )
        raise UsageError(
            f"{launcher} started {placement.local_size} ranks on this node, but torch sees "
            f"{visible}."
        )
    return Devices("cuda", size, f"{size} GPUs under {launcher} (NCCL)", None, placement)


def check_counts(gpus: int | None, cpu: int | None) -> None:
    if gpus is not None and cpu is not None:
        raise UsageError("give --gpus or --cpu, not both.")
    if any(count is not None and count < 1 for count in (gpus, cpu)):
        raise UsageError("the number of ranks must be at least 1.")


def _cpu(count: int, notice: str | None = None) -> Devices:
    ranks = f"{count} CPU rank{'s' * (count != 1)}"
    return Devices("cpu", count, f"{ranks} (gloo, {_cores()} {platform.machine()} cores)", notice)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def find_gpus(deadline: float = math.inf) -> tuple[list[FoundGpu], str]:
    """Return the GPUs that torch can use, and the reason if there are none.

    Only torch knows which GPUs it can use. The query runs in another process, so that this one
    never initialises CUDA.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        Supervisor(Path(folder), deadline=deadline, silence_s=_GPU_QUERY_S) as supervisor,
    ):
        outcome = supervisor.run("gpus", "zdoctor.environment.list_gpus:report", {}, 1)
    if outcome.failure:
        errors = outcome.of_kind("error")
        cause = errors[0]["message"] if errors else "it did not respond in time"
        raise UsageError(f"torch could not list the GPUs: {cause}")
    gpus = [FoundGpu(event["name"], event.get("uuid", "")) for event in outcome.of_kind("gpu")]
    return gpus, "".join(event["message"] for event in outcome.of_kind("no-gpu"))
