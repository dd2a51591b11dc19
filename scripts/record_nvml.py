"""Print the result of every NVML call that `zdoctor env` makes on GPU 0, for tests/data/nvml/."""

import ctypes
import json
import os

import pynvml

from zdoctor.environment import cuda_driver, gpus

results = {}


def to_json(value):
    if isinstance(value, ctypes.Structure | ctypes.Union):
        return {name: to_json(getattr(value, name)) for name, *_ in value._fields_}
    if isinstance(value, list | tuple | ctypes.Array):
        return [to_json(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return vars(value) if hasattr(value, "__dict__") else value


def recording(name, real):
    """Wrap the NVML function `real` so that its results and errors are stored in `results`."""

    def call(*arguments):
        numbers = arguments[1][0] if name == "nvmlDeviceGetFieldValues" else arguments
        key = " ".join([name, *(str(each) for each in numbers if isinstance(each, int))])
        try:
            result = real(*arguments)
        except pynvml.NVMLError as error:
            results[key] = {"error": error.value}
            raise
        if name == "nvmlDeviceGetCount":
            # The keys do not say which GPU was asked, so hide the others.
            result = min(result, 1)
        filled = arguments[1].contents if name == "nvmlDeviceGetGpuFabricInfo" else result
        results[key] = "handle" if "Handle" in name else to_json(filled)
        return result

    return call


for name, real in list(vars(pynvml).items()):
    if name.startswith(("nvmlDeviceGet", "nvmlSystemGet")) and "_v" not in name:
        setattr(pynvml, name, recording(name, real))
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
list(gpus.facts(None, 1, cuda_driver.Answer(None)))
print(json.dumps(results, indent=1))
