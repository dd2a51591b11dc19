"""Report the installed framework versions, and the tools that DeepSpeed needs to build its ops."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from zdoctor.model.environment import Fact

_PACKAGES = (
    "torch",
    "deepspeed",
    "lightning",
    "pytorch-lightning",
    "transformers",
    "accelerate",
    "peft",
    "espnet",
)
_TOPIC = "DeepSpeed ops"


def versions() -> dict[str, str]:
    """Return the versions of Python and of each installed framework."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def torch_cuda() -> str | None:
    """Return the CUDA version that torch was built for, without importing torch.

    The result is "" for a build without CUDA, and None if torch is not installed.
    """
    spec = find_spec("torch")
    try:
        text = (
            Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else None
        )
    except OSError:
        return None
    found = re.search(r"^cuda\b.*= *['\"](\d+\.\d+)", text or "", re.MULTILINE)
    return found[1] if found else text and ""


def build_tools(cuda: str | None) -> Iterator[Fact]:
    """Yield facts about the compiler, the headers and, if `cuda` is set, nvcc.

    None of them is an error, since torch's optimizers need no op, and the ops may be prebuilt.
    """
    needs = {
        "a C++ compiler": shutil.which(os.environ.get("CXX", "c++").partition(" ")[0]),
        "ninja on the PATH": shutil.which("ninja")
        or shutil.which("ninja", path=sysconfig.get_path("scripts")),
        "Python.h": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    if missing := [name for name, is_found in needs.items() if not is_found]:
        text = (
            f"FusedAdam, CPUAdam and NVMe offload cannot be built without {' and '.join(missing)}"
        )
        yield Fact(_TOPIC, text, "warning")
    else:
        yield Fact(_TOPIC, "a C++ compiler, ninja and Python.h are installed")
    folders = ("/usr/include", "/usr/local/include", f"{os.environ.get('CONDA_PREFIX')}/include")
    has_aio = any(Path(folder, "libaio.h").exists() for folder in folders)
    yield Fact(
        _TOPIC, f"libaio.h, which NVMe offload needs, is {'installed' if has_aio else 'not found'}"
    )
    if not cuda:
        return
    toolkit = _nvcc_version()
    if toolkit is None:
        yield Fact(
            _TOPIC, "nvcc was not found, so no CUDA op can be built; set CUDA_HOME", "warning"
        )
    elif toolkit.split(".")[0] != cuda.split(".")[0]:
        text = (
            f"nvcc is from CUDA {toolkit}, but torch is built for CUDA {cuda}, "
            f"so DeepSpeed cannot build its CUDA ops"
        )
        yield Fact(_TOPIC, text, "warning")
    else:
        yield Fact(_TOPIC, f"nvcc is from CUDA {toolkit}")


def _nvcc_version() -> str | None:
    """Return the CUDA version of nvcc, searching for it in the same order as torch."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    try:
        output = subprocess.run([nvcc, "-V"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"release (\d+\.\d+)", output)
    return found[1] if found else None
