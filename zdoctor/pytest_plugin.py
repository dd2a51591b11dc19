"""The pytest fixtures, markers and option. Every pytest run loads this, so it imports little."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pytest

import zdoctor

if TYPE_CHECKING:
    from zdoctor.api.probe import ProbeReport
    from zdoctor.api.rehearse import RehearsalReport

# A copy of `model.train_config.STRATEGIES`, whose import would slow down every pytest run.
_STRATEGIES = ("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3")
_MARKERS = (
    "zdoctor_gpus(count=1): skip the test where fewer GPUs can be used",
    "zdoctor_ranks(count=2, timeout=300, cpu=False): run the test itself on this many ranks, "
    "on GPUs if there are enough and otherwise on the CPU",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("zdoctor").addoption(
        "--zdoctor-gpus",
        type=int,
        metavar="N",
        help="the number of GPUs for zdoctor's probes and ranks; 0 for CPU ranks (default: all)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if (config.getoption("zdoctor_gpus") or 0) < 0:
        raise pytest.UsageError("--zdoctor-gpus must be 0 or more.")
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


class Doctor:
    """The `zdoctor` fixture: the package, with `--zdoctor-gpus` applied to probes and ranks."""

    def __init__(self, gpus: int | None) -> None:
        self._devices = {} if gpus is None else {"gpus": gpus} if gpus else {"cpu": 2}

    def __getattr__(self, name: str) -> Any:
        return getattr(zdoctor, name)

    def probe(self, *config: Any, **options: Any) -> ProbeReport:
        return zdoctor.probe(*config, **self._with_devices(options))

    def rehearse(self, entry: Any, *arguments: str, **options: Any) -> RehearsalReport:
        """Rehearse on CPU ranks unless the call itself passes `gpus`.

        `--zdoctor-gpus` does not apply: on GPUs nothing is mapped to the CPU, so the option would
        change what the test checks, and not only where it runs.
        """
        return zdoctor.rehearse(entry, *arguments, **options)

    def run_on_ranks(self, function: Callable[..., Any], *given: Any, **options: Any) -> list[Any]:
        __tracebackhide__ = True
        return zdoctor.run_on_ranks(function, *given, **self._with_devices(options))

    def _with_devices(self, options: dict[str, Any]) -> dict[str, Any]:
        is_named = options.get("gpus") is not None or options.get("cpu") is not None
        return options if is_named else {**options, **self._devices}


@pytest.fixture(name="zdoctor", scope="session")
def zdoctor_fixture(pytestconfig: pytest.Config) -> Doctor:
    """`zdoctor.check(...)`, `.rehearse(...)`, `.estimate(...)`, `.probe(...)` and the others."""
    return Doctor(pytestconfig.getoption("zdoctor_gpus"))


@pytest.fixture(params=_STRATEGIES)
def zdoctor_strategy(request: pytest.FixtureRequest) -> str:
    """Runs the test once for each strategy, and skips those whose packages are missing."""
    if missing := import_module("zdoctor.environment.devices").missing_package(request.param):
        pytest.skip(missing)
    return str(request.param)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if marker := item.get_closest_marker("zdoctor_gpus"):
        needed, *_ = _arguments(marker, count=1)
        usable, why = _usable_gpus(item.config)
        if usable < needed:
            reason = f"needs {needed} GPU{'s' * (needed > 1)}, and {why}"
            raise pytest.skip.Exception(reason, _use_item_location=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    marker = pyfuncitem.get_closest_marker("zdoctor_ranks")
    if marker is None:
        return None
    count, timeout, cpu = _arguments(marker, count=2, timeout=300, cpu=False)
    test = pyfuncitem.obj
    if inspect.iscoroutinefunction(test):
        pytest.fail("zdoctor_ranks cannot run an async test.", pytrace=False)
    given = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    on_gpus = not cpu and _usable_gpus(pyfuncitem.config)[0] >= count
    devices: dict[str, Any] = {"gpus" if on_gpus else "cpu": count}
    pyfuncitem.user_properties.append(("zdoctor_device", "cuda" if on_gpus else "cpu"))
    try:
        skips = zdoctor.run_on_ranks(_run_test, test, given, timeout=timeout, **devices)
    except (AssertionError, zdoctor.UsageError) as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    for reason in skips:
        if reason is not None:
            raise pytest.skip.Exception(reason, _use_item_location=True)
    return True


def _run_test(test: Callable[..., object], given: dict[str, object]) -> str | None:
    """Run the test inside a rank, and return the reason if it skips itself."""
    try:
        test(**given)
    except pytest.skip.Exception as skipped:
        return skipped.msg or ""
    return None


def _arguments(marker: pytest.Mark, **defaults: Any) -> list[Any]:
    given = {**defaults, **dict(zip(defaults, marker.args, strict=False)), **marker.kwargs}
    is_count = isinstance(given["count"], int) and given["count"] > 0
    if not is_count or len(given) > len(defaults) or len(marker.args) > len(defaults):
        usage = ", ".join(f"{name}={value}" for name, value in defaults.items())
        pytest.fail(f"write {marker.name}({usage}), with a count of at least 1.", pytrace=False)
    return [*given.values()]


def _usable_gpus(config: pytest.Config) -> tuple[int, str]:
    """Return the number of usable GPUs, and why there are no more.

    If `--zdoctor-gpus` asks for more than are visible, the test fails instead of being skipped.
    """
    requested = config.getoption("zdoctor_gpus")
    if requested == 0:
        return 0, "--zdoctor-gpus is 0"
    visible, why = _visible_gpus()
    if requested and visible < requested:
        pytest.fail(f"--zdoctor-gpus is {requested}, but {why}.", pytrace=False)
    return (requested, f"--zdoctor-gpus is {requested}") if requested else (visible, why)


@functools.cache
def _visible_gpus() -> tuple[int, str]:
    devices = import_module("zdoctor.environment.devices")
    if missing := devices.missing_packages_message("finding them", ["torch"]):
        return 0, missing
    names, why_none = devices.find_gpus()
    return len(names), f"torch sees {len(names) or f'none ({why_none})'}"
