"""The notes of a probe's report: what ran, with whose settings, and what a pass leaves open."""

from __future__ import annotations

import os

from zdoctor.environment.devices import Devices
from zdoctor.model.environment import Fact, gibibytes
from zdoctor.model.probe import RunResult
from zdoctor.model.trainer_spec import TITLES
from zdoctor.probes.plan import Plan

_MAX_WARNINGS = 20


def warnings(facts: list[Fact]) -> list[str]:
    # The `ops` check reports missing build tools, and only if the setup needs an op.
    found = [e.text for e in facts if e.severity == "warning" and e.topic != "DeepSpeed ops"]
    if len(found) > _MAX_WARNINGS:
        found[_MAX_WARNINGS:] = [
            f"the JSON and HTML reports have {len(found) - _MAX_WARNINGS} more"
        ]
    return [f"Warning: {text}." for text in found]


def on_hardware(devices: Devices, facts: list[Fact], peak_bytes: int, hosts: int) -> list[str]:
    """Return notes on the machine, and on what this hardware leaves untested."""
    notes = [*filter(None, [devices.notice]), *warnings(facts)]
    allocated = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if allocated.isdecimal() and int(allocated) > hosts:
        notes.append(
            f"Warning: the allocation has {allocated} nodes, and the probe ran on {hosts}; start "
            "it with srun to test them all."
        )
    if devices.kind == "cpu":
        notes.append("CPU ranks test the engines, but not CUDA, NCCL or any GPU.")
    if devices.is_shared:
        notes.append(
            "All ranks shared one GPU (--share-gpu). That tests CUDA and NCCL, but no other "
            "GPU and no link between GPUs. The reported bandwidth is that of loopback."
        )
    return notes + [f"Peak GPU memory per rank: {gibibytes(peak_bytes)}."] * bool(peak_bytes)


def on_the_runs(plan: Plan, runs: list[RunResult]) -> list[str]:
    """Return the plan's notes, which describe the runs, as far as any run took a step."""
    if any(run.losses for run in runs):
        return plan.notes
    return ["No run took a training step, so no trainer was tested."]


def on_a_failure(run: RunResult, control: RunResult | None, model: str | None) -> list[str]:
    """Say where to look, given a `control` run under the reference trainer if there was one."""
    setting = f"{run.strategy}, {run.precision}"
    in_model = [
        f"{model} trains in a single plain process, but fails with {setting}. To tell the model "
        "from the machine, probe again without --model."
    ]
    if control is None:
        return in_model * bool(model)
    what = f"With the same settings ({setting}), the reference trainer"
    if control.status == "pass":
        return [f"{what} passes: look at {TITLES[run.trainer]}, its arguments and its callbacks."]
    if not (failed := ", ".join(check.name for check in control.checks if check.status == "fail")):
        return []
    if model:
        return in_model
    return [f"{what} fails too ({failed}): look at the settings or the machine."]
