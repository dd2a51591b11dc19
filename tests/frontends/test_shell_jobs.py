"""Launch scripts as people write them: options, wrappers, containers and calls of sbatch."""

import json

import pytest
from setups import program
from support import found, write

import zdoctor
from zdoctor.cli.main import main

DDP_SCRIPT = program("DDP(nn.Linear(8, 8))")
RUN = "torchrun --nproc_per_node"
BATCH, RATE = "--per_device_train_batch_size 3", "--learning_rate 0.1"
JOB = "#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --gpus-per-node=4\n"
ON_ALL_NODES = "srun torchrun --nnodes $SLURM_NNODES --rdzv_backend c10d --rdzv_endpoint a:1"
OPTIONS = f"""\
N=2 MODEL=""
while [[ "$1" != "" ]]; do
  case $1 in
    -n | --ranks) shift; N=$1 ;;
    --model=*) MODEL=${{1#*=}} ;;
    *) echo "unknown: $1"; exit 1 ;;
  esac
  shift
done
[ -z "$MODEL" ] && {{ echo "no model"; exit 1; }}
{RUN} $N train.py --model $MODEL
"""
PROJECT = {
    "train.py": DDP_SCRIPT,
    "src/tools/__init__.py": "",
    "src/tools/fit/__main__.py": DDP_SCRIPT,
    "pyproject.toml": '[project.scripts]\nfit-it = "tools.fit.__main__:main"',
    "sub/inner.py": DDP_SCRIPT,
    "job.sbatch": f"{JOB}{ON_ALL_NODES} --nproc_per_node ${{1:-${{N:-4}}}} train.py",
    "options.sh": OPTIONS,
    "size.yaml": "name: a\nranks: 6\n",
}


def sizes(report):
    assert [job.framework for job in report.effective] == ["torch"] * len(report.effective)
    return [getattr(job.values["world_size"], "value", None) for job in report.effective]


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        (OPTIONS, [2]),
        ("bash options.sh --model=x -n 3", [3]),
        (f"N=2; while getopts n: o; do N=$OPTARG; done; {RUN} $N train.py", [2]),
        (f'N=$1; if [ "$N" == "" ]; then N=3; fi; {RUN} $N train.py', [3]),
        (f'if [ -z "$N" ]; then N=3; fi; {RUN} $N train.py', [3]),
        (f'[ $# -lt 1 ] && exit 1; {RUN} 2 train.py --data "$1" "${{@:2}}"', [2]),
        (f'A=(--a 1); [ -n "$RESUME" ] && A+=(--resume); {RUN} 2 train.py "${{A[@]}}"', [2]),
        (f'case "$1" in a) {RUN} 2 train.py;; b) {RUN} 4 train.py;; *) exit 1;; esac', [2, 4]),
        (f'for data in "$@"; do {RUN} 2 train.py --data $data; done', [2]),
        (f'main() {{ local n=${{1:-5}}; {RUN} "$n" train.py; }}; main "$@"', [5]),
        (f"for n in 2 4; do {RUN} $n train.py; done", [2, 4]),
        (f"n=1; for each in $(ls); do n=$((n + 1)); {RUN} $n train.py; done", [None]),
        (f"until {RUN} 2 train.py; do sleep 9; done", [2]),
        (f"while true; do {RUN} 2 train.py && break; done", [2]),
        (f"{RUN} 2 train.py; exit; {RUN} 4 train.py", [2]),
        (f"{RUN} $(grep ranks size.yaml | awk '{{print $2}}') train.py", [6]),
        (f'C="{RUN} 2 \\\n train.py"; echo $C; eval $C 2>&1 | tee log', [2]),
        (f"read -r -d '' A <<END\n3 \\\n train.py\nEND\n{RUN} $A", [3]),
        (f'cd "$(dirname "$(readlink -f "$0")")/sub" || exit; {RUN} 2 inner.py', [2]),
        (f"{RUN} 2 $ROOT/sub/inner.py", [2]),
        (f"{RUN} 2 -m tools.fit", [2]),
        ("srun -N 2 --ntasks-per-node 3 fit-it --lr 1", [6]),
        ("python -W ignore -m torch.distributed.run --nproc_per_node 2 train.py", [2]),
        (f"uv run --with deepspeed {RUN} 2 train.py", [2]),
        (f"conda run -n deepspeed {RUN} 2 train.py", [2]),
        ("env PET_NPROC_PER_NODE=3 torchrun train.py", [3]),
        (f"docker run -e N=3 deepspeed/deepspeed bash -lc 'cd /work && {RUN} $N train.py'", [3]),
        (f"apptainer exec --nv a.sif {RUN} 2 train.py", [2]),
        (f'ssh node1 "cd $PWD; {RUN} 2 train.py"', [2]),
        ("sbatch job.sbatch", [8]),
        ("ID=$(sbatch --parsable -N 3 -t 10 job.sbatch 2)", [6]),
        ("sbatch --export=ALL,N=3 job.sbatch", [6]),
        ("sbatch $MORE job.sbatch", [None]),
        (f"sbatch --nodes=3 --wrap='{ON_ALL_NODES} train.py'", [3]),
        (
            f"N=5\nsbatch <<END\n#!/bin/bash\n#SBATCH -N $N\n{RUN} \\$SLURM_NNODES train.py\nEND",
            [5],
        ),
        (f"F=$(mktemp); cat > $F <<'END'\n{JOB}{ON_ALL_NODES} train.py\nEND\nsbatch $F", [2]),
        (f"{JOB}{ON_ALL_NODES} --nproc_per_node $(nvidia-smi -L | wc -l) train.py", [8]),
    ],
)
def test_the_job_is_followed(check, shell, expected):
    report = check({**PROJECT, "run.sh": shell}, "run.sh", effective=True)
    assert (sizes(report), report.unchecked) == (expected, [])


