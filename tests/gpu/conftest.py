"""The tests in this folder need CUDA and NCCL. One GPU is enough, and without one they skip."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _on_cuda(monkeypatch, tmp_path):
    if not torch.cuda.device_count():
        pytest.skip("there is no GPU")
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    monkeypatch.chdir(tmp_path)
