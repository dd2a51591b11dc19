"""Config format 2: its defaults, its plan, and the data that it reads through `datasets`."""

import gzip
import json
import lzma
import subprocess
import sys
from dataclasses import replace

import datasets
import pytest
import torch
from chats import CHATS, chat, chat_job, write_lines
from support import run, write
from training import config_from, curve, train_along

import zdoctor
from zdoctor.instrument.world import World
from zdoctor.train.data import LoaderFactory
from zdoctor.train.user_code import UserCode

TEXTS = ["007", "NA", 'a "b", c\nd', "1.50"]


def samples(job, tmp_path):
    """Return the text of each sample of the first batch, for a model that reads bytes."""
    world = World(0, 1, torch.device("cpu"))
    loader = LoaderFactory(job, UserCode(), world, tmp_path / "tokens").training()
    rows = [row for each in loader.local_batch(1).batches for row in each.batch["input_ids"]]
    return sorted(bytes(row.tolist()).rstrip(b"\0").decode() for row in rows)


def byte_job(path, format=2, **data):
    return config_from(
        zdoctor=format, data={"path": str(path), "epochs": 1, "global_batch": 4, **data}
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"zdoctor": 1}, (3e-3, 32, 30, 0, 3, 0)),
        ({"zdoctor": 2}, (2e-5, 0, 0, 1, 0.03, 30)),
        ({"zdoctor": 2, "steps": 9, "checkpoint": {"every": 0}}, (2e-5, 0, 9, 0, 0.03, 0)),
        ({"zdoctor": 2, "model": {"pretrained": "a", "lora": {}}}, (2e-4, 0, 0, 1, 0.03, 30)),
    ],
)
def test_the_defaults_for_a_pretrained_model(keys, expected):
    job = config_from(**{"model": {"pretrained": "a"}, **keys})
    found = job.optimizer.lr, job.model.context, job.steps, job.data.epochs
    assert (*found, job.optimizer.warmup_steps, job.checkpoint.minutes) == expected


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, (9, 56, 1)),
        ({"steps": 5}, (5, 56, 1)),
        ({"steps": 50, "optimizer": {"warmup_steps": 0.5}}, (9, 56, 5)),
        ({"steps": 100, "data": {"epochs": 0}, "optimizer": {"warmup_steps": 0.07}}, (100, 56, 7)),
        ({"data": {"global_batch": 5, "epochs": 1}}, (3, 56, 1)),
    ],
)
def test_the_length_comes_from_the_data(
    sections, expected, on_ranks, chat_model, chat_file, tmp_path
):
    job, _ = on_ranks.plan(tmp_path, chat_job(chat_model, chat_file, **sections), 1)
    assert (job.steps, job.model.context, job.optimizer.warmup_steps) == expected


def test_the_plan_counts_what_is_cut_and_left_out(on_ranks, chat_model, tmp_path):
    records = [chat("a", "b"), chat("a", "b" * 200), chat("a" * 200, "b"), chat("a"), {"text": ""}]
    job = chat_job(chat_model, write_lines(tmp_path / "a.jsonl", records))
    assert on_ranks.plan(tmp_path, job)[1][:3] == [
        "Data: 2 samples with 102 tokens.",
        "Context: 96 tokens; 1 sample is cut, and 3 with nothing to predict are left out.",
        "Steps: 2 of 4 samples, which is 3 epochs and about 306 tokens.",
    ]


def test_a_datasets_length_sets_the_steps_and_an_unknown_one_is_refused(on_ranks, tmp_path):
    def plan(factory):
        job = config_from(zdoctor=2, model={"factory": "own:Regressor"}, data={"factory": factory})
        return on_ranks.plan(tmp_path, job)[0]

    assert plan("own:points").steps == 3
    with pytest.raises(zdoctor.UsageError, match="length is not known; set steps"):
        plan("own:shuffled_points")


