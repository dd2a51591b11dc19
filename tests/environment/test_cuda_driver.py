"""Asking CUDA in another process, against a libcuda that the test compiles."""

import shutil
import subprocess

import pytest

from zdoctor.environment import cuda_driver
from zdoctor.environment.cuda_driver import Answer

LIBCUDA = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
int cuInit(unsigned flags) { %s; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { sprintf(name, "H%%d", device); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0xa0 * device, 16); return 0; }
int cuGetErrorName(int status, const char **name) { *name = "NOT_READY"; return 0; }
"""
UUIDS = ("GPU-00000000-0000-0000-0000-000000000000", "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("start", "timeout_s", "expected"),
    [
        ('write(1, "noise", 5); return 0', 60, Answer(0, "", 12080, ("H0", "H1"), UUIDS)),
        ("return 802", 60, Answer(802, "NOT_READY")),
        ("_exit(3)", 60, Answer(None, "the process that asked it exited with code 3")),
        ("return pause()", 1, Answer(None, "it did not answer within 1 s")),
    ],
    ids=["lists", "fails", "dies", "hangs"],
)
def test_ask(tmp_path, monkeypatch, start, timeout_s, expected):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=LIBCUDA % start, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert cuda_driver.ask(timeout_s) == expected