@pytest.mark.parametrize("command", ["fabric run", "lightning run model"])
def test_fabrics_launcher_sets_the_ranks(check, command):
    files = {
        "run.sh": f"{command} --devices=4 --num-nodes 2 train.py",
        "train.py": program("fabric = L.Fabric(); fabric.setup(nn.Linear(8, 8))"),
    }
    [job] = check(files, "run.sh", effective=True).effective
    assert (job.framework, job.values["world_size"].value) == ("fabric", 8)


def test_the_options_fill_in_the_counts_that_the_script_leaves_open(check):
    shell = "torchrun --nnodes $A --nproc_per_node $B --standalone train.py"
    report = check({"train.py": DDP_SCRIPT, "run.sh": shell}, gpus=16, nodes=2)
    assert found(report) == ["error nodes-cannot-meet"]


@pytest.mark.parametrize("arguments", [["--model=x", "-n", 4], "--model='x y' -n 4"])
def test_a_shell_script_gets_its_own_arguments(check, arguments):
    assert sizes(check(PROJECT, "options.sh", arguments=arguments, effective=True)) == [4]


def test_arguments_that_the_script_refuses_are_a_usage_error(check):
    with pytest.raises(zdoctor.UsageError, match="line 6: it exits here"):
        check(PROJECT, "options.sh", arguments=["--other"])


def test_arguments_need_one_script(check):
    with pytest.raises(zdoctor.UsageError, match="one shell or Python script, but 0"):
        check(PROJECT, arguments=["--a"])


def test_a_python_script_gets_the_arguments_after_two_dashes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    parser = "p = argparse.ArgumentParser(); p.add_argument('--lr'); p.parse_args(); DDP(Net())"
    write(tmp_path, {"train.py": program(parser)})
    assert main(["check", "train.py", "--format", "json", "--", "--lr", "1", "--epochs", "2"]) == 1
    [finding] = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["rule"], finding["path"], finding["column"]) == (
        "unknown-key",
        "command line",
        8,
    )
    assert main(["check", "--", "train.py"]) == 0


def test_a_script_that_trains_only_on_its_last_launch_is_still_followed(check):
    code = """
        parser = argparse.ArgumentParser(); parser.add_argument("--mode")
        if parser.parse_args().mode == "train": DDP(nn.Linear(8, 8))
    """
    shell = "for mode in a b c d train; do python train.py --mode $mode; done"
    assert len(check({"train.py": program(code), "run.sh": shell}, effective=True).effective) == 1


@pytest.mark.parametrize(
    ("shell", "words"),
    [
        (f"A=({BATCH}); [ -d out ] && A+=({RATE})", '"${A[@]}"'),
        (f'A="{BATCH}"; if ls out; then A="$A {RATE}"; fi', "$A"),
        (f'if ls out; then A="{RATE}"; else A="--seed=$S --bf16"; fi', f"{BATCH} $A"),
    ],
)
def test_a_flag_under_an_unknown_condition_leaves_the_others_known(check, shell, words):
    code = "[args] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()"
    files = {
        "run.sh": f"{shell}\n{RUN} 2 a.py {words}",
        "a.py": program(code, "Trainer(args=args)"),
    }
    report = check(files, "run.sh", effective=True)
    values = report.effective[0].values
    assert (values["micro_batch"].value, report.unchecked) == (3, [])
    assert "run.sh:1" in values["learning_rate"].needs