def test_deepspeeds_scheduler_gets_the_derived_length(on_ranks, chat_model, chat_file, tmp_path):
    deepspeed = {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}}
    job = chat_job(chat_model, chat_file, strategy="zero1", deepspeed=deepspeed)
    write(tmp_path, {"a.yaml": {"zdoctor": 2, "data": {"epochs": 1}, "deepspeed": deepspeed}})
    assert zdoctor.check(tmp_path / "a.yaml", gpus=2).findings == []
    outcome = on_ranks(tmp_path, "zero1", 2, range(1, 10), on_ranks.plan(tmp_path, job)[0])
    assert outcome.of_kind("step")[-1]["lr"] == pytest.approx(1e-2 * 2 / 7)


@pytest.mark.parametrize(
    "name",
    [
        "a.jsonl",
        "a.json",
        "a[1].csv",
        "a.tsv",
        "a.parquet",
        "a.jsonl.gz",
        "a.csv.xz",
        "saved",
        "folder",
    ],
)
@pytest.mark.older
def test_every_format_gives_the_same_samples(name, tmp_path):
    table, path = datasets.Dataset.from_dict({"text": TEXTS}), tmp_path / name
    lines = "".join(json.dumps({"text": text}) + "\r\n\n" for text in TEXTS)
    frame = table.to_pandas()
    {
        "a.jsonl": lambda: path.write_text(lines, "utf-8-sig"),
        "a.json": lambda: path.write_text(json.dumps(table.to_list(), indent=1)),
        "a[1].csv": lambda: frame.to_csv(path, index=False),
        "a.tsv": lambda: frame.to_csv(path, sep="\t", index=False),
        "a.parquet": lambda: table.to_parquet(path),
        "a.jsonl.gz": lambda: path.write_bytes(gzip.compress(lines.encode())),
        "a.csv.xz": lambda: path.write_bytes(lzma.compress(frame.to_csv(index=False).encode())),
        "saved": lambda: table.save_to_disk(path),
        "folder": lambda: table.to_parquet(path / "train-00000.parquet"),
    }[name]()
    assert samples(byte_job(path), tmp_path) == sorted(f"{text}\n" for text in TEXTS)


@pytest.mark.parametrize("name", ["a.txt.gz", "a.gz", "unnamed", "a.parquet"])
def test_the_built_in_gpt_never_reads_compressed_bytes(name, tmp_path):
    (path := tmp_path / name).write_bytes(gzip.compress(b"hello world\n"))
    if name.endswith("parquet"):
        datasets.Dataset.from_dict({"text": ["hello world"]}).to_parquet(path)
    assert samples(byte_job(path, format=1), tmp_path) == ["hello world\n"]


