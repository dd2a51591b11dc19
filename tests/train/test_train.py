"""`zdoctor train` on real CPU ranks."""

import fcntl
import json
import os
import resource
import shutil
import subprocess
import time

import psutil
import pytest
import torch
from support import TINY_GPT, ZDOCTOR, faulty, is_alive, run
from training import bare_loop

from zdoctor.frontends.trainer_config.config import load_job
from zdoctor.model.train_config import DataSettings, TrainConfig
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.gpt import GPT
from zdoctor.train.schedule import learning_rate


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
    job = load_job(TINY_GPT)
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


def test_a_damaged_checkpoint_is_named_and_the_one_before_used(half_done):
    before = losses(half_done)
    os.truncate(next((half_done / "checkpoints" / "step-00000030").glob("*.distcp")), 5)
    with open(half_done / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 31, "lo')
    done = train(half_done, "--cpu", 2, "--resume", "--stop-at", 30)
    assert "step-00000030 is damaged" in done.stderr
    assert "steps 26 to 30" in done.stderr
    assert losses(half_done) == before


@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        ([], "already holds a run"),
        (["--resume", "--set", "model.width=32"], "saved with model.width 64"),
    ],
)
def test_earlier_work_is_never_harmed(half_done, flags, sentence):
    def contents():
        return {path: path.read_bytes() for path in half_done.rglob("*") if path.is_file()}

    before = contents()
    assert sentence in train(half_done, "--cpu", 2, *flags, code=2).stderr
    assert contents() == before


def test_a_checkpoint_of_a_later_format_is_refused(half_done):
    manifest = half_done / "checkpoints" / "step-00000030" / "zdoctor.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 4}))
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


def test_the_model_cannot_see_the_byte_that_it_predicts():
    model = GPT(TrainConfig().model)
    seen = []
    model.head.register_forward_hook(lambda module, inputs, logits: seen.append(logits))
    batch = torch.randint(256, (1, 9))
    model(batch)
    model(torch.cat([batch[:, :5], (batch[:, 5:] + 1) % 256], dim=1))
    assert torch.allclose(seen[0][:, :5], seen[1][:, :5], atol=1e-6)
    assert not torch.allclose(seen[0][:, 5], seen[1][:, 5])


def test_the_schedule_warms_up_and_ends_at_a_tenth():
    job = load_job(TINY_GPT)
    rates = [learning_rate(job, step) for step in (1, 5, 100)]
    assert rates == pytest.approx([4e-4, 2e-3, 2e-4])
    linear = load_job(TINY_GPT, ["optimizer.decay=linear"])
    rates = [learning_rate(linear, step) for step in (5, 24, 100)]
    assert rates == pytest.approx([2e-3, 1.64e-3, 2e-4])


@pytest.mark.parametrize(("ranks", "split"), [(1, (4, 6)), (4, (3, 2)), (24, (1, 1))])
def test_the_global_batch_is_kept_on_any_rank_count(ranks, split):
    assert (
        TrainConfig(data=DataSettings(global_batch=24, micro_batch=4)).split_batch(ranks) == split
    )


@pytest.mark.parametrize("whom", ["the command", "every process", "one rank"])
def test_sigterm_saves_and_stops(whom, tmp_path):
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
    family = [command, *command.children(recursive=True)]
    for process in {"the command": family[:1], "every process": family, "one rank": family[-1:]}[
        whom
    ]:
        process.terminate()
    output, _ = command.communicate(timeout=120)

    assert (command.returncode, "Saved and stopped" in output) == (143, True)
    checkpoint, damaged = RunDir(tmp_path).newest_checkpoint()
    assert (checkpoint.step, damaged) == (len(losses(tmp_path)), [])
    assert not any(map(is_alive, family))


def test_a_disk_that_refuses_deepspeeds_files_is_named(half_done):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    command = [ZDOCTOR, "train", TINY_GPT, "--output", half_done, "--resume", "--stop-at", "31"]
    command += ["--cpu", "1", "--strategy", "zero2"]
    done = subprocess.run(command, preexec_fn=small_files, capture_output=True, text=True)
    assert done.returncode == 1
    assert "File too large; make room, and --resume goes on from step 30" in done.stdout
    assert not RunDir(half_done).staging_path().exists()
