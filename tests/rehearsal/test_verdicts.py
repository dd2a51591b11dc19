"""What a rehearsal blames on the job, what it leaves unknown, and what it leaves untouched."""

import json

import psutil
import pytest
import torch
from rehearsing import assert_passes_through_resume, copy_job, statuses
from support import ROOT, found, run, write

import zdoctor
from zdoctor.environment.devices import FoundGpu

START = "dist.init_process_group"


def before_start(code):
    return START, f"{code}\n{START}"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import some_absent_package", "package that the job needs is missing"),
        ("open('/data/corpus/train.bin')", "file that the job reads is missing"),
        ("torch.cuda.CUDAGraph()", "a CUDA graph, which cannot run on the CPU"),
        ("os.environ['SOME_TOKEN_OF_THE_CLUSTER']", "needs the variable"),
        ("torch.cuda.current_stream().native_handle", "zdoctor's own code failed"),
    ],
)
def test_what_this_machine_lacks_is_not_the_jobs_fault(code, reason, rehearse):
    report = rehearse("ddp", before_start(code))
    assert (report.status, found(report)) == ("unknown", [])
    [obstacle] = report.obstacles
    assert reason in obstacle.reason and obstacle.help
    assert obstacle.at.path == "train.py"
    assert set(statuses(report).values()) == {"unknown"}


def test_an_error_that_only_the_short_run_has_is_not_the_jobs_fault(rehearse):
    report = rehearse("ddp", ("dist.destroy_process_group()", "assert validation_loss < 0.01"))
    assert (report.status, found(report)) == ("unknown", [])
    assert "shortened training" in report.obstacles[0].reason


def test_a_wrong_call_of_a_function_that_zdoctor_wraps_is_the_jobs_fault(rehearse):
    report = rehearse("ddp", ("model.eval()", "model.eval(True)"))
    assert (found(report), report.findings[0].at.line) == (["error job-crashes"], 84)


def test_a_job_that_never_trains_does_not_pass(rehearse):
    report = rehearse("ddp", run="echo hello")
    assert report.status == "unknown"
    assert "without a backward pass" in report.obstacles[0].reason


def test_a_model_that_is_too_large_gets_a_command_to_try(rehearse):
    parser = (
        "import argparse\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--hidden-size', type=int, default=4096)\nargs = parser.parse_args()\n"
        "layers = [nn.Linear(args.hidden_size, args.hidden_size) for _ in range(8)]"
    )
    script = 'torchrun --nproc-per-node 2 train.py "$@"'
    report = rehearse("ddp", before_start(parser), run=script, memory_gib=2)
    assert report.status == "unknown"
    assert "zdoctor rehearse run.sh -- --hidden-size=64" in report.obstacles[0].help


def test_a_bad_argument_is_the_jobs_fault(rehearse):
    edit = before_start("import argparse\nargparse.ArgumentParser().parse_args()")
    report = rehearse("ddp", edit, run="torchrun --nproc-per-node 2 train.py --epocs 3")
    assert (len(found(report)), statuses(report)["start"]) == (1, "fail")
    assert "unrecognized arguments: --epocs" in report.findings[0].message


@pytest.mark.parametrize(
    ("edits", "script", "place"),
    [([before_start("def f(:")], None, ("train.py", 46)), ([], "true\nif then", ("run.sh", 2))],
)
def test_a_syntax_error_is_the_jobs_fault(edits, script, place, rehearse):
    [finding] = rehearse("ddp", *edits, run=script).findings
    assert (finding.severity, finding.at[:2]) == ("error", place)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends that there are GPUs")
def test_with_gpus_nothing_is_mapped(rehearse, monkeypatch):
    card = FoundGpu("A100", "")
    monkeypatch.setattr("zdoctor.environment.devices.find_gpus", lambda _: ([card], ""))
    with pytest.raises(zdoctor.UsageError, match="more GPUs than torch can see"):
        rehearse("lightning", gpus=2)
    monkeypatch.setattr("zdoctor.environment.devices.find_gpus", lambda _: ([card] * 2, ""))
    seen = "L.seed_everything(0)", "L.seed_everything(0)\nassert not torch.cuda.is_available()"
    report = rehearse("lightning", seen, gpus=2)
    assert_passes_through_resume(report)
    assert (report.device, any("gloo" in each.what for each in report.changes)) == ("cuda", False)


