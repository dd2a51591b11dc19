"""`zdoctor train` on real CPU ranks: starting, stopping and resuming a run."""

import fcntl
import json
import os
import resource
import shutil
import subprocess
import time

import psutil
import pytest
from support import TINY_GPT, ZDOCTOR, faulty, is_alive, run, write
from training import bare_loop

from zdoctor.frontends.trainer_config.config import load_config
from zdoctor.train.checkpoint.run_dir import RunDir


def train(output, *flags, code=0, env=None):
    done = run("train", TINY_GPT, "--output", output, *flags, env=env)
    assert done.returncode == code, done.stderr + done.stdout
    assert "Traceback" not in done.stderr
    return done


def losses(output):
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line["loss"] for line in lines]


@pytest.fixture(scope="module")
def bare_curve():
    job = load_config(TINY_GPT)
    return bare_loop(job, job.steps)


@pytest.fixture(scope="module")
def _half_done(tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    train(output, "--cpu", 2, "--stop-at", 30)
    return output


@pytest.fixture
def half_done(_half_done, tmp_path):
    """A DDP run with checkpoints at steps 25 and 30."""
    return shutil.copytree(_half_done, tmp_path / "run")


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [("ddp", 1), pytest.param("fsdp1", 4, marks=pytest.mark.slow), ("zero3", 2)],
)
def test_a_stopped_and_resumed_run_follows_the_plain_curve(strategy, ranks, bare_curve, tmp_path):
    flags = ["--cpu", ranks, "--strategy", strategy]
    train(tmp_path, *flags, "--stop-at", 17)
    assert len(losses(tmp_path)) == 17
    train(tmp_path, *flags, "--resume", "--stop-at", 40)
    assert losses(tmp_path) == pytest.approx(bare_curve[:40], abs=1e-4)


@pytest.mark.slow
def test_engines_resume_each_other_on_other_ranks(half_done, bare_curve):
    train(half_done, "--cpu", 4, "--strategy", "zero3", "--resume", "--stop-at", 35)
    done = train(half_done, "--cpu", 1, "--strategy", "fsdp1", "--resume")
    assert losses(half_done) == pytest.approx(bare_curve, abs=1e-4)
    assert bare_curve[-1] < bare_curve[0] / 2
    assert "strategy is now fsdp1" in done.stderr
    kept = sorted(path.name for path in (half_done / "checkpoints").iterdir())
    assert kept == ["step-00000075", "step-00000100"]
    assert "Nothing to do" in train(half_done, "--cpu", 1, "--resume").stdout


def test_a_damaged_checkpoint_is_reported_and_the_previous_one_used(half_done):
    before = losses(half_done)
    os.truncate(next((half_done / "checkpoints" / "step-00000030").glob("*.distcp")), 5)
    with open(half_done / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 31, "lo')
    done = train(half_done, "--cpu", 2, "--resume", "--stop-at", 30)
    assert "step-00000030 is damaged" in done.stderr
    assert "steps 26 to 30" in done.stderr
    assert losses(half_done) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "already holds a run"),
        (["--resume", "--set", "model.width=32"], "saved with model.width 64"),
    ],
)
def test_a_rejected_start_leaves_the_run_folder_unchanged(half_done, flags, message):
    def contents():
        return {path: path.read_bytes() for path in half_done.rglob("*") if path.is_file()}

    before = contents()
    assert message in train(half_done, "--cpu", 2, *flags, code=2).stderr
    assert contents() == before


def test_a_checkpoint_of_a_later_format_is_rejected(half_done):
    manifest = half_done / "checkpoints" / "step-00000030" / "zdoctor.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 5}))
    assert "upgrade zdoctor" in train(half_done, "--cpu", 2, "--resume", code=2).stderr


def test_two_runs_cannot_share_a_folder(half_done):
    with open(half_done / ".lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another zdoctor train" in train(half_done, "--cpu", 2, "--resume", code=2).stderr


def test_a_failed_save_leaves_the_last_checkpoint_usable(half_done):
    flags = ["--cpu", 2, "--resume", "--stop-at", 33]
    done = train(half_done, *flags, code=1, env=faulty("disk-full"))
    assert "No space left on device" in done.stdout
    assert "steps 31 to 33" in train(half_done, *flags).stderr


def test_it_learns_the_users_own_text(tmp_path):
    (tmp_path / "abc.txt").write_text("abcdefgh" * 100)
    train(tmp_path / "run", "--cpu", 1, "--set", f"data.path={tmp_path / 'abc.txt'}")
    assert losses(tmp_path / "run")[-1] < 0.2


@pytest.mark.parametrize("target", ["the command", "every process", "one rank"])
def test_sigterm_saves_and_stops(target, tmp_path):
    flags = ["--cpu", "2", "--set", "steps=100000", "--set", "checkpoint.every=0"]
    command = psutil.Popen(
        [ZDOCTOR, "train", TINY_GPT, "--output", tmp_path, *flags],
        stdout=subprocess.PIPE,
        text=True,
    )
    metrics = tmp_path / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") > 10):
        assert command.poll() is None
        time.sleep(0.05)
    processes = [command, *command.children(recursive=True)]
    for process in {
        "the command": processes[:1],
        "every process": processes,
        "one rank": processes[-1:],
    }[target]:
        process.terminate()
    output, _ = command.communicate(timeout=120)

    assert (command.returncode, "Saved and stopped" in output) == (143, True)
    checkpoint, damaged = RunDir(tmp_path).newest_checkpoint()
    assert (checkpoint.step, damaged) == (len(losses(tmp_path)), [])
    assert not any(map(is_alive, processes))


def test_a_file_size_limit_during_a_deepspeed_save_is_reported(half_done):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    command = [ZDOCTOR, "train", TINY_GPT, "--output", half_done, "--resume", "--stop-at", "31"]
    command += ["--cpu", "1", "--strategy", "zero2"]
    done = subprocess.run(command, preexec_fn=small_files, capture_output=True, text=True)
    assert done.returncode == 1
    assert (
        "File too large; free some space, then pass --resume to continue from step 30"
        in done.stdout
    )
    assert not RunDir(half_done).staging_path().exists()


def test_train_runs_check_first(tmp_path):
    config = "zdoctor: 1\ndeepspeed:\n  zero_optimization: {stage: 2, overlap_com: true}\n"
    write(tmp_path, {"a.yaml": config})
    done = run("train", "a.yaml", "--cpu", 2, cwd=tmp_path)
    assert (done.returncode, "a.yaml:3" in done.stdout, "overlap_comm" in done.stdout) == (
        1,
        True,
        True,
    )
    assert not (tmp_path / "runs").exists()