def test_running_text_is_split_into_windows_that_overlap_by_a_token(tmp_path):
    (path := tmp_path / "a.txt").write_text("abcde\nfgh\n")
    job = byte_job(path)
    job = replace(job, model=replace(job.model, context=4))
    assert samples(job, tmp_path) == ["abcde", "e\nfgh", "h\n"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b}\n', r"a.jsonl:3: this line is not a JSON"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n{"body": "b"}'), r'gz:2: .* keys are "body"'),
        ("a.jsonl", b'{"text": 3}', r'a.jsonl:1: "text" must be text'),
        ("a.jsonl", b'{"text": "\\ud800"}', r"a.jsonl:1: .* surrogate"),
        ("a.jsonl", b'{"text": "\xff"}', r"a.jsonl, which cannot be read: 'utf-8'"),
        ("a.jsonl", b"", r"a.jsonl, which cannot be read: it is empty"),
        ("a.csv", b"body\nb\n", r'a.csv, row 1: .* keys are "body"'),
        ("a.csv", b"text\nhello, world\n", r"more fields than its header"),
        ("a.parquet", b"PAR1 and no more", r"a.parquet, which cannot be read"),
        ("a.txt.gz", gzip.compress(b"hello\n" * 9999)[:-9], r"a.txt.gz, which cannot be read"),
    ],
    ids=range(10),
)
def test_bad_data_is_named_before_the_first_step(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(zdoctor.UsageError, match=words):
        samples(byte_job(tmp_path / name), tmp_path)


def test_a_folders_other_split_is_the_validation_data(on_ranks, chat_model, tmp_path):
    (folder := tmp_path / "chats").mkdir()
    write_lines(folder / "train.jsonl", CHATS[:8])
    write_lines(folder / "test.jsonl", CHATS[8:])
    job, _ = on_ranks.plan(tmp_path, chat_job(chat_model, folder, validation={"split": "test"}))
    curve(on_ranks(tmp_path, "ddp", 2, range(1, 2), job))
    outcome = on_ranks.task(
        "evaluate", "ddp", 2, job, checkpoint=tmp_path / "checkpoints/step-00000001"
    )
    assert (job.steps, outcome.of_kind("score")[0]["samples"]) == (6, 4)
    with pytest.raises(zdoctor.UsageError, match="has no split dev, only train, test"):
        on_ranks.plan(tmp_path, chat_job(chat_model, folder, validation={"split": "dev"}))


def test_a_name_that_is_no_file_is_asked_of_the_hub(tmp_path, monkeypatch):
    table = datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS}))
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("an/owner", "en"): table}[name])
    assert len(samples(byte_job("an/owner", subset="en"), tmp_path)) == 4


def test_loader_workers_resume_exactly_even_with_random_samples(on_ranks, tmp_path):
    def losses(name, route, steps, workers):
        data = {
            "factory": "own:NoisyPoints",
            "global_batch": 8,
            "micro_batch": 2,
            "workers": workers,
        }
        job = config_from(model={"factory": "own:Regressor", "loss": "own:error"}, data=data)
        return train_along(on_ranks, tmp_path / name, route, job, steps)

    assert losses("a", "ddp:2 ddp:2 ddp:2", 2, workers=1) == losses("b", "ddp:2", 6, workers=3)


def test_loader_workers_do_not_change_the_curve(on_ranks, chat_model, chat_file, tmp_path):
    job, _ = on_ranks.plan(tmp_path / "a", chat_job(chat_model, chat_file))
    plain = curve(on_ranks(tmp_path / "a", "ddp", 2, range(1, 8), job))
    job = replace(job, data=replace(job.data, workers=2))
    route = "ddp:2 fsdp1:2 fsdp2:2 zero0:2 zero1:2 zero2:2 zero3:1"
    assert train_along(on_ranks, tmp_path / "b", route, job, 1) == pytest.approx(plain, abs=1e-5)


def test_format_1_reads_chats_and_warns_of_its_defaults(chat_model, chat_file, tmp_path):
    keys = {"zdoctor": 1, "model": {"pretrained": str(chat_model)}, "data": {"path": chat_file}}
    write(tmp_path, {"a.yaml": keys})
    done = run("train", "a.yaml", "--cpu", 1, "--set", "steps=2", cwd=tmp_path)
    warned = [line.split()[1] for line in done.stderr.splitlines() if line.startswith("Warning")]
    assert (done.returncode, warned) == (0, ["optimizer.lr", "model.context"])
    assert "4 samples are cut" in done.stderr


@pytest.mark.slow
def test_under_torchrun_every_rank_follows_the_plan_of_rank_0(chat_model, chat_file, tmp_path):
    model, data = (
        {"pretrained": str(chat_model), "lora": {}},
        {"path": chat_file, "global_batch": 4},
    )
    write(tmp_path, {"a.yaml": {"zdoctor": 2, "strategy": "fsdp2", "model": model, "data": data}})
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, "-m", "zdoctor", "train", "a.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (done.returncode, "at step 3 of 3" in done.stdout) == (0, True), done.stderr
    done = run("evaluate", "runs/a", "--data", chat_file, "--cpu", 1, cwd=tmp_path)
    assert "over 12 samples" in done.stdout, done.stderr
