"""Call NVML, and tell a call that a GPU does not support from one that failed."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pynvml

_DRIVER_GPUS = Path("/proc/driver/nvidia/gpus")
_FIELD_VALUE_NAMES = {0: "dVal", 1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal"}
# Not an NVMLError. Newer releases of nvidia-ml-py raise it for some functions that a driver lacks.
_MISMATCH: Any = getattr(pynvml, "NVMLLibraryMismatchError", ())

# The errors that mean that a GPU cannot run a job, with what they say about it.
FATAL = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "needs a reset before it can be used again",
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: "has a power cable that is not properly attached",
    pynvml.NVML_ERROR_IRQ_ISSUE: "has a problem with its interrupts",
}
# The errors of a driver that is too old, or too new, to have a function.
NO_SUCH_FUNCTION = (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_DEPRECATED)


class FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_t. nvidia-ml-py 12.535 declares it wrongly, and so always reads zeros."""

    _fields_ = (
        ("clusterUuid", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("cliqueId", ctypes.c_uint),
        ("state", ctypes.c_uint8),
    )


class Caller:
    """Makes NVML calls. A call with no result returns None, and its error is kept in `failures`."""

    def __init__(self) -> None:
        # The first error code of each call, other than "not supported".
        self.failures: dict[str, int] = {}

    def call(self, name: str, *arguments: object, may_not_exist: bool = False) -> Any:
        """Return `pynvml.nvml<name>(*arguments)`.

        With `may_not_exist`, an invalid argument is no failure: NVML gives that error for a link
        that the GPU does not have, and for a field that the driver does not know.
        """
        function = getattr(pynvml, f"nvml{name}", None)
        try:
            if function is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            result = function(*arguments)
        except pynvml.NVMLError as error:
            self._keep(name, error.value, may_not_exist)
            return None
        except _MISMATCH:
            self._keep(name, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, may_not_exist)
            return None
        return result.decode(errors="replace") if isinstance(result, bytes) else result

    def _keep(self, name: str, code: int, may_not_exist: bool) -> None:
        is_absent = may_not_exist and code == pynvml.NVML_ERROR_INVALID_ARGUMENT
        if code != pynvml.NVML_ERROR_NOT_SUPPORTED and not is_absent:
            self.failures.setdefault(name, code)


class Device(Caller):
    """One GPU. `index` is NVML's, which nvidia-smi shows and which may differ from CUDA's."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.handle = self.call("DeviceGetHandleByIndex", index)
        self.uuid: str | None = self.get("UUID")
        self.name: str | None = self.get("Name")
        self.capability: tuple[int, int] | None = self.get("CudaComputeCapability")

    @property
    def topic(self) -> str:
        return f"GPU {self.index}"

    def __str__(self) -> str:
        return f"{self.topic} ({self.uuid or 'UUID unknown'})"

    def get(self, name: str, *arguments: object, may_not_exist: bool = False) -> Any:
        """Return `pynvml.nvmlDeviceGet<name>` for this GPU."""
        if self.handle is None:
            return None
        return self.call(f"DeviceGet{name}", self.handle, *arguments, may_not_exist=may_not_exist)

    def field(self, field: int, link: int = 0) -> Any:
        """Return one of NVML's field values, each of which has an error code of its own."""
        values = self.get("FieldValues", [(field, link)], may_not_exist=True)
        if values is None:
            return None
        if code := values[0].nvmlReturn:
            self._keep("DeviceGetFieldValues", code, may_not_exist=True)
            return None
        return getattr(values[0].value, _FIELD_VALUE_NAMES.get(values[0].valueType, "uiVal"))

    @property
    def is_in_mig_mode(self) -> bool:
        return bool((mode := self.get("MigMode")) and mode[0])

    @property
    def fabric(self) -> FabricInfo | None:
        """The GPU's registration with Fabric Manager, which only Hopper and later report."""
        if not self.capability or self.capability[0] < 9:
            return None
        info = FabricInfo()
        is_read = self.get("GpuFabricInfo", ctypes.pointer(info)) is not None
        return info if is_read and info.state else None


class Driver(Caller):
    """NVML as a whole. If it did not start, `failures` has "Init" and there are no devices."""

    def open_devices(self) -> list[Device]:
        count = 0 if "Init" in self.failures else self.call("DeviceGetCount")
        devices = [Device(index) for index in range(count or 0)]
        nameless = [each for each in devices if each.uuid is None]
        if len(nameless) == 1:
            # NVML cannot name a lost GPU, but the kernel module may remember it.
            unmatched = _kernel_uuids() - {each.uuid for each in devices}
            nameless[0].uuid = unmatched.pop() if len(unmatched) == 1 else None
        return devices


@contextmanager
def started() -> Iterator[Driver]:
    """Start NVML for the length of a `with` block."""
    driver = Driver()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        driver.failures["Init"] = error.value
    try:
        yield driver
    finally:
        if "Init" not in driver.failures:
            driver.call("Shutdown")


def error_text(code: int) -> str:
    return str(pynvml.NVMLError(code)).rstrip(".")


def _kernel_uuids() -> set[str]:
    found: set[str] = set()
    for file in _DRIVER_GPUS.glob("*/information"):
        with suppress(OSError):
            found.update(re.findall(r"GPU-[0-9a-f-]{36}", file.read_text(errors="replace")))
    return found
