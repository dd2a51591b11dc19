"""Checks on the devices and on the collectives between them. Each runs once per probe."""

from __future__ import annotations

from statistics import median_low

from zdoctor.environment.devices import Devices
from zdoctor.launch.events import Event
from zdoctor.launch.outcome import Outcome
from zdoctor.model.probe import ProbeCheck, named_ranks
from zdoctor.probes import transport

_SLOW_FACTOR = 2.0
# Below this share of its link's rate, an all-reduce gets a warning.
_LOW_SHARE = 0.2


def of_devices(
    run: Outcome, devices: Devices, world_size: int, is_alone: bool = False
) -> list[ProbeCheck]:
    """Return the checks of each device by itself. `is_alone` says that `run` had no collective."""
    found = [arithmetic(run, world_size, devices.is_shared)]
    if devices.kind == "cuda" and not devices.is_shared:
        found.append(memory(run, world_size))
    if not is_alone and not run.of_kind("product") and run.failure:
        why = "the ranks did not get as far as this check"
        return [ProbeCheck(check.name, "unknown", why) for check in found]
    return found


def arithmetic(run: Outcome, world_size: int, share_one_gpu: bool = False) -> ProbeCheck:
    """Check that a matmul is correct on every rank, and that no GPU is unusually slow."""
    name, products = "arithmetic", run.of_kind("product")
    if wrong := _ranks([each for each in products if not each["is_right"]]):
        return ProbeCheck(name, "fail", f"a matrix product is wrong on {named_ranks(wrong)}", wrong)
    if len(products) < world_size:
        return _not_finished(name, run)
    slow = _ranks(_slow(products))
    if slow and not share_one_gpu:
        detail = (
            f"a matrix product takes over {_SLOW_FACTOR:g} times as long on {named_ranks(slow)}"
        )
        return ProbeCheck(name, "fail", f"{detail} as on the other GPUs of the same model", slow)
    return ProbeCheck(name, "pass", "a matrix product is correct on every rank")


def _slow(products: list[Event]) -> list[Event]:
    """Return the products that took much longer than is usual on GPUs of the same model.

    CPU ranks are never slow, because they share their cores with other processes.
    """
    models = {each["gpu"] for each in products if each["gpu"]}
    usual = {gpu: median_low(e["seconds"] for e in products if e["gpu"] == gpu) for gpu in models}
    return [e for e in products if e["gpu"] and e["seconds"] > _SLOW_FACTOR * usual[e["gpu"]]]


def memory(run: Outcome, world_size: int) -> ProbeCheck:
    """Check that most of each GPU's memory keeps what is written to it."""
    name, tests = "gpu-memory", run.of_kind("memory-test")
    if wrong := [each for each in tests if each["wrong"]]:
        words = sum(each["wrong"] for each in wrong)
        detail = f"{words:,} words were read back wrongly on {named_ranks(_ranks(wrong))}"
        return ProbeCheck(name, "fail", f"{detail}; `dcgmi diag -r 4` goes deeper", _ranks(wrong))
    if len(tests) < world_size:
        return _not_finished(name, run)
    if busy := _ranks([each for each in tests if not each["tested"]]):
        detail = f"another process uses the GPU of {named_ranks(busy)}, so it was not filled"
        return ProbeCheck(name, "skipped", detail, busy)
    share = min(each["tested"] / each["total"] for each in tests)
    detail = f"{share:.0%} of each GPU's memory keeps two patterns under a short load"
    return ProbeCheck(name, "pass", f"{detail}; `dcgmi diag -r 3` tests for longer")


def collectives(
    run: Outcome, world_size: int, least_rate: float, ranks_per_host: int | None, notes: list[str]
) -> ProbeCheck:
    """Check the results of four collectives, and the bus bandwidth of the all-reduce.

    `ranks_per_host` is None if there is only one host. Warnings are appended to `notes`.
    """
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
    used, rate = min(run.of_kind("transport"), key=lambda e: e["rank"]), events[0]["bytes_per_s"]
    sweep = ", ".join(f"{each / 1e9:.2g} at {_size(size)}" for size, each in events[0]["sweep"])
    how = transport.describe(used, ranks_per_host is not None)
    speed = f"all_reduce reaches {rate / 1e9:.3g} GB/s with {how}"
    if link := transport.link_rate(used, ranks_per_host):
        speed += f", which is {rate / 1e9 / link[1]:.0%} of the {link[0]}'s {link[1]:.3g} GB/s"
        if used["library"] == "NCCL" and rate / 1e9 < _LOW_SHARE * link[1]:
            notes.append(f"Warning: {speed}. nccl-tests measures that in more detail.")
    if rate < least_rate:
        detail = f"--min-bandwidth is {least_rate / 1e9:g} GB/s, but {speed} ({sweep})"
        return ProbeCheck(name, "fail", detail)
    return ProbeCheck(name, "pass", f"the four tested collectives are correct; {speed} ({sweep})")


def _size(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def _not_finished(name: str, run: Outcome) -> ProbeCheck:
    if run.failure is None:
        return ProbeCheck(name, "unknown", "the time limit passed before this check could run")
    return ProbeCheck(name, run.failure.status, run.failure.detail, run.failure.ranks)


def _ranks(events: list[Event]) -> tuple[int, ...]:
    return tuple(sorted(event["rank"] for event in events))
