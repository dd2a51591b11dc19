"""Find the DeepSpeed ops that a setup needs, and report whether they can be built."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from pathlib import Path

from zdoctor.launch.outcome import Outcome
from zdoctor.model import effective
from zdoctor.model.environment import Fact
from zdoctor.model.probe import ProbeCheck, named_ranks
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, known_or

_NAME = "ops"
# The optimizer type in a DeepSpeed config: (its op without offload, its op with offload).
_OPS_BY_CONFIG_TYPE = {
    "adam": ("FusedAdam", "CPUAdam"),
    "adamw": ("FusedAdam", "CPUAdam"),
    "lion": ("FusedLion", "CPULion"),
    "lamb": ("FusedLamb", "FusedLamb"),
    "adagrad": (None, "CPUAdagrad"),
}
_OPS_BY_CLASS = {
    **{name: name for name in ("FusedAdam", "FusedLamb", "FusedLion")},
    **{f"DeepSpeed{name}": name for name in ("CPUAdam", "CPULion", "CPUAdagrad")},
}


def needed_by(setup: Setup) -> list[str]:
    """Return the names of the DeepSpeed ops that the job would build."""
    if known_or(setup.engine, None) != "deepspeed":
        return []
    offloads, chosen = bool(known_or(setup.offloads_optimizer, False)), effective.optimizer(setup)
    op = None
    if effective.uses_config_optimizer(setup):
        if isinstance(chosen, Known) and not chosen.value.options.get("torch_adam"):
            op = _OPS_BY_CONFIG_TYPE.get(chosen.value.name.lower(), (None, None))[offloads]
    elif setup.framework in ("transformers", "accelerate") and offloads:
        # Accelerate switches to CPUAdam unless zero_force_ds_cpu_optimizer is false.
        forced = known_or(setup.deepspeed.flag("zero_force_ds_cpu_optimizer"), True)
        op = "CPUAdam" if forced else None
    elif isinstance(chosen, Known):
        op = _OPS_BY_CLASS.get(chosen.value.name)
    keys = (f"zero_optimization.offload_{name}.device" for name in ("optimizer", "param"))
    uses_nvme = any(known_or(setup.deepspeed[key], None) == "nvme" for key in keys)
    return [name for name in (op, uses_nvme and "AsyncIO") if name]


def build_folder(versions: Mapping[str, str]) -> Path:
    """Return the directory in which a probe builds ops.

    It is separate from torch's default, so an interrupted build leaves no lock that blocks the real
    job. Each host has its own, since a lock on a shared disk may hold only within one node.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    numbers = (versions.get(name, "") for name in ("python", "torch", "deepspeed"))
    return cache / "zdoctor" / "ops" / "-".join([socket.gethostname(), *numbers])


def built(run: Outcome, names: list[str], world_size: int) -> ProbeCheck:
    """Check that every rank built and loaded the ops in `names`."""
    events = run.of_kind("op")
    if failed := [each for each in events if each["message"]]:
        ranks = tuple(sorted({each["rank"] for each in failed}))
        causes = "; ".join(dict.fromkeys(f"{e['name']}: {e['message']}" for e in failed))
        detail = f"cannot be built on {named_ranks(ranks)}: {causes} (log: {run.logs[ranks[0]]})"
        return ProbeCheck(_NAME, "fail", detail, ranks)
    if len(events) == len(names) * world_size:
        seconds = sum(max(e["seconds"] for e in events if e["name"] == name) for name in names)
        return ProbeCheck(_NAME, "pass", f"{' and '.join(names)} loaded in {seconds:.0f} s")
    if failure := run.first_failure():
        return ProbeCheck(_NAME, "fail", failure.detail, failure.ranks)
    return ProbeCheck(_NAME, "unknown", "time ran out before the build ended")


def not_built(names: list[str], facts: list[Fact]) -> ProbeCheck:
    """Return the skipped `ops` check of a CPU probe.

    A CPU build would say nothing about the build that the GPU job needs.
    """
    detail = f"the job needs {' and '.join(names)}, which only a probe on GPUs builds"
    missing_tools = [fact.text for fact in facts if fact.topic == "DeepSpeed ops" and fact.severity]
    return ProbeCheck(_NAME, "skipped", "; on this machine, ".join([detail, *missing_tools[:1]]))
