"""Given the job's files, triage links the error to the line that caused it."""

import json

import jsonschema
import pytest
from job_logs import OOM, SCHEMA, nccl_error, rank_traceback, steps
from support import run

import zdoctor
from zdoctor.model.errors import UsageError

SBATCH = """\
#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-task=1
srun python train.py
"""
SCRIPT = """\
import os
import torch
torch.cuda.set_device(int(os.environ["SLURM_LOCALID"]))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
"""
HIDDEN = nccl_error("ncclUnhandledCudaError", "Cuda failure 101 'invalid device ordinal'")


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Return a function that writes a job's files and its log into the working directory."""
    monkeypatch.chdir(tmp_path)

    def write(lines, sbatch=SBATCH, script=SCRIPT):
        files = {"job.sbatch": sbatch, "train.py": script, "job.log": "\n".join(lines)}
        for name, text in files.items():
            (tmp_path / name).write_text(text)

    return write


def test_the_command_names_the_line_that_caused_the_error(job):
    job(rank_traceback(1, HIDDEN))
    done = run("triage", "job.log", "--format", "json", "job.sbatch")
    report = json.loads(done.stdout)
    jsonschema.validate(report, SCHEMA)
    [finding], [fault] = report["findings"], zdoctor.check("job.sbatch").findings
    assert (done.returncode, finding["rule"], finding["rank"]) == (1, "gpu-hidden-from-task", 1)
    assert (finding["path"], finding["cause"]) == ("job.log", fault.at._asdict())
    assert (finding["fix"], report["other_faults"], report["undecided"]) == (fault.fix, [], [])
    assert f"{fault.at}: the likely cause" in run("triage", "job.log", "job.sbatch").stdout


def test_a_fault_that_does_not_explain_the_error_is_listed_apart(job):
    job(rank_traceback(1, OOM))
    report = zdoctor.triage("job.log", "job.sbatch")
    [finding] = report.findings
    assert (finding.rule, finding.cause) == ("log/cuda-out-of-memory", None)
    assert [each.rule for each in report.other_faults] == ["gpu-hidden-from-task"]
    assert "gpu-hidden-from-task" in report.to_text()


def test_the_frames_of_the_log_point_into_the_local_files(job):
    job(rank_traceback(1, OOM))
    [finding] = zdoctor.triage("job.log", "job.sbatch").findings
    assert [each.at[:2] for each in finding.related] == [("train.py", 40)]


def test_faults_in_the_files_do_not_fail_a_healthy_log(job):
    job(steps(0, 9))
    done = run("triage", "job.log", "job.sbatch")
    assert (done.returncode, "gpu-hidden-from-task" in done.stdout) == (0, True)


def test_sound_files_clear_the_rules_that_the_log_left_undecided(job):
    job(rank_traceback(1, HIDDEN), SBATCH.replace("task=1", "node=2"))
    assert [each.rule for each in zdoctor.triage("job.log").undecided] == ["gpu-hidden-from-task"]
    report = zdoctor.triage("job.log", "job.sbatch")
    assert (report.findings[0].rule, report.undecided) == ("log/peer-gpu-hidden", [])


@pytest.mark.parametrize(("name", "is_linked"), [("zero.json", True), ("data.json", False)])
def test_a_missing_file_is_the_cause_only_if_the_error_names_it(job, name, is_linked):
    error = f"FileNotFoundError: [Errno 2] No such file or directory: '/job/{name}'"
    script = "from transformers import TrainingArguments\nTrainingArguments(deepspeed='zero.json')"
    job(rank_traceback(1, error), "#!/bin/bash\ndeepspeed train.py\n", script)
    report = zdoctor.triage("job.log", "job.sbatch")
    assert (report.findings[0].rule == "missing-file") == is_linked
    assert ("missing-file" in [each.rule for each in report.other_faults]) != is_linked


def test_bad_usage(job):
    job(rank_traceback(1, OOM))
    with pytest.raises(UsageError, match="pass those after the log"):
        zdoctor.triage("job.log", gpus=2)
    for words in (["none.sbatch"], ["job.sbatch", "--what"], ["job.sbatch", "--output=train.py"]):
        assert run("triage", "job.log", *words).returncode == 2
