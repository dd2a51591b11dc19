"""A report says which parts of a job it could not follow, and never passes them in silence."""

import json

import pytest
from setups import program, zero
from support import found

import zdoctor
from zdoctor.reports.formats import FORMATS

DDP_SCRIPT = program("DDP(nn.Linear(8, 8))")
RUN = "torchrun --nproc_per_node 2"


def gaps(report):
    return [f"{path}: {reason}" for path, reason in report.unchecked]


@pytest.mark.parametrize(
    ("shell", "gap"),
    [
        (f"{RUN} train.py $(cat flags)", "run.sh: line 1: $(cat flags) is known only at run time"),
        (f"{RUN} train.py $1", "pass the script's arguments after --"),
        ("torchrun $FLAGS train.py", "may change any of torchrun's flags"),
        (f"{RUN} $SCRIPT", "the script's name is known only at run time"),
        (f"{RUN} -m installed.train", "the code of installed.train is not in the project"),
        (f"{RUN} /cluster/other.py", "/cluster/other.py: it was not found"),
        (f"cd /cluster; {RUN} other.py", "other.py: it was not found"),
        (f"docker run image {RUN} other.py", "other.py: it was not found"),
        (f"{RUN} /workspace/train.py", "so train.py was read instead"),
        (f"{RUN} train.py\nbash second.sh", "line 2: second.sh was not found"),
        (f"{RUN} train.py\npython second.py", "line 2: second.py was not found"),
        (f"{RUN} train.py\n$NEXT", "line 2: the command is known only at run time"),
        (f"{RUN} train.py\nsubmit -- {RUN} train.py", "the torchrun command that submit is given"),
        (f"{RUN} train.py\ncat <<END\n END\n{RUN} train.py", "no line ends the here-document"),
        (f"for s in {{1..20}}; do {RUN} train.py --seed $s; done", "20 jobs, of which the first"),
    ],
)
def test_what_a_shell_script_loses_is_named(check, shell, gap):
    report = check({"train.py": DDP_SCRIPT, "run.sh": shell}, "run.sh")
    assert found(report) == []
    [reported] = gaps(report)
    assert gap in reported


def test_a_script_that_is_missing_from_its_project_is_a_warning(check):
    report = check({"train.py": DDP_SCRIPT, "run.sh": f"{RUN} trian.py"}, "run.sh")
    assert found(report) == ["warning missing-file"]


def test_a_config_on_another_machine_is_not_called_missing(check):
    code = "deepspeed.initialize(model=Net(), config='/cluster/ds.json')"
    report = check({"train.py": program(code)})
    assert found(report) == []
    assert "/cluster/ds.json was not read" in gaps(report)[0]


@pytest.mark.parametrize(
    ("code", "gap"),
    [
        ("L.Trainer().fit(zoo.build())", "LightningModule was not found"),
        ("zoo.train(TrainingArguments('out'))", "no Trainer that takes these arguments"),
        ("zoo.train(Accelerator())", "no model that Accelerate sets up"),
        ("dist.init_process_group('nccl'); zoo.train()", "no model in DDP or FSDP"),
    ],
)
def test_a_model_or_trainer_that_was_not_found_is_named(check, code, gap):
    [reported] = gaps(check({"train.py": program("import zoo", code)}, "train.py"))
    assert gap in reported


def test_a_folder_does_not_pass_on_its_config_if_its_script_was_lost(check):
    code = "if __name__ == '__main__' and False:\n    Accelerator()"
    [reported] = gaps(check({"train.py": program(code), "ds.json": zero(2)}))
    assert "could not be followed as far as this Accelerator" in reported


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_says_what_was_and_was_not_understood(check, format):
    report = check({"run.sh": f"{RUN} /cluster/train.py"})
    text = report.render(format)
    assert "torchrun starts /cluster/train.py; 2 ranks" in text
    assert "only its launch command was checked" in text
    assert "1 part could not be checked" in text or json.loads(text)["unchecked"]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"run.sh": "python trian.py"}, "line 1: trian.py was not found"),
        ({"run.sh": "python a.py", "a.py": "print()"}, "it starts a.py, but no trainer"),
        ({"run.sh": f"exit\n{RUN} train.py"}, "line 1: it exits here"),
        ({"c.yaml": "defaults: [c]\ntrainer: {_target_: lightning.Trainer}"}, "c.yaml"),
    ],
)
def test_nothing_checked_is_a_usage_error(check, files, reason):
    with pytest.raises(zdoctor.UsageError, match=reason):
        check(files, next(iter(files)))


@pytest.mark.parametrize(("command", "count"), [(f"{RUN} train.py", 1), ("wget data", 0)])
def test_in_a_folder_only_the_gaps_of_launch_scripts_are_listed(check, command, count):
    files = {"train.py": DDP_SCRIPT, "run.sh": f"cat <<END\n END\n{command}"}
    assert len(gaps(check(files))) == count
