"""The checks on the devices and the links between them, which a probe makes once."""

from __future__ import annotations

from pathlib import Path
from statistics import median

from zdoctor.launch.events import Event
from zdoctor.launch.outcome import Outcome
from zdoctor.model.environment import EnvironmentReport
from zdoctor.model.probe import ProbeCheck, named_ranks

_SLOW_FACTOR = 2.0


def machine(report: EnvironmentReport) -> ProbeCheck:
    if errors := [fact.text for fact in report.facts if fact.severity == "error"]:
        return ProbeCheck("machine", "fail", "; ".join(errors))
    return ProbeCheck("machine", "pass", "zdoctor env finds no error")


def storage(run: Outcome, folder: Path, world_size: int) -> ProbeCheck:
    name, events = "storage", run.of_kind("storage")
    if without_access := _ranks([each for each in events if not each["is_seen"]]):
        detail = (
            f"what rank 0 writes to {folder} is not seen by {named_ranks(without_access)}; give "
            "--checkpoint-dir a folder that all nodes share"
        )
        return ProbeCheck(name, "fail", detail, without_access)
    if len(events) < world_size:
        return _not_finished(name, run)
    return ProbeCheck(name, "pass", f"every rank sees what rank 0 writes to {folder}")


def arithmetic(run: Outcome, world_size: int, share_one_gpu: bool = False) -> ProbeCheck:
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
        return ProbeCheck(name, "fail", f"{detail} as on the other GPUs of that kind", slow)
    return ProbeCheck(name, "pass", "a matrix product is right on every rank")


def _is_slow(product: Event, products: list[Event]) -> bool:
    """CPU ranks share their cores with anything, so only GPUs are timed."""
    peers = [e["seconds"] for e in products if e is not product and e["gpu"] == product["gpu"]]
    return bool(product["gpu"] and peers and product["seconds"] > _SLOW_FACTOR * median(peers))


def collectives(run: Outcome, world_size: int) -> ProbeCheck:
    name, events = "collectives", run.of_kind("collectives")
    if wrong := [each for each in events if each["wrong"]]:
        what = ", ".join(dict.fromkeys(kind for each in wrong for kind in each["wrong"]))
        detail = f"{what} gave a wrong answer on {named_ranks(_ranks(wrong))}"
        # A bad sum reaches every rank, whoever spoilt it.
        return ProbeCheck(name, "fail", detail, _ranks(wrong) if len(wrong) < world_size else ())
    if len(events) < world_size:
        return _not_finished(name, run)
    if world_size == 1:
        return ProbeCheck(name, "skipped", "there is one rank")
    speed = min(each["bytes_per_s"] for each in events) / 1e9
    return ProbeCheck(name, "pass", f"four kinds are right; all_reduce moves {speed:.3g} GB/s")


def _not_finished(name: str, run: Outcome) -> ProbeCheck:
    if run.failure is None:
        return ProbeCheck(name, "unknown", "the time limit passed before it began")
    return ProbeCheck(name, run.failure.status, run.failure.detail, run.failure.ranks)


def _ranks(events: list[Event]) -> tuple[int, ...]:
    return tuple(sorted(event["rank"] for event in events))
