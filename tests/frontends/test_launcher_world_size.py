"""The world size that a launcher's flags give a plain DeepSpeed script."""

import pytest
from support import found, script


@pytest.mark.parametrize(
    ("launcher", "fires"),
    [
        ("deepspeed --num_gpus 4", False),
        ("deepspeed --include localhost:0,1,2", True),
        ("deepspeed --num_gpus 3 --hostfile hosts", False),
        ("torchrun --nnodes 2 --nproc_per_node 4", True),
        ("torchrun --nnodes $N --nproc_per_node 3", False),
    ],
)
def test_the_launcher_sets_the_world_size(check, launcher, fires):
    code = """
        import deepspeed
        args, _ = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_known_args()
        deepspeed.initialize(args, Net())
    """
    files = {
        "run.sh": f"{launcher} train.py --deepspeed_config ds.json",
        "train.py": script(code),
        "ds.json": {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 4},
    }
    assert found(check(files, select="batch-arithmetic")) == ["error batch-arithmetic"] * fires
