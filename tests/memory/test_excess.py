"""The rule of `check` for a job whose lower bound is more than its GPU has."""

import subprocess
import sys

import pytest
from estimating import LLAMA_8B, trainer_job
from support import ROOT, found, undecided

RULE = "gpu-memory-exceeded"
LORA = "from peft import LoraConfig, get_peft_model\nmodel = get_peft_model(model, LoraConfig())\n"


def job(arguments="bf16=True", before_training="", config=LLAMA_8B, **more):
    files = trainer_job("model", arguments, **more) | {"model/config.json": config}
    script = files["train.py"].replace("Trainer(model", f"{before_training}Trainer(model")
    return files | {"train.py": script}


def zero(stage, **options):
    config = {"zero_optimization": {"stage": stage, **options}, "bf16": {"enabled": True}}
    config |= {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    arguments = 'bf16=True, deepspeed="ds.json", per_device_train_batch_size=1'
    return job(arguments) | {"ds.json": config}


def test_the_example_is_an_error_that_points_to_estimate(check):
    [finding] = check({}, ROOT / "examples/estimate").findings
    assert (finding.rule, finding.severity, finding.at.line) == (RULE, "error", 3)
    assert "zdoctor estimate" in finding.fix


def test_it_needs_no_torch():
    code = (
        f"import sys, zdoctor; assert zdoctor.check({str(ROOT / 'examples/estimate')!r}).findings"
    )
    code += "; assert not {'torch', 'transformers', 'huggingface_hub'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("files", "gibibytes", "is_reported"),
    [
        (job(), 80, True),
        (zero(1), 40, True),
        (zero(3), 40, False),
        (zero(3), 16, True),
        (zero(3, offload_optimizer={"device": "cpu"}), 16, False),
        (job("bf16=True, per_device_train_batch_size=1", LORA), 40, False),
    ],
)
def test_the_bound_follows_the_engine(files, gibibytes, is_reported, check):
    report = check(files, "job.sh", gpu_memory=gibibytes)
    assert (f"error {RULE}" in found(report)) == is_reported
    assert RULE not in undecided(report)


def test_without_a_gpu_nothing_is_said(check):
    report = check(job(), "job.sh")
    assert RULE not in {*undecided(report), *(each.rule for each in report.findings)}


def test_samples_that_may_be_shorter_make_it_a_warning(check):
    files = job("bf16=True, per_device_train_batch_size=4", LORA, loading="dtype=torch.bfloat16")
    assert f"error {RULE}" in found(check(files, "job.sh", gpu_memory=36))
    files["train.py"] = files["train.py"].replace('padding="max_length"', "truncation=True")
    assert f"warning {RULE}" in found(check(files, "job.sh", gpu_memory=36))


def test_frozen_layers_are_not_charged_for_an_optimizer(check):
    freezes = "for each in model.model.parameters():\n    each.requires_grad = False\n"
    assert f"error {RULE}" not in found(check(job(before_training=freezes), "job.sh", gpu="H100"))


@pytest.mark.parametrize(
    "files",
    [
        job(config=LLAMA_8B | {"model_type": "not-known"}),
        job(loading="num_hidden_layers=2"),
        job(loading='tp_plan="auto"'),
        job(loading="quantization_config=load()"),
    ],
)
def test_what_the_formula_cannot_tell_is_left_undecided(files, check):
    report = check(files, "job.sh", gpu="H100")
    assert f"error {RULE}" not in found(report)
    assert RULE in undecided(report)
