"""A run loses nothing to a signal, a kill, a full disk, a damaged checkpoint or empty samples."""

import resource
import signal
import subprocess
import time
from dataclasses import replace

import killing
import psutil
import pytest
from chats import write_lines
from support import ROOT, TINY_GPT, ZDOCTOR, is_alive, run, write
from training import bare_loop, config_from, curve

from zdoctor.frontends.trainer_config.config import load_config
from zdoctor.model.train_config import STRATEGIES, CheckpointSettings
from zdoctor.train.checkpoint.run_dir import RunDir

OWN = ROOT / "tests/helpers/own.py"


def saved_steps(output):
    return sorted(int(path.name[5:]) for path in output.glob("checkpoints/step-*"))


@pytest.mark.parametrize(
    ("number", "everyone", "data"),
    [
        (signal.SIGTERM, False, {"factory": f"{OWN}:Served"}),
        (signal.SIGTERM, True, {"factory": f"{OWN}:Served"}),
        (signal.SIGUSR1, True, {"epochs": 10**6, "workers": 1}),
    ],
)
def test_a_signal_saves_although_the_data_has_processes(number, everyone, data, tmp_path):
    write(tmp_path, {"a.yaml": {"zdoctor": 1, "steps": 10**6, "data": data}})
    words = [ZDOCTOR, "train", "a.yaml", "--cpu", "2", "--output", "."]
    command = psutil.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    metrics = tmp_path / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") > 5):
        assert command.poll() is None
        time.sleep(0.05)
    processes = [command, *command.children(recursive=True)]
    for process in processes if everyone else [command]:
        process.send_signal(number)
    output, _ = command.communicate(timeout=120)
    assert (command.returncode, len(processes)) == (143, 6), output
    assert saved_steps(tmp_path) == [len(killing.losses(tmp_path))]
    # The dataset's processes are orphans by then, which the command kills but cannot wait for.
    psutil.wait_procs(processes, timeout=5)
    assert not any(map(is_alive, processes))


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_run_without_a_checkpoint_starts_again(flags, tmp_path):
    write(tmp_path, {"metrics.jsonl": '{"step": 1, "loss": 0}\n', "checkpoints/unfinished/a": ""})
    done = run("train", TINY_GPT, "--cpu", 1, "--output", tmp_path, "--stop-at", 2, *flags)
    assert (done.returncode, saved_steps(tmp_path)) == (0, [2])
    assert killing.losses(tmp_path) == pytest.approx(bare_loop(load_config(TINY_GPT), 2), abs=1e-5)


def test_a_full_disk_under_the_logs_does_not_end_the_run(tmp_path):
    (tmp_path / "logs").mkdir()
    for name in ("logs/train.rank0.log", "logs/train.rank1.log"):
        (tmp_path / name).symlink_to("/dev/full")
    words = [ZDOCTOR, "train", TINY_GPT, "--cpu", "2", "--output", tmp_path, "--stop-at", "12"]
    with open("/dev/full", "w") as full:
        subprocess.run([*words, "--set", f"callbacks=['{OWN}:Talks']"], stdout=full, stderr=full)
    assert saved_steps(tmp_path) == [12]


@pytest.mark.parametrize("damage", ["cut", "changed"])
def test_a_damaged_checkpoint_does_not_count_as_kept(damage, on_ranks, tmp_path):
    saving = CheckpointSettings(every=1, keep=2)
    curve(on_ranks(tmp_path, "ddp", 1, range(1, 3), checkpoint=saving))
    [file] = RunDir(tmp_path).checkpoint_path(2).glob("*.distcp")
    file.write_bytes(bytes(file.stat().st_size - (damage == "cut")))
    curve(on_ranks(tmp_path, "ddp", 1, range(2, 4), checkpoint=replace(saving, every=0)))
    assert saved_steps(tmp_path) == [1, 2, 3]


def test_a_batch_of_empty_texts_is_named_and_skipped(on_ranks, tmp_path):
    def outcome(name, texts):
        path = write_lines(tmp_path / f"{name}.jsonl", ({"text": text} for text in texts))
        job = config_from(data={"path": path, "global_batch": 2, "shuffle": False})
        return on_ranks(tmp_path / name, "ddp", 2, range(1, 3), job)

    with_gap = outcome("gap", ["ab", "cd", "", "", "ef", "gh"])
    assert curve(with_gap) == curve(outcome("plain", ["ab", "cd", "ef", "gh"]))
    assert "gap.jsonl:3 has nothing to predict" in with_gap.of_kind("note")[0]["message"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_checkpoints_by_time_in_the_background_resume_exactly(strategy, on_ranks, tmp_path):
    saving = CheckpointSettings(keep=9, minutes=1e-9, background=True)
    straight = curve(on_ranks(tmp_path, strategy, 2, range(1, 5), checkpoint=saving))
    assert saved_steps(tmp_path) == [1, 2, 3, 4]
    assert curve(on_ranks(tmp_path, strategy, 2, range(3, 5))) == straight[2:]


def test_a_failed_background_save_ends_the_run_and_says_why(tmp_path):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    words = [ZDOCTOR, "train", TINY_GPT, "--cpu", "2", "--output", tmp_path]
    words += ["--set", "checkpoint.background=true"]
    done = subprocess.run(words, preexec_fn=small_files, capture_output=True, text=True)
    assert (done.returncode, "File too large" in done.stdout) == (1, True)
    assert saved_steps(tmp_path) == []


@pytest.mark.parametrize(
    ("saved_as", "strategy"),
    [("ddp", "ddp"), ("fsdp2", "fsdp1"), ("fsdp2", "ddp"), ("zero3", "zero3"), ("zero3", "zero2")],
)
def test_only_rank_0_opens_the_files_of_all_ranks(saved_as, strategy, on_ranks, tmp_path):
    curve(on_ranks(tmp_path, saved_as, 4, range(1, 2)))
    curve(on_ranks(tmp_path, strategy, 4, range(2, 3), callbacks={"own:CountsOpenedFiles": None}))
    first, *others = (int((tmp_path / f"opened-{rank}").read_text()) for rank in range(4))
    # ZeRO-3 has two files for each rank.
    assert first > 0 and max(others) <= (4 if strategy == "zero3" else 2)


@pytest.mark.slow
def test_kills_at_random_moments_lose_no_checkpoint(tmp_path):
    losses, lost = killing.survive(tmp_path, 6, ["ddp", "fsdp2", "zero2"], seed=1)
    job = load_config(TINY_GPT, killing.SETTINGS)
    assert (lost, losses) == (0, pytest.approx(bare_loop(job, len(losses)), abs=1e-4))
