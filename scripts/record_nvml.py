"""Print the result of every NVML call that `zdoctor env` makes, for tests/data/nvml/."""

import ctypes
import json

import pynvml

from zdoctor.environment import gpus

results = {}


def to_json(value):
    if isinstance(value, ctypes.Structure):
        return {name: getattr(value, name) for name, *_ in value._fields_}
    if isinstance(value, list | tuple):
        return [to_json(each) for each in value]
    return vars(value) if hasattr(value, "__dict__") else value


def recording(name, real):
    """Wrap the NVML function `real` so that its results and errors are stored in `results`."""

    def call(*arguments):
        key = " ".join([name, *(str(each) for each in arguments if isinstance(each, int))])
        try:
            result = real(*arguments)
        except pynvml.NVMLError as error:
            results[key] = {"error": error.value}
            raise
        results[key] = "handle" if "Handle" in name else to_json(result)
        return result

    return call


for name, real in list(vars(pynvml).items()):
    if name.startswith(("nvmlDeviceGet", "nvmlSystemGet")) and "_v" not in name:
        setattr(pynvml, name, recording(name, real))
list(gpus.facts(None, 1))
print(json.dumps(results, indent=1))
