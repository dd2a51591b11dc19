"""Shell and sbatch scripts: what they start, with how many ranks, and where the nodes meet."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from setups import AUTO, program, zero
from support import found, write

from zdoctor.interpreter.shell.reader import follow
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import text_of

JOINS = {"train.py": program("DDP(nn.Linear(8, 8))")}
TWO_NODES = "#!/bin/bash\n#SBATCH -N 2\n#SBATCH --ntasks-per-node=1\n#SBATCH --gres=gpu:a100:4\n"
STATIC = "torchrun --nnodes 2 --nproc_per_node 4 --master_addr first"


def commands_of(text, folder):
    write(folder, {"run.sh": text})
    commands = follow(str(folder / "run.sh"), Files(), {}).commands
    return [[text_of(w) for w in c.words[1:]] for c in commands if text_of(c.words[0]) == "show"]


def commands_by_bash(text):
    show = "show() { for each; do printf '%s\\37' \"$each\"; done; echo; }; export -f show\n"
    output = subprocess.run(["bash", "-c", show + text], capture_output=True, text=True).stdout
    return [line.split("\37")[:-1] for line in output.split("\n")[:-1]]


@pytest.mark.parametrize(
    "text",
    [
        "A='1 2'; show $A \"$A\" x${A}y",
        'A=(--a "1 2"); A+=(3); show "${A[@]}" ${A[@]} "${A[1]}"',
        "N=3; show $((N * 2 + 1)) $(($N / 2)) $(expr $N - 1)",
        'show "${NOT_SET_7:-a b}" ${NOT_SET_7:-c}; E=; show "${E:-d}" "${E-e}"',
        'f() { show "$2" $#; shift; show "$@"; }; f a "b c"',
        'A=1; if [ "$A" -gt 1 ]; then show a; elif [[ $A == 1 ]]; then show b; else show c; fi',
        "A=b; case $A in a) show 1;; b|c) show 2;; *) show 3;; esac",
        'A=1; [ -z "$A" ] && show a; [ -z "$A" ] || show b',
        'export A=1; B=2; bash -c "show $B \\$A"; eval "show $B"',
        "show a \\\n  b # c \\\n",
        'A="--a 1 \\\n  --b 2"; show $A',
        "A=1; (A=2); show $A; A+=3; show $A",
    ],
)
def test_words_are_expanded_as_bash_expands_them(text, tmp_path):
    assert commands_of(text, tmp_path) == commands_by_bash(text)


PARTS = st.sampled_from(
    ["a", "--b=", "'c d'", '"e f"', "$A", '"$A"', "${B}", '"x $B"', "$E", '"$E"']
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(PARTS, min_size=1, max_size=3), min_size=1, max_size=3))
def test_any_word_is_expanded_as_bash_expands_it(tmp_path_factory, words):
    line = " ".join("".join(word).replace("$Aa", "${A}a").replace("$Ea", "${E}a") for word in words)
    text = f"A='1 2'; B=3; E=\nshow {line}"
    assert commands_of(text, tmp_path_factory.mktemp("shell")) == commands_by_bash(text)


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
    [job] = check({**JOINS, **others, "run.sh": shell}, "run.sh", effective=True).effective
    assert getattr(job.values["world_size"], "value", None) == ranks


@pytest.mark.parametrize("directive", ["", "#SBATCH --nodes=2\n"])
def test_nodes_are_given_as_to_sbatch(check, directive):
    shell = directive + "#SBATCH --ntasks-per-node=1\n"
    shell += "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 train.py"
    [job] = check({**JOINS, "run.sh": shell}, nodes=4, effective=True).effective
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
def test_two_nodes(check, shell, expected):
    files = {
        **JOINS,
        "job.sbatch": TWO_NODES + shell,
        "node.sh": f"{STATIC} --node_rank $SLURM_NODEID train.py",
    }
    assert found(check(files, "job.sbatch")) == ([expected] if expected else [])


def test_a_script_that_another_runs_is_not_also_checked_without_it(check):
    files = {
        **JOINS,
        "job.sbatch": TWO_NODES + "srun bash node.sh",
        "node.sh": f"{STATIC} --node_rank $SLURM_NODEID train.py",
    }
    assert len(check(files, effective=True).effective) == 1


def test_the_allocation_the_accelerate_file_and_the_json_are_held_together(check):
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


@pytest.mark.parametrize("ending", ["", " \\ ", " \\\n  # --old 1 \\"])
def test_a_command_that_ends_too_soon(check, ending):
    report = check({**JOINS, "run.sh": f"torchrun --nproc_per_node 2 train.py{ending}\n  --lr 1"})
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
def test_a_flag_is_refused_only_by_a_parser_that_we_know_in_full(check, parser, expected):
    code = program(f"parser = argparse.ArgumentParser(); {parser}; DDP(Net())")
    assert found(check({"run.sh": "torchrun train.py --epochs 3", "train.py": code})) == expected


def test_a_script_that_is_not_here_has_only_its_launch_checked(check):
    report = check({"run.sh": "deepspeed --include a:0 --num_gpus 1 far.py"})
    assert found(report) == ["error include-with-count"]
    assert [each.path for each in report.unchecked] == ["far.py"]


def test_a_kaldi_style_recipe_passes_its_options_on(check):
    files = {
        "run.sh": "./asr.sh --asr-config conf.yaml --ngpu 4",
        "asr.sh": "ngpu=1\nasr_config=\n. utils/parse_options.sh\npython -m espnet2.bin.asr_train "
        "--config $asr_config --ngpu $ngpu",
        "conf.yaml": "batch_type: sorted\nbatch_size: 2\nmax_epoch: 1",
    }
    assert found(check(files)) == ["error espnet-batch-below-ranks"]


def test_espnets_lightning_trainer_is_said_to_be_unchecked(check):
    config = "max_epoch: 2\nlightning_conf: {strategy: fsdp, gradient_clip_val: 1.0}\n"
    [unchecked] = check({"train.yaml": config}).unchecked
    assert "lightning_conf" in unchecked.reason
