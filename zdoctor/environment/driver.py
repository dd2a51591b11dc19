"""Report on NVIDIA's driver: its version, and whether NVML and CUDA start."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pynvml

from zdoctor.environment import nvml
from zdoctor.environment.cuda_driver import Answer
from zdoctor.model.environment import Fact, Severity

_TOPIC = "driver"
_AMD_DEVICE = Path("/dev/kfd")
_NOT_INSTALLED = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
# By CUresult.
_REMEDIES = {
    101: "check CUDA_VISIBLE_DEVICES for a repeated entry",
    802: (
        "on a machine with NVSwitch, this means that Fabric Manager is not running or differs in "
        "version from the driver; check the nvidia-fabricmanager service on the host"
    ),
    803: "the libcuda.so.1 that was loaded does not match the driver; check LD_LIBRARY_PATH",
    804: "these GPUs do not support cuda-compat; take it off the library path",
}


def without_nvml(code: int, cuda: Answer) -> Iterator[Fact]:
    """Yield what it means that NVML did not start, with the error `code`."""
    error = nvml.error_text(code)
    if code == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        # The driver was upgraded without a reboot.
        yield Fact(_TOPIC, "NVIDIA's kernel module and library versions differ; reboot", "error")
    elif code in nvml.FATAL:
        yield Fact(_TOPIC, f"NVML cannot start because a GPU {nvml.FATAL[code]}", "error")
    elif code in _NOT_INSTALLED and not cuda.uuids:
        yield Fact(_TOPIC, f"no NVIDIA driver is available ({error})")
    else:
        yield Fact(_TOPIC, f"NVML cannot start ({error}), so no GPU was checked", "warning")
    if _AMD_DEVICE.exists():
        yield Fact(_TOPIC, "AMD GPUs are not inspected; see amd-smi")


def versions(driver: nvml.Driver, torch_cuda: str | None) -> Iterator[Fact]:
    """Yield the driver's version, and any conflict with the CUDA version of torch."""
    newest = driver.call("SystemGetCudaDriverVersion")
    supports = f"{newest // 1000}.{newest % 1000 // 10}" if newest else "?"
    yield Fact(_TOPIC, f"{driver.call('SystemGetDriverVersion') or '?'}, for CUDA up to {supports}")
    if torch_cuda == "":
        text = "there is an NVIDIA driver, but torch is a build without CUDA"
        yield Fact(_TOPIC, text, "warning")
    elif torch_cuda and newest and int(torch_cuda.split(".")[0]) > newest // 1000:
        # Only a warning, since NVML cannot see NVIDIA's forward-compatibility package.
        text = (
            f"torch is built for CUDA {torch_cuda}, but the driver supports up to {supports}; "
            "without cuda-compat, torch will find no GPU"
        )
        yield Fact(_TOPIC, text, "warning")


def cuda_problems(cuda: Answer, torch_cuda: str | None) -> Iterator[Fact]:
    """Yield why CUDA does not start, on a machine that has GPUs for the job."""
    if cuda.status is None:
        yield Fact(_TOPIC, f"whether CUDA starts is not known: {cuda.reason}", "warning")
    elif cuda.status:
        remedy = _REMEDIES.get(cuda.status, "see dmesg, and run dcgmi diag -r 1")
        severity: Severity = "warning" if torch_cuda == "" else "error"
        text = f"CUDA cannot start (error {cuda.status}, {cuda.reason}); {remedy}"
        yield Fact(_TOPIC, text, severity)
