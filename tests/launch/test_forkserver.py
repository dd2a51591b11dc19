"""The fork server does not preload a module whose import initializes CUDA."""

import shutil
import subprocess

import pytest
from support import write

from zdoctor.launch import supervisor

FAKE_CUDA_DRIVER = """
static int started;
int cuInit(int flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="the fake CUDA driver needs a compiler")
def test_an_import_that_starts_cuda_is_left_to_the_ranks(tmp_path, monkeypatch):
    eager = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    task = "import sys\ndef tell(): print(sorted({'calm', 'eager'} & sys.modules.keys()))"
    write(tmp_path, {"cuda.c": FAKE_CUDA_DRIVER, "calm.py": "", "eager.py": eager, "task.py": task})
    subprocess.run(["cc", "-shared", "-fPIC", "cuda.c", "-olibcuda.so.1"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with supervisor.Supervisor(tmp_path, preload=["calm", "eager"], silence_s=60) as watcher:
        outcome = watcher.run("tell", "task:tell", {}, 1)
    assert outcome.logs[0].read_text() == "['calm']\n"


def test_an_import_that_starts_rocm_is_left_to_the_ranks(tmp_path, monkeypatch):
    task = "import sys\ndef tell(): print('eager' in sys.modules)"
    eager = f"driver = open({str(tmp_path / 'kfd')!r})"
    write(tmp_path, {"kfd": "", "eager.py": eager, "task.py": task})
    monkeypatch.syspath_prepend(tmp_path)
    with supervisor.Supervisor(tmp_path, preload=["eager"], silence_s=60) as watcher:
        assert watcher.run("tell", "task:tell", {}, 1).logs[0].read_text() == "False\n"
