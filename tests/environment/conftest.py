"""A fake NVML and CUDA driver. The GPUs here are invented; tests/data/nvml has recorded ones."""

from types import SimpleNamespace as Record

import pynvml
import pytest

from zdoctor.environment import cuda_driver, gpus, nvml

# The result of each nvmlDeviceGet function, for one H100 of a board with NVSwitch. A dict gives the
# result for each link, an NVMLError is raised, and None is "not supported".
H100 = {
    "HandleByIndex": "handle",
    "Name": "NVIDIA H100",
    "Brand": pynvml.NVML_BRAND_NVIDIA,
    "MemoryInfo": Record(free=79 << 30, total=80 << 30),
    "CudaComputeCapability": (9, 0),
    "PerformanceState": 0,
    "CurrPcieLinkWidth": 16,
    "MaxPcieLinkWidth": 16,
    "MaxPcieLinkGeneration": 5,
    "NvLinkState": dict.fromkeys(range(18), 1),
    "NvLinkRemoteDeviceType": pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH,
    "NvLinkRemotePciInfo": None,
    "GpuFabricInfo": Record(state=3, status=0),
    "FieldValues": {164: 26562, 230: 0},
    "TotalEccErrors": 0,
    "RemappedRows": (0, 0, 0, 0),
    "RetiredPagesPendingStatus": None,
    # Idle, and at its power cap.
    "CurrentClocksThrottleReasons": 0x5,
    "ComputeRunningProcesses": [],
    "MigMode": (0, 0),
}


def answer(card, name, *arguments):
    """Do what `nvmlDeviceGet<name>` does on the GPU `card`."""
    result = card[name]
    if isinstance(result, pynvml.NVMLError):
        raise result
    if result is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    if name == "FieldValues":
        value = result.get(arguments[0][0][0], pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED))
        if isinstance(value, pynvml.NVMLError):
            return [Record(nvmlReturn=value.value)]
        return [Record(nvmlReturn=0, valueType=1, value=Record(uiVal=value))]
    if name == "GpuFabricInfo":
        arguments[0].contents.state, arguments[0].contents.status = result.state, result.status
        return 0
    if isinstance(result, dict):
        if arguments[0] not in result:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return result[arguments[0]]
    return card if name == "HandleByIndex" else result


@pytest.fixture
def with_gpus(monkeypatch, tmp_path):
    """Return a function that installs GPUs, each a dict of its differences from `H100`.

    GPU n has the UUID "GPU-<n>abc". `cuda` is the indices of the GPUs that CUDA lists, by default
    all, or else its `Answer`.
    """
    monkeypatch.setattr(nvml, "_DRIVER_GPUS", tmp_path / "gpus")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)

    def install(*changes, cuda=None, version=12080):
        cards = [{**H100, "UUID": f"GPU-{n}abc", **each} for n, each in enumerate(changes)]
        calls = {
            f"DeviceGet{name}": lambda card, *rest, name=name: answer(card, name, *rest)
            for name in (*H100, "UUID")
        }
        calls.update(Init=bool, Shutdown=bool, SystemGetDriverVersion=lambda: b"570.1")
        calls.update(SystemGetCudaDriverVersion=lambda: version, DeviceGetCount=lambda: len(cards))
        calls["DeviceGetHandleByIndex"] = lambda n: answer(cards[n], "HandleByIndex")
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", call)
        if not isinstance(cuda, cuda_driver.Answer):
            listed = range(len(cards)) if cuda is None else cuda
            cuda = cuda_driver.Answer(0, uuids=tuple(f"GPU-{n}abc" for n in listed))
        monkeypatch.setattr(cuda_driver, "ask", lambda _: cuda)

    return install


@pytest.fixture
def gpu_facts():
    """Return a function that lists the facts about the installed GPUs."""
    return lambda torch_cuda="12.8", count=None: [
        *gpus.facts(torch_cuda, count, cuda_driver.ask(1))
    ]


@pytest.fixture
def problems(gpu_facts):
    """Return a function that lists their warnings and errors, each as "<severity> <text>"."""
    return lambda *given, **named: [
        f"{fact.severity} {fact.text}" for fact in gpu_facts(*given, **named) if fact.severity
    ]
