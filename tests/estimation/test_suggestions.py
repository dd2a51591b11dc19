"""The changes that an estimate suggests, checked by making them."""

import re

import pytest
from estimating import trainer_job
from support import script

from zdoctor.cli.main import main

ZERO1 = {"zero_optimization": {"stage": 1}, "bf16": {"enabled": True}}
ZERO1 |= {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
ARGUMENTS = """bf16=True, deepspeed="ds.json", gradient_checkpointing=False,
    per_device_train_batch_size={},
    gradient_accumulation_steps=2,"""


def made(files, suggestion):
    """Return the files with each "set KEY to VALUE" carried out, on the line that it names."""
    files = dict(files)
    for what, at in suggestion.changes:
        key, value = re.fullmatch(r"set (?:\w+\.)?(\w+) to (\w+)", what).groups()
        with open(at.path) as file:
            lines = file.read().split("\n")
        pattern = rf'({key}"?[=:] ?)\w+'
        lines[at.line - 1], count = re.subn(pattern, rf"\g<1>{value.title()}", lines[at.line - 1])
        assert count == 1
        files[at.path] = "\n".join(lines)
        with open(at.path, "w") as file:
            file.write(files[at.path])
    return files


@pytest.mark.parametrize(
    ("batch", "gibibytes", "keys"),
    [
        (32, 40, ["per_device_train_batch_size", "gradient_accumulation_steps"]),
        (1, 9, ["gradient_checkpointing", "zero_optimization.stage"]),
    ],
)
def test_the_first_suggestion_fits_once_it_is_made(batch, gibibytes, keys, estimate, models):
    files = trainer_job(models / "1b", ARGUMENTS.format(batch)) | {"ds.json": ZERO1}
    report = estimate(files, gpu_memory=gibibytes, suggest=True)
    first = report.suggestions[0]
    assert [change.what.split()[1] for change in first.changes] == keys
    after = estimate(made(files, first), gpu_memory=gibibytes)
    assert (after.verdict, after.gpu.allocated_bytes) == ("fits", first.allocated_bytes)


def test_every_suggestion_keeps_the_global_batch_and_its_flags_fit(models, estimate, capsys):
    job = f"--model {models}/1b --sequence-length 2048 --gpus 2 --micro-batch 16 --gpu-memory 24"
    job += " --precision bf16 --optimizer adamw-fused"
    keywords = {"sequence_length": 2048, "gpus": 2, "micro_batch": 16, "gpu_memory": 24}
    report = estimate(**keywords, precision="bf16", optimizer="adamw-fused")
    assert len(report.suggestions) > 1
    for each in report.suggestions:
        assert main(["estimate", *job.split(), *" ".join(each.flags).split()]) == 0
        text = " ".join(capsys.readouterr().out.split())
        assert "FITS" in text
        sizes = re.search(r"on (\d+) GPUs.*?of (\d+) samples? of 2048 tokens(?:, (\d+))?", text)
        gpus, batch, steps = (int(size or 1) for size in sizes.groups())
        assert gpus * batch * steps == 32


def test_a_lightning_job_is_advised_in_lightning_s_words(estimate, models):
    code = script(f"""
        from transformers import AutoModelForCausalLM
        net = Net()
        net.model = AutoModelForCausalLM.from_pretrained("{models}/8b", dtype=torch.float32)
        L.Trainer(devices=8, strategy="ddp", precision="bf16-mixed").fit(net)
    """)
    report = estimate(
        {"train.py": code, "job.sh": "python train.py"}, sequence_length=512, gpu="H100"
    )
    [change] = report.suggestions[0].changes
    assert change.what.startswith("set strategy to FSDPStrategy(")
    assert "L.Trainer" in code.split("\n")[change.at.line - 1]


def test_a_tight_job_gets_suggestions_only_if_they_are_asked_for(estimate):
    size = (estimate().gpu.allocated_bytes >> 30) + 2
    assert (estimate(gpu_memory=size).verdict, estimate(gpu_memory=size).suggestions) == (
        "tight",
        [],
    )
    assert estimate(gpu_memory=size, suggest=True).suggestions
    assert estimate(gpu="H100", suggest=True).reasons[-1] == "Nothing needs to change."


def test_it_says_so_if_nothing_fits(estimate):
    report = estimate(gpu_memory=1)
    assert report.suggestions == []
    assert report.reasons[-1].startswith("No change of the batch")
