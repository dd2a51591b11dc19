"""Detection of torch's CUDA version and of the tools that build DeepSpeed's ops."""

from zdoctor.environment import software


def test_torch_cuda_matches_torch_version_cuda():
    import torch

    assert software.torch_cuda() == (torch.version.cuda or "")


def test_nvcc_of_another_major_version_is_a_warning(tmp_path, monkeypatch):
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert [[*software.build_tools(cuda)][-1].severity for cuda in ("12.8", "11.7")] == [
        "warning",
        None,
    ]
