"""Prints every NVML answer that `zdoctor env` gets on this machine, as data for tests/data/nvml/."""

import ctypes
import json

import pynvml

from zdoctor.environment import gpus

answers = {}


def plain(value):
    if isinstance(value, ctypes.Structure):
        return {name: getattr(value, name) for name, *_ in value._fields_}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return vars(value) if hasattr(value, "__dict__") else value


def recording(name, real):
    def call(*arguments):
        key = " ".join([name, *(str(each) for each in arguments if isinstance(each, int))])
        try:
            answer = real(*arguments)
        except pynvml.NVMLError as error:
            answers[key] = {"error": error.value}
            raise
        answers[key] = "handle" if "Handle" in name else plain(answer)
        return answer

    return call


for name, real in list(vars(pynvml).items()):
    if name.startswith(("nvmlDeviceGet", "nvmlSystemGet")) and "_v" not in name:
        setattr(pynvml, name, recording(name, real))
list(gpus.facts(None, 1))
print(json.dumps(answers, indent=1))
