"""Says what a check understood of each job, and which parts of it were not found."""

from __future__ import annotations

from collections.abc import Iterable

from zdoctor.model.findings import Understood
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, known_or

_FRAMEWORKS = {
    "lightning": "a Lightning Trainer",
    "fabric": "Lightning Fabric",
    "transformers": "a Transformers Trainer",
    "accelerate": "an Accelerator",
    "espnet": "ESPnet",
    "deepspeed": "a DeepSpeed engine",
    "torch": "plain PyTorch",
    "zdoctor": "zdoctor's trainer",
}
_ENGINES = {"deepspeed": "DeepSpeed", "fsdp": "FSDP", "fsdp2": "FSDP2", "ddp": "DDP"}
_TOOLS = {"accelerate": "accelerate launch", "other": "the command"}


def understood(setups: Iterable[Setup]) -> list[Understood]:
    """Return one description for each distinct job."""
    jobs = (_describe(setup) for setup in setups)
    return [*dict.fromkeys(job for job in jobs if job)]


def _describe(setup: Setup) -> Understood | None:
    launcher, parts = setup.launcher, []
    at = setup.at
    if launcher and isinstance(launcher.script, Known):
        at = launcher.at or at
        parts.append(f"{_TOOLS.get(launcher.tool, launcher.tool)} starts {launcher.script.value}")
    if setup.framework:
        engine = setup.framework != "deepspeed" and _ENGINES.get(known_or(setup.engine, ""))
        parts.append(_FRAMEWORKS[setup.framework] + f" with {engine}" * bool(engine))
    if not parts:
        parts.append("a launch command" if launcher and launcher.is_certain else "a config")
    if ranks := known_or(setup.data_parallel_size, 0):
        parts.append(f"{ranks} rank{'s' * (ranks > 1)}")
    return at and Understood(at, "; ".join(parts))
