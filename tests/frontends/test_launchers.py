"""The programs that a shell script starts, with their arguments and numbers of ranks."""

import pytest
from setups import program, zero
from support import found

DDP_SCRIPT = {"train.py": program("DDP(nn.Linear(8, 8))")}
TWO_NODES = "#!/bin/bash\n#SBATCH -N 2\n#SBATCH --ntasks-per-node=1\n#SBATCH --gres=gpu:a100:4\n"


@pytest.mark.parametrize(
    ("shell", "ranks"),
    [
        ("torchrun train.py", 1),
        ("torchrun --nproc-per-node=4 --nnodes 2 train.py", 8),
        ("torchrun --nproc 3 train.py", 3),
        ("python3 -u -m torch.distributed.run --nproc_per_node 2 -m train", 2),
        ("CUDA_VISIBLE_DEVICES=1,2,3 torchrun --nproc_per_node gpu train.py", 3),
        ("deepspeed --include a:0,1@b:2,3 train.py", 4),
        ("deepspeed --hostfile hosts train.py", 16),
        ("deepspeed --hostfile hosts --num_gpus 2 train.py", 4),
        ("accelerate launch --multi_gpu --num_machines 3 --num_processes 8 train.py", 6),
        ("source env.sh\nnohup torchrun --nproc_per_node $GPUS train.py > log 2>&1 &", 5),
        (
            TWO_NODES
            + "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE train.py",
            8,
        ),
        (TWO_NODES + "srun --ntasks-per-node 4 python train.py", 8),
        ('cd "$(dirname "$0")"\nbash inner.sh 7', 7),
        ("torchrun --nproc_per_node $(nvidia-smi -L | wc -l) train.py", None),
        ("torchrun --nnodes 1:4 --nproc_per_node 2 train.py", None),
        ('if [ -n "$BIG" ]; then N=8; else N=2; fi\ntorchrun --nproc_per_node $N train.py', None),
        ("torchrun $MORE --nproc_per_node 2 train.py", None),
    ],
)
def test_the_number_of_ranks(check, shell, ranks):
    others = {
        "hosts": "# Two nodes\na slots=8\nb slots=8",
        "env.sh": "GPUS=5",
        "inner.sh": "torchrun --nproc_per_node $1 train.py",
    }
    [job] = check({**DDP_SCRIPT, **others, "run.sh": shell}, "run.sh", effective=True).effective
    assert getattr(job.values["world_size"], "value", None) == ranks


@pytest.mark.parametrize("ending", ["", " \\ ", " \\\n  # --old 1 \\"])
def test_a_broken_line_continuation_is_reported(check, ending):
    report = check(
        {**DDP_SCRIPT, "run.sh": f"torchrun --nproc_per_node 2 train.py{ending}\n  --lr 1"}
    )
    assert found(report) == ["error command-cut-short"]


@pytest.mark.parametrize(("stage", "expected"), [("4", ["error invalid-value"]), ("$(pick)", [])])
def test_a_config_that_the_script_writes_is_read_at_its_own_lines(check, stage, expected):
    shell = f"""\
        STAGE={stage}
        cat > ds.json <<END
        {{"train_batch_size": 2,
         "zero_optimization": {{"stage": $STAGE}}}}
        END
        torchrun --nproc_per_node 2 train.py
    """
    code = "deepspeed.initialize(model=Net(), config='ds.json')"
    report = check({"run.sh": shell, "train.py": program(code), "ds.json": zero(9)}, "run.sh")
    assert found(report) == expected
    assert [finding.at[:2] for finding in report.findings] == [("run.sh", 4)] * len(expected)


@pytest.mark.parametrize(
    ("parser", "expected"),
    [
        ("parser.parse_args()", ["error unknown-key"]),
        ("parser.parse_known_args()", []),
        ("parser.add_argument('--epochs-total'); parser.parse_args()", []),
        ("elsewhere.add_options(parser); parser.parse_args()", []),
    ],
)
def test_an_unknown_flag_is_reported_only_if_the_whole_parser_is_known(check, parser, expected):
    code = program(f"parser = argparse.ArgumentParser(); {parser}; DDP(Net())")
    assert found(check({"run.sh": "torchrun train.py --epochs 3", "train.py": code})) == expected


def test_a_missing_script_has_only_its_launch_command_checked(check):
    report = check({"run.sh": "deepspeed --include a:0 --num_gpus 1 far.py"})
    assert found(report) == ["error include-with-count"]
    assert [each.path for each in report.unchecked] == ["far.py"]


@pytest.mark.parametrize(
    ("code", "fires"),
    [
        ("rank = os.environ['LOCAL_RANK']", True),
        ("rank = os.environ.get('LOCAL_RANK', 0)", False),
        ("if 'RANK' in os.environ: rank = os.environ['RANK']", False),
        ("os.environ['LOCAL_RANK'] = '0'; rank = os.environ['LOCAL_RANK']", False),
    ],
)
def test_plain_python_sets_no_rank_variable(check, code, fires):
    files = {"run.sh": "python train.py", "train.py": program("import os", code, "DDP(Net())")}
    assert found(check(files)) == ["error launcher-missing"] * fires


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("nproc_per_node = 1", (1, 0)),
        ("argparse.ArgumentParser().add_argument('-n', '--nproc-per-node')", (0, 0)),
        ("import tyro; tyro.extras.parse()", (0, 1)),
        ("HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()", (1, 0)),
    ],
)
def test_a_launcher_flag_after_the_script_may_be_the_scripts_own(check, code, outcome):
    files = {"run.sh": "torchrun a.py --nproc_per_node 2", "a.py": program(code, "DDP(Net())")}
    report = check(files, select="launcher-flag-after-script")
    assert (len(report.findings), len(report.undecided)) == outcome


def test_a_hostfile_may_be_named_auto(check):
    report = check({**DDP_SCRIPT, "run.sh": "deepspeed --hostfile auto train.py"})
    assert found(report) == ["warning hostfile-missing"]
