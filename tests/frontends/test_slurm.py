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


C10D = "torchrun --nproc_per_node 4 --rdzv_backend c10d --rdzv_endpoint first:1"


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        (f"srun {C10D} --nnodes 3 train.py", ["error more-nodes-than-allocated"]),
        (f"srun -N 1 {C10D} --nnodes 2 train.py", ["error more-nodes-than-allocated"]),
        (f"srun -N 1 -w b {C10D} --nnodes 2 train.py &\n{C10D} --nnodes 2 train.py", []),
        (f'ssh b "{C10D} --nnodes 2 train.py" &\n{C10D} --nnodes 2 train.py', []),
        (f"srun conda run -n 8 {C10D} --nnodes 2 train.py", []),
    ],
)
def test_the_launcher_must_run_on_as_many_nodes_as_it_waits_for(check, shell, expected):
    assert found(check({**DDP_SCRIPT, "job.sbatch": TWO_NODES + shell})) == expected


@pytest.mark.parametrize(
    ("gres", "fires"),
    [
        ("gpu:2,lscratch:100", True),
        ("tmp:100G,gpu:a100:2", True),
        ("gpu:a100", True),
        ("gpu:a100:2,gpu:v100:2", False),
        ("lscratch:2", False),
    ],
)
def test_the_gpus_are_found_among_the_other_resources(check, gres, fires):
    shell = f"#SBATCH --gres={gres}\ntorchrun --nproc_per_node 4 train.py"
    report = check({**DDP_SCRIPT, "job.sbatch": shell})
    assert found(report) == ["error more-ranks-than-gpus"] * fires


@pytest.mark.parametrize(
    ("flags", "device", "fires"),
    [
        ("", "local", True),
        ("--gpu-bind=none", "local", False),
        ("", "0", False),
        ("", "local % torch.cuda.device_count()", False),
    ],
)
def test_a_task_sees_only_its_own_gpu(check, flags, device, fires):
    code = f"local = int(os.environ['SLURM_LOCALID']); torch.cuda.set_device({device}); DDP(Net())"
    files = {
        "job.sbatch": f"#SBATCH -N 2 -n 8 --gpus-per-task=1\nsrun {flags} python train.py",
        "train.py": program("import os", code),
    }
    assert found(check(files)) == ["warning gpu-hidden-from-task"] * fires


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("name = 'LightningEnvironment'", (1, 0)),
        ("del os.environ['SLURM_NTASKS']", (0, 0)),
        ("try: pass\nexcept OSError: os.environ['SLURM_JOB_NAME'] = 'bash'", (0, 1)),
    ],
)
def test_code_that_hides_slurm_from_lightning_counts_if_it_is_reached(check, code, outcome):
    files = {
        "job.sbatch": "#SBATCH --ntasks=1\nsrun python train.py",
        "train.py": program("import os", code, "L.Trainer(devices=2).fit(Net())"),
    }
    report = check(files, select="slurm-one-task")
    assert (len(report.findings), len(report.undecided)) == outcome


@pytest.mark.parametrize(
    ("command", "rank", "fires"),
    [
        ("python", "os.environ['SLURM_PROCID']", True),
        ("python", "os.getenv('SLURM_PROCID', 0)", True),
        ("srun python", "os.environ['SLURM_PROCID']", False),
        ("python", "0", False),
    ],
)
def test_a_script_that_takes_its_rank_from_slurm_needs_srun(check, command, rank, fires):
    code = f"import os; dist.init_process_group('nccl', rank=int({rank}), world_size=size)"
    files = {"job.sbatch": f"#SBATCH --ntasks=4\n{command} train.py", "train.py": program(code)}
    assert found(check(files, select="srun-missing")) == ["error srun-missing"] * fires


def test_the_directives_of_a_script_to_submit_are_not_the_wrappers_own(check):
    shell = f"N=1\nsbatch <<END\n{TWO_NODES}srun {C10D} --nnodes 2 train.py\nEND"
    assert found(check({**DDP_SCRIPT, "submit.sh": shell})) == []
