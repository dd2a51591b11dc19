"""The GPU and the host memory that a name or an sbatch script stands for."""

import pytest
from estimating import GIB
from support import write

from zdoctor import UsageError
from zdoctor.api.checker import Checker, CheckOptions
from zdoctor.frontends.discover import find_setups
from zdoctor.memory import gpus
from zdoctor.model.values import ABSENT, Unknown, known_or


@pytest.fixture
def allocation(tmp_path):
    def read(*options):
        lines = "".join(f"#SBATCH {each}\n" for each in options)
        script = f"#!/bin/bash\n{lines}srun python train.py\n"
        write(
            tmp_path,
            {
                "job.sbatch": script,
                "train.py": "import torch\ntorch.distributed.init_process_group()\n",
            },
        )
        setup, *_ = find_setups(
            [str(tmp_path / "job.sbatch")], Checker(CheckOptions()).new_workspace()
        )
        return setup.launcher.allocation

    return read


def gibibytes(gpu):
    return [round(size / GIB) for size in gpu.sizes]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *[(each, [80]) for each in ("A100-80GB", "a100_80g", "NVIDIA A100-SXM4-80GB", "a100-80")],
        *[(each, [80]) for each in ("h100", "nvidia_h100_80gb_hbm3", "H100 PCIe")],
        ("A100", [40, 80]),
        ("teslav100-32gb", [32]),
        ("A10", [22]),
        ("L40S", [45]),
        ("H100-NVL", [94]),
        ("rtx3090", [24]),
        ("RTX A6000", [48]),
        ("a100_3g.20gb", [20]),
    ],
)
def test_a_card_is_known_in_the_spellings_of_clusters(name, sizes):
    assert gibibytes(gpus.choose(name, None)) == sizes


@pytest.mark.parametrize("name", ["A1000", "H1000", "gpu", "", "T400"])
def test_a_name_that_only_contains_a_known_one_is_refused(name):
    with pytest.raises(UsageError, match="is not known; pass --gpu-memory"):
        gpus.choose(name, None)


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf")])
def test_a_memory_that_no_gpu_has_is_refused(size):
    with pytest.raises(UsageError, match="above 0"):
        gpus.choose(None, size)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        (["--gres=gpu:h100:8"], [80]),
        (["--gres=tmp:100G,gpu:4090:2"], [24]),
        (["--gpus-per-node=l40s:4"], [45]),
        (["-G a100:4"], [40, 80]),
        (["--gres=gpu:8", "-C ib&v100-32g"], [32]),
        (["--gres=gpu:a100:8", "--constraint=80gb"], [80]),
    ],
)
def test_the_gpu_of_an_sbatch_script(options, sizes, allocation):
    assert gibibytes(gpus.of_allocation(allocation(*options)).value) == sizes


def test_a_script_that_leaves_the_choice_to_the_scheduler_names_no_gpu(allocation):
    assert gpus.of_allocation(allocation("--gres=gpu:8")) is ABSENT
    assert gpus.of_allocation(allocation("--gres=gpu:8", '--constraint="a100|h100"')) is ABSENT
    assert isinstance(gpus.of_allocation(allocation("--gres=gpu:ampere:8")), Unknown)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        (["--mem=200G"], 200 * GIB),
        (["--mem 2048"], 2 * GIB),
        (["--mem=1T"], 1024 * GIB),
        (["--mem=0"], None),
        (["--mem-per-gpu=50gb", "--gres=gpu:4"], 200 * GIB),
        (["--mem-per-cpu=4G", "-c 8", "--ntasks-per-node=2"], 64 * GIB),
    ],
)
def test_the_host_memory_of_an_sbatch_script(options, size, allocation):
    assert known_or(allocation(*options).memory_per_node, None) == size
