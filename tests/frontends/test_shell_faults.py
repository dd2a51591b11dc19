"""Shell scripts that bash refuses, or that do not do what they seem to."""

import pytest
from setups import program
from support import found

DDP_SCRIPT = {"train.py": program("DDP(nn.Linear(8, 8))")}
RUN = "torchrun --nproc_per_node 2 train.py"
EN_DASH, EM_DASH, MINUS, NO_BREAK = "\u2013", "\u2014", "\u2212", "\u00a0"


def curly(text):
    return f"\u201c{text}\u201d"


@pytest.mark.parametrize(
    ("shell", "line", "cause"),
    [
        (f"echo\nif [ -d x ]; then\n{RUN}\n", 2, "the `if` here is never closed"),
        (f'{RUN} \\\n --out "a \\\n --lr 1\n', 2, 'the " here is never closed'),
        (f"{RUN}\ndone\n", 2, "`done` is not expected here"),
        (f"for a in 1 2 do\n{RUN}\ndone", 2, "`torchrun` is not expected"),
        (f"DATA=<your data>\n{RUN} --data $DATA", 1, "the placeholder <your data>"),
        (f"if true; then\r\n{RUN} -v\r\nfi\r\n".encode(), 1, "Windows line endings"),
        (f"\ufeff#!/bin/bash\n#SBATCH -N 1\n{RUN}".encode(), 1, "byte-order mark"),
    ],
)
def test_a_script_that_cannot_be_parsed_is_a_finding(check, shell, line, cause):
    [finding] = check({**DDP_SCRIPT, "run.sh": shell}, "run.sh").findings
    assert (finding.rule, finding.at.line) == ("unparsable-file", line)
    assert cause in finding.message


def test_the_job_is_checked_past_a_placeholder(check):
    shell = "DATA=<your data>\ndeepspeed --include a:0 --num_gpus 1 train.py"
    report = check({**DDP_SCRIPT, "run.sh": shell})
    assert sorted(found(report)) == ["error include-with-count", "error unparsable-file"]


@pytest.mark.parametrize("start", ["#!/bin/zsh", "{% if big %}"])
def test_another_language_is_not_held_to_bashs_grammar(check, start):
    report = check({**DDP_SCRIPT, "run.sh": f"{start}\n{RUN}\nfor a (1 2) echo $a"})
    assert found(report) == []
    assert "line 3: the script cannot be parsed" in report.unchecked[0].reason


@pytest.mark.parametrize(
    ("shell", "severity"),
    [
        (f"{RUN} {EN_DASH}bf16", "error"),
        (f"{RUN} {EM_DASH}lr=1", "error"),
        (f"{RUN} --max{MINUS}steps 1", "error"),
        (f"torchrun {EN_DASH}nproc_per_node 2 train.py", "error"),
        (f'A="-{EN_DASH}lr 1"\n{RUN} $A', "error"),
        (f"#SBATCH {EN_DASH}nodes=1\n{RUN}", "error"),
        (f"{RUN} --name {curly('my run')}", "error"),
        (f"export NAME={curly('a')}\n{RUN}", "error"),
        (RUN.replace(" ", NO_BREAK, 1), "error"),
        (f"{RUN} \\\n{NO_BREAK}{NO_BREAK}--lr 1", "error"),
        (f"{RUN} --lr 1\u200b", "error"),
        (f"A='--lr 1 \\\n --bf16'\n{RUN} $A", "error"),
        (f"mkdir{NO_BREAK}out\n{RUN}", "warning"),
        (f"echo {curly('a')} {EN_DASH}b\n# a{NO_BREAK}b {curly('c')}\n{RUN}", None),
        (f'{RUN} --prompt "a {EN_DASH}b {curly("c")}" --years 1990{EN_DASH}1999', None),
        (f"{RUN} --prompt {curly('你好')} --name it\u2019s", None),
        (f"{RUN} --lr 1 \\", None),
    ],
)
def test_a_pasted_character_is_reported_where_it_breaks_a_command(check, shell, severity):
    report = check({**DDP_SCRIPT, "run.sh": shell.encode()}, "run.sh")
    assert found(report) == [f"{severity} stray-character"] * bool(severity)


@pytest.mark.parametrize(
    "shell",
    [
        f"{RUN} --a 1\n  --seed=$S",
        f"{RUN} --a 1 \\ # why\n  --seed 1",
        f"{RUN} a=1\n  trainer.devices=2",
        f"{RUN} a=1 \\ \n  b=2",
        "torchrun --nproc_per_node 2 \\ \n  ./train.py",
        f"srun --label \\ \n  {RUN}",
        f"NCCL_DEBUG=INFO \\ \n  {RUN}",
        "python train.py\n  --lr 1",
    ],
)
def test_a_command_that_falls_apart_is_reported_at_its_second_line(check, shell):
    report = check({**DDP_SCRIPT, "run.sh": shell}, "run.sh", select="command-cut-short")
    assert [finding.at.line for finding in report.findings] == [2]


@pytest.mark.parametrize(("setting", "fires"), [("", True), ("DS_ENV_FILE=/shared/env", False)])
def test_deepspeed_forwards_the_variables_in_the_file_that_is_named(check, setting, fires):
    shell = f"export HF_HOME=/a {setting}\ndeepspeed --num_nodes 2 train.py"
    report = check({**DDP_SCRIPT, "run.sh": shell}, select="variable-not-forwarded")
    assert found(report) == ["warning variable-not-forwarded"] * fires
