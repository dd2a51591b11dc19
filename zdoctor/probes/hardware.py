"""Checks on the machine, its storage, its devices and their links. Each runs once per probe."""

from __future__ import annotations

from pathlib import Path
from statistics import median

from zdoctor.launch.events import Event
from zdoctor.launch.outcome import Outcome
from zdoctor.model.environment import EnvironmentReport
from zdoctor.model.probe import ProbeCheck, named_ranks

_SLOW_FACTOR = 2.0


def machine(report: EnvironmentReport) -> ProbeCheck:
    """Check that `zdoctor env` reports no error."""
    if errors := [fact.text for fact in report.facts if fact.severity == "error"]:
        return ProbeCheck("machine", "fail", "; ".join(errors))
    return ProbeCheck("machine", "pass", "zdoctor env finds no error")


def storage(run: Outcome, folder: Path, world_size: int) -> ProbeCheck:
    """Check that every rank can see the files that rank 0 writes to `folder`."""
    name, events = "storage", run.of_kind("storage")
    if without_access := _ranks([each for each in events if not each["is_seen"]]):
        detail = (
            f"{named_ranks(without_access)} cannot see the files that rank 0 writes to {folder}; "
            "set --checkpoint-dir to a directory that all nodes share"
        )
        return ProbeCheck(name, "fail", detail, without_access)
    if len(events) < world_size:
        return _not_finished(name, run)
    return ProbeCheck(name, "pass", f"every rank sees the files that rank 0 writes to {folder}")


def arithmetic(run: Outcome, world_size: int, share_one_gpu: bool = False) -> ProbeCheck:
    """Check that a matmul is correct on every rank, and that no GPU is unusually slow."""
    name, products = "arithmetic", run.of_kind("product")
    if wrong := _ranks([each for each in products if not each["is_right"]]):
        return ProbeCheck(name, "fail", f"a matrix product is wrong on {named_ranks(wrong)}", wrong)
    if len(products) < world_size:
        return _not_finished(name, run)
    slow = _ranks([each for each in products if _is_slow(each, products)])
    if slow and not share_one_gpu:
        detail = (
            f"a matrix product takes over {_SLOW_FACTOR:g} times as long on {named_ranks(slow)}"
        )
        return ProbeCheck(name, "fail", f"{detail} as on the other GPUs of the same model", slow)
    return ProbeCheck(name, "pass", "a matrix product is correct on every rank")


def _is_slow(product: Event, products: list[Event]) -> bool:
    """Return whether a GPU's matmul took much longer than on other GPUs of the same model.

    CPU ranks are never slow, because they share their cores with other processes.
    """
    peers = [e["seconds"] for e in products if e is not product and e["gpu"] == product["gpu"]]
    return bool(product["gpu"] and peers and product["seconds"] > _SLOW_FACTOR * median(peers))


def collectives(run: Outcome, world_size: int) -> ProbeCheck:
    """Check the results of four collectives, and report the all-reduce bus bandwidth."""
    name, events = "collectives", run.of_kind("collectives")
    if wrong := [each for each in events if each["wrong"]]:
        what = ", ".join(dict.fromkeys(kind for each in wrong for kind in each["wrong"]))
        detail = f"{what} returned a wrong result on {named_ranks(_ranks(wrong))}"
        # A wrong sum reaches every rank, so blame nobody if all ranks saw it.
        return ProbeCheck(name, "fail", detail, _ranks(wrong) if len(wrong) < world_size else ())
    if len(events) < world_size:
        return _not_finished(name, run)
    if world_size == 1:
        return ProbeCheck(name, "skipped", "there is only one rank")
    speed = min(each["bytes_per_s"] for each in events) / 1e9
    detail = f"the four tested collectives are correct; all_reduce reaches {speed:.3g} GB/s"
    return ProbeCheck(name, "pass", detail)


def _not_finished(name: str, run: Outcome) -> ProbeCheck:
    if run.failure is None:
        return ProbeCheck(name, "unknown", "the time limit passed before this check could run")
    return ProbeCheck(name, run.failure.status, run.failure.detail, run.failure.ranks)


def _ranks(events: list[Event]) -> tuple[int, ...]:
    return tuple(sorted(event["rank"] for event in events))