def test_a_fault_that_check_also_finds_is_reported_once(rehearse):
    report = rehearse("ddp", ("cross_entropy(model(", "cross_entropy(net("))
    assert found(report) == ["error forward-bypasses-wrapper"]
    assert "the ranks hold different values" in report.findings[0].message
    assert report.findings[0].ranks == (0, 1)


@pytest.mark.parametrize("start", [["torchrun", "--nproc-per-node", "2", "train.py"], "run.sh"])
def test_check_reads_the_jobs_arguments_too(start, tmp_path, monkeypatch):
    parser = (
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('--epochs')\np.parse_args()"
    )
    copy_job("ddp", tmp_path, before_start(parser), run='torchrun --nproc-per-node 2 train.py "$@"')
    monkeypatch.chdir(tmp_path)
    report = zdoctor.rehearse(start, "--epocs", "3")
    assert found(report) == ["error unknown-key"]
    assert "did you mean --epochs?" in report.to_text()
    assert "command.sh" not in report.to_json() + report.to_text()


def test_a_comment_silences_a_finding_but_a_silenced_crash_does_not_pass(rehearse):
    comment = "  # zdoctor: ignore[gradients-not-zeroed]\n"
    edits = [("scaler.step(optimizer)\n", f"scaler.step(optimizer){comment}")]
    report = rehearse("ddp", *edits, ("        optimizer.zero_grad()\n", ""))
    assert (report.status, len(report.check.silenced)) == ("pass", 1)
    assert rehearse("ddp", before_start("1 / 0"), ignore="job-crashes").status == "unknown"


def test_a_set_that_is_sorted_is_not_blamed_for_data_that_differs(rehearse):
    edits = [
        before_start("letters = sorted(list(set('abcdef')))"),
        ("seed(0)", "seed(dist.get_rank())"),
    ]
    assert_passes_through_resume(rehearse("ddp", *edits))


def test_the_resume_option_is_found_or_given(rehearse):
    edits = [
        before_start(
            "import argparse\nparser = argparse.ArgumentParser()\n"
            "parser.add_argument('--resume')\nparser.add_argument('--again', dest='resume')\n"
            "path = parser.parse_args().resume"
        ),
        ("if checkpoints():", "if path:"),
        ("checkpoints()[-1]", "path"),
    ]
    found_itself = rehearse("ddp", *edits)
    assert_passes_through_resume(found_itself)
    assert "with --resume step-15.pt" in found_itself.changes[-1].what
    assert_passes_through_resume(rehearse("ddp", *edits, resume_with="--again step-10.pt"))


def test_the_users_files_and_the_cluster_are_left_alone(rehearse, tmp_path):
    write(tmp_path, {"runs/last.pt": "a week of training"})
    script = "#SBATCH --gpus=2\nrm -rf runs\nssh other-node true\n"
    script += "torchrun --nproc-per-node 2 train.py\nsbatch run.sh"
    report = rehearse("ddp", run=script, keep=tmp_path / "kept")
    assert_passes_through_resume(report)
    assert {each.name for each in tmp_path.iterdir()} == {"runs", "run.sh", "train.py", "kept"}
    assert (tmp_path / "runs/last.pt").read_text() == "a week of training"
    assert (tmp_path / "kept/files/best.pt").exists()
    changes = " ".join(each.what for each in report.changes)
    assert "sbatch" in changes and "ssh" in changes


def test_the_time_limit_ends_every_process(rehearse):
    before = set(psutil.Process().children(recursive=True))
    report = rehearse("ddp", before_start("while True: pass"), timeout=6)
    assert report.status == "unknown"
    assert "time limit of 6 s" in report.obstacles[0].reason
    assert set(psutil.Process().children(recursive=True)) <= before


def test_the_readmes_example():
    done = run("rehearse", "examples/rehearse/job.sbatch", "--format=json", cwd=ROOT)
    report = json.loads(done.stdout)
    [finding] = report["findings"]
    assert (done.returncode, report["world_size"], report["phases"][-1]["status"]) == (1, 4, "fail")
    readme = " ".join((ROOT / "README.md").read_text().split())
    assert f"train.py:{finding['line']}:{finding['column']}: error[{finding['rule']}]" in readme
    assert finding["message"] in readme
