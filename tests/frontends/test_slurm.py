"""Multi-node jobs in sbatch scripts: the allocation, srun and the rendezvous."""

import pytest
from setups import AUTO, program
from support import found

DDP_SCRIPT = {"train.py": program("DDP(nn.Linear(8, 8))")}
TWO_NODES = "#!/bin/bash\n#SBATCH -N 2\n#SBATCH --ntasks-per-node=1\n#SBATCH --gres=gpu:a100:4\n"
STATIC = "torchrun --nnodes 2 --nproc_per_node 4 --master_addr first"


@pytest.mark.parametrize("directive", ["", "#SBATCH --nodes=2\n"])
def test_the_nodes_option_overrides_the_sbatch_line(check, directive):
    shell = directive + "#SBATCH --ntasks-per-node=1\n"
    shell += "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 train.py"
    [job] = check({**DDP_SCRIPT, "run.sh": shell}, nodes=4, effective=True).effective
    assert job.values["world_size"].value == 32


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        (f"srun {STATIC} --node_rank $SLURM_NODEID train.py", "error same-rank-on-every-node"),
        (
            f"export R=$SLURM_PROCID\nsrun bash -c '{STATIC} --node_rank $R train.py'",
            "error same-rank-on-every-node",
        ),
        (f"srun {STATIC} train.py", "error same-rank-on-every-node"),
        (f"srun bash -c '{STATIC} --node_rank $SLURM_NODEID train.py'", None),
        ("srun bash node.sh", None),
        ("bash node.sh", "error srun-missing"),
        (f"mpirun {STATIC} --node_rank $OMPI_COMM_WORLD_RANK train.py", None),
        (f"for n in 0 1; do srun -N 1 {STATIC} --node_rank $n train.py & done", None),
        (
            "srun torchrun --nnodes 2 --nproc_per_node 4 --standalone train.py",
            "error nodes-cannot-meet",
        ),
        (
            "srun torchrun --nnodes 2 --nproc_per_node 4 --rdzv_backend c10d --master_addr a "
            "train.py",
            "error nodes-cannot-meet",
        ),
        (
            "srun bash -c 'torchrun --nnodes 2 --nproc_per_node 4 --rdzv_backend c10d "
            "--rdzv_endpoint $(hostname):1 train.py'",
            "error nodes-cannot-meet",
        ),
        (
            "srun torchrun --nnodes 2 --nproc_per_node 4 --rdzv_backend c10d --rdzv_endpoint "
            "$(hostname):1 train.py",
            None,
        ),
        ("srun torchrun --nproc_per_node 4 train.py", "warning gpus-left-idle"),
    ],
)
def test_rendezvous_of_two_nodes(check, shell, expected):
    files = {
        **DDP_SCRIPT,
        "job.sbatch": TWO_NODES + shell,
        "node.sh": f"{STATIC} --node_rank $SLURM_NODEID train.py",
    }
    assert found(check(files, "job.sbatch")) == ([expected] if expected else [])


def test_a_script_that_another_runs_is_not_also_checked_without_it(check):
    files = {
        **DDP_SCRIPT,
        "job.sbatch": TWO_NODES + "srun bash node.sh",
        "node.sh": f"{STATIC} --node_rank $SLURM_NODEID train.py",
    }
    assert len(check(files, effective=True).effective) == 1


def test_the_allocation_and_the_accelerate_and_deepspeed_configs_are_compared(check):
    files = {
        "job.sbatch": TWO_NODES.replace(":4", ":8")
        + "srun bash -c 'accelerate launch --config_file a.yaml --machine_rank $SLURM_NODEID "
        "train.py'",
        "a.yaml": "distributed_type: DEEPSPEED\nnum_machines: 2\n"
        "num_processes: 8\ndeepspeed_config: "
        "{deepspeed_config_file: ds.json}",
        "ds.json": {**AUTO, "train_batch_size": 32},
        "train.py": program("Trainer(args=TrainingArguments('out')).train()"),
    }
    report = check(files)
    assert found(report) == ["error batch-arithmetic", "warning gpus-left-idle"]
    assert "8 samples per rank x 1 accumulation steps x 8 ranks" in report.findings[0].message
