"""Real probes on CPU ranks: healthy, with a planted fault, and interrupted."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from probing import failures, not_passed, notes, statuses
from support import ROOT, ZDOCTOR, faulty, is_alive, run, write

import zdoctor
from zdoctor.api.probe import _read_settings
from zdoctor.launch import supervisor
from zdoctor.launch.outcome import Outcome
from zdoctor.model.train_config import STRATEGIES
from zdoctor.probes import checks, hardware


def test_every_engine_passes(probe):
    code, report = probe()
    assert (code, report["status"]) == (0, "pass")
    assert [each["strategy"] for each in report["runs"]] == list(STRATEGIES)
    assert [check["status"] for check in report["checks"]] == ["pass"] * 3
    for each in report["runs"]:
        assert [check["status"] for check in each["checks"]] == ["pass"] * 7
        assert (each["device"], each["world_size"], len(each["losses"])) == ("cpu", 2, 30)
        assert each["losses"] == pytest.approx(each["reference_losses"], abs=1e-5)
        assert each["resumed_losses"] == each["losses"][20:]


@pytest.mark.parametrize(
    ("precision", "gaps"),
    [("bf16", (1e-4, 1e-2)), pytest.param("fp16", (5e-6, 2e-3), marks=pytest.mark.slow)],
)
def test_half_precision_passes(probe, precision, gaps):
    """The recipes have ZeRO-2 in fp16 and ZeRO-3 in bf16."""
    flags = ["--precision", precision, "--strategy", "ddp,fsdp1,fsdp2,zero0"]
    code, report = probe(*flags, faults=["cpu-has-fp16=True"])
    assert code == 0
    for each in report["runs"]:
        # Above fp32's noise, or the run was not in half precision at all.
        assert gaps[0] < each["checks"][2]["gap"] < gaps[1]


def test_a_precision_that_the_hardware_lacks_is_neither_a_pass_nor_a_failure(probe):
    code, report = probe(
        "--precision", "fp16", "--strategy", "zero2", faults=["cpu-has-fp16=False"]
    )
    assert (code, report["status"]) == (2, "unknown")
    assert "does not support fp16" in report["runs"][0]["checks"][0]["detail"]


@pytest.mark.parametrize(("lr", "expected"), [(0, "fail"), (2e-5, "unknown")])
def test_a_configs_low_rate_is_told_from_no_training_at_all(probe, tmp_path, lr, expected):
    (tmp_path / "job.yaml").write_text(f"zdoctor: 1\noptimizer: {{lr: {lr}, warmup_steps: 900}}")
    _, report = probe("job.yaml")
    assert statuses(report["runs"][0]) == f"pass {expected} pass pass"
    assert "the unsharded run is as flat" in report["runs"][0]["checks"][1]["detail"]


@pytest.mark.parametrize(
    ("fault", "strategy", "expected", "detail", "ranks"),
    [
        (
            "no-gradient-sync",
            "ddp",
            "pass pass fail fail",
            "leaves the unsharded run at step 2",
            [],
        ),
        ("clips-each-shard", "fsdp1", "pass pass fail pass", "leaves the unsharded run", []),
        ("never-updates", "ddp", "pass fail fail pass", "peaked at 0 times the one asked", []),
        ("drops-gradients", "ddp", "pass fail fail pass", "26 of 27 parameters never changed", []),
        ("doubles-the-rate", "ddp", "pass pass fail pass", "peaked at 2 times the one asked", []),
        ("forgets-optimizer", "fsdp2", "pass pass pass fail", "from step 20 at step 22", []),
        ("forgets-optimizer", "zero2", "pass pass pass fail", "from step 20 at step 22", []),
        ("truncates-shard", "fsdp2", "pass pass pass fail", "has 10 bytes", []),
        ("disk-full", "ddp", "fail unknown unknown fail", "during saving", [0, 1]),
        ("nan-loss", "fsdp2", "fail fail unknown unknown", "nan at step 5 on rank 1", [1]),
    ],
)
def test_a_planted_fault_fails_its_check(probe, fault, strategy, expected, detail, ranks):
    code, report = probe("--strategy", strategy, faults=[fault])
    [result] = report["runs"]
    assert (code, report["status"], statuses(result)) == (1, "fail", expected)
    first = next(check for check in result["checks"] if check["status"] == "fail")
    assert detail in first["detail"]
    assert first["ranks"] == ranks


def test_faults_that_the_loss_curve_hides(probe, tmp_path):
    """Each strikes one engine. Adam cancels a gradient that is too large."""
    faults = ["sums-gradients", "one-replica-drifts", "merges-wrongly"]
    (tmp_path / "job.yaml").write_text("zdoctor: 1\noptimizer: {clip_norm: 0, eps: 1e-16}")
    code, report = probe(
        "job.yaml", "--strategy", "fsdp2,ddp,zero1", "--checkpoint-dir", "nfs", faults=faults
    )
    scaled, drifted, merged = map(failures, report["runs"])
    assert (code, [*scaled], [*drifted], [*merged]) == (
        1,
        ["gradient-norm"],
        ["replicas-agree"],
        ["checkpoint-portable"],
    )
    assert "2.000 times the unsharded run's" in scaled["gradient-norm"]["detail"]
    assert "merged into one file" in merged["checkpoint-portable"]["detail"]
    assert len(list(tmp_path.glob("nfs/*/*/checkpoints/step-00000020"))) == 3


def test_a_device_that_computes_wrongly_and_a_collective_that_does(probe):
    code, report = probe("--strategy", "ddp", faults=["multiplies-wrongly", "broadcasts-wrongly"])
    assert (code, report["status"], report["runs"][0]["status"]) == (1, "fail", "pass")
    found = failures(report)
    assert [(name, check["ranks"]) for name, check in found.items()] == [
        ("arithmetic", [1]),
        ("collectives", [0]),
    ]
    assert found["collectives"]["detail"].startswith("broadcast gave a wrong answer")


def test_a_slow_gpu_is_named_only_among_its_own_kind():
    def slow(*timings):
        products = [
            {"kind": "product", "rank": rank, "is_right": True, "gpu": gpu, "seconds": seconds}
            for rank, (gpu, seconds) in enumerate(timings)
        ]
        return hardware.arithmetic(Outcome([], products), len(timings)).ranks

    assert slow(("H100", 1.0), ("H100", 2.6), ("H100", 1.2)) == (1,)
    assert slow(("H100", 1.0), ("T4", 9.0)) == slow((None, 1.0), (None, 9.0)) == ()


@pytest.mark.parametrize(
    ("fault", "said"), [("killed", "signal 9"), ("runs-out-of-memory", "in runs_out_of_memory (")]
)
def test_a_rank_that_dies_alone_is_blamed_and_the_other_runs_go_on(probe, fault, said):
    code, report = probe("--strategy", "zero1,ddp,zero2", faults=[fault])
    before, broken, after = report["runs"]
    assert (code, statuses(broken)) == (1, "fail unknown unknown unknown")
    assert broken["checks"][0]["ranks"] == [1]
    assert said in broken["checks"][0]["detail"]
    assert "ddp-fp32.rank1.log" in broken["checks"][0]["detail"]
    assert before["status"] == after["status"] == "pass"


def test_a_probe_that_ran_nothing_does_not_pass(probe):
    code, report = probe("--timeout", "0.01")
    assert (code, report["status"]) == (2, "unknown")
    assert {each["status"] for each in report["runs"]} == {"unknown"}


def test_the_text_report_on_a_machine_without_a_gpu(tmp_path):
    flags = ["--strategy", "ddp", "--log-dir", tmp_path]
    done = run("probe", *flags, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0
    [logs] = tmp_path.iterdir()
    assert "No GPU is visible" in done.stdout
    assert f"Logs: {logs}" in done.stdout
    assert "5.60 █" in done.stdout
    assert (logs / "ddp-fp32.rank1.log").exists()
    progress = done.stderr.splitlines()
    assert len(progress) == 2
    assert progress[1].startswith("[1/1] ddp fp32: pass")


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("probes/*.yaml")), ids=lambda path: path.name)
@pytest.mark.slow
def test_each_recipe_passes(recipe, probe):
    _, report = probe(recipe, faults=["cpu-has-fp16=True"])
    assert not_passed(report) == []
    assert "{strategy}-{precision}".format(**report["runs"][0]) == recipe.stem


@pytest.mark.parametrize(
    ("scale", "expected", "said"),
    [
        ({"initial_scale_power": 26}, "pass", "overflows of the loss scale skipped"),
        (
            {"loss_scale": 2**32},
            "fail",
            "skipped 30 of 30 steps; no parameter changed; see the rule",
        ),
    ],
)
def test_skipped_steps_fail_only_if_they_keep_the_loss_flat(probe, tmp_path, scale, expected, said):
    config = {"train_batch_size": 8, "zero_optimization": {"stage": 2}}
    write(tmp_path, {"ds.json": {**config, "fp16": {"enabled": True, **scale}}})
    _, report = probe("ds.json", faults=["cpu-has-fp16=True"])
    assert statuses(report["runs"][0]) == f"pass {expected} pass pass"
    assert said in report["runs"][0]["checks"][1]["detail"]
    assert "Warning: under zero2, overflows" in notes(report)


def test_a_deepspeed_config_is_probed_without_touching_its_folders(probe, tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path / "fast")}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 64,
        "gradient_clipping": 0.1,
        "optimizer": {"type": "SGD", "params": {"lr": 1e-6}},
        "csv_monitor": {"enabled": True, "output_path": str(tmp_path / "csv")},
        "zero_optimization": {"stage": 2, "round_robin_gradients": True, "offload_optimizer": nvme},
    }
    write(tmp_path, {"ds.json": config})
    settings, _ = _read_settings(str(tmp_path / "ds.json"), None)
    job = settings.config
    assert (job.optimizer.name, job.optimizer.clip_norm, job.offload.optimizer) == (
        "sgd",
        0.1,
        True,
    )
    assert job.deepspeed == {"zero_optimization": {"round_robin_gradients": True}}
    _, report = probe("ds.json")
    assert [(each["strategy"], each["status"]) for each in report["runs"]] == [("zero2", "pass")]
    assert all(
        part in notes(report) for part in ("cut from 64 steps", "NVMe offload", "csv_monitor")
    )
    assert report["checks"][-1]["detail"].startswith("the job needs AsyncIO, which only a probe on")
    assert not (tmp_path / "fast").exists() and not (tmp_path / "csv").exists()


@pytest.mark.slow
def test_an_odd_number_of_ranks_and_checkpoints_on_given_storage(probe, tmp_path):
    _, report = probe("--strategy", "fsdp2,zero3", "--checkpoint-dir", "nfs", ranks=3)
    assert (not_passed(report), [*(tmp_path / "nfs").iterdir()]) == ([], [])


def test_a_run_that_the_time_limit_cuts_short_is_not_called_a_failure():
    step = {"kind": "step", "rank": 0, "step": 1, "loss": 1.0, "duration_s": 0.1}
    supervising = supervisor.Supervisor(Path(), deadline=0)
    events = iter([{"kind": "started", "rank": 0}, step])
    supervising._receive, supervising._alive = lambda until: next(events, None), {0, 1}
    supervising._watch(outcome := Outcome([Path("a.rank0.log")] * 2), lambda event: None)
    assert (checks.finished(outcome).status, outcome.failure.ranks) == ("unknown", ())


def test_share_gpu_needs_a_gpu():
    for devices, said in [({"cpu": 2}, "not --cpu"), ({"gpus": 8}, "needs a GPU")]:
        with pytest.raises(zdoctor.UsageError, match=said):
            zdoctor.probe(share_gpu=True, **devices)


def test_a_stalled_rank_alone_is_blamed_and_the_next_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervisor, "_STEP_SILENCE_S", 3.0)
    monkeypatch.setattr(supervisor, "_STEP_SILENCE_STEPS", 3)
    for name, value in faulty("hangs", "is-stopped", "stalls-in-step").items():
        monkeypatch.setenv(name, value)
    report = zdoctor.probe(cpu=3, strategy="ddp,fsdp1,zero2", log_dir=tmp_path)
    hung, stopped, stalled = (run.checks[0] for run in report.runs)
    assert [check.ranks for check in (hung, stopped, stalled)] == [(1,), (1,), (0,)]
    assert "during training; rank 1 stalled in hangs (sitecustomize.py:" in hung.detail
    assert "rank 1 stalled and does not answer" in stopped.detail
    with pytest.raises(AssertionError, match="stalls_in_step"):
        report.assert_ok()


@pytest.mark.parametrize(
    ("stop", "code"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9), ("timeout", 1)],
)
def test_no_rank_outlives_the_command(stop, code, tmp_path):
    flags = ["--timeout", "25"] if stop == "timeout" else []
    command = subprocess.Popen(
        [ZDOCTOR, "probe", "--cpu", "2", "--strategy", "ddp", "--log-dir", ".", *flags],
        cwd=tmp_path,
        env={**os.environ, **faulty("hangs")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell that runs the tests in the background leaves SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (tmp_path / "hanging").exists():
        assert command.poll() is None
        time.sleep(0.05)
    family = psutil.Process(command.pid).children(recursive=True)
    assert len(family) == 3
    if stop != "timeout":
        command.send_signal(stop)
    output, _ = command.communicate(timeout=120)

    assert command.returncode == code
    assert "Traceback" not in output
    if stop == signal.SIGKILL:
        psutil.wait_procs(family, timeout=2)
    assert not any(map(is_alive, family))
    if stop == "timeout":
        assert "during training; rank 1 stalled" in " ".join(output.split())
        [log] = tmp_path.glob("*/ddp-fp32.rank1.log")
        assert "in hangs" in log.read_text()


DRIVER = """
static int started;
int cuInit(int flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in for the driver needs a compiler")
def test_an_import_that_starts_cuda_is_left_to_the_ranks(tmp_path, monkeypatch):
    eager = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    task = "import sys\ndef tell(): print(sorted({'calm', 'eager'} & sys.modules.keys()))"
    write(tmp_path, {"cuda.c": DRIVER, "calm.py": "", "eager.py": eager, "task.py": task})
    subprocess.run(["cc", "-shared", "-fPIC", "cuda.c", "-olibcuda.so.1"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with supervisor.Supervisor(tmp_path, preload=["calm", "eager"], silence_s=60) as supervising:
        outcome = supervising.run("tell", "task:tell", {}, 1)
    assert outcome.logs[0].read_text() == "['calm']\n"
