"""What an estimate reads from a job's files, and how it judges the GPU, the host and the disk."""

import shutil
from types import SimpleNamespace

import pytest
from estimating import GIB, LLAMA_1B, phase, trainer_job

from zdoctor import UsageError
from zdoctor.estimation import session
from zdoctor.estimation.options import Overrides, apply
from zdoctor.memory.bound import lower_bound
from zdoctor.memory.shape import shape_of
from zdoctor.model.launch import Gpu

ONE = "per_device_train_batch_size=1, bf16=True"
ZERO3 = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}


def sbatch(*options):
    lines = "".join(f"#SBATCH {each}\n" for each in options)
    return f"#!/bin/bash\n{lines}torchrun --nproc-per-node 8"


@pytest.mark.older
def test_the_verdict_adds_the_context_and_a_margin_to_the_peak(estimate):
    gpu = estimate().gpu
    assert (gpu.verdict, gpu.capacity_bytes) == ("unknown", None)
    assert sum(gpu.parts.values()) == gpu.allocated_bytes <= gpu.reserved_bytes
    needed = (gpu.allocated_bytes + gpu.context_bytes) / GIB
    verdicts = [estimate(gpu_memory=needed * share).verdict for share in (0.99, 1.01, 1.2)]
    assert verdicts == ["too-big", "tight", "fits"]


def test_assert_ok_passes_only_with_a_gpu_that_is_large_enough(estimate):
    estimate(gpu="H100").assert_ok()
    for keywords, message in (({"gpu": "T4"}, "TOO BIG"), ({}, "No GPU is named")):
        with pytest.raises(AssertionError, match=message):
            estimate(**keywords).assert_ok()


def test_a_card_of_two_sizes_fits_only_if_the_smaller_one_does(estimate):
    assert estimate(gpu="A100").verdict == "fits"
    report = estimate(gpu="V100")
    assert report.verdict == "tight"
    assert "--gpu V100-32GB" in report.reasons[0]


def test_the_gpu_is_the_flag_s_then_the_script_s_then_the_machine_s(estimate, models, monkeypatch):
    monkeypatch.setattr(session, "local_gpu", lambda: Gpu("Local", (GIB << 8,)))
    files = trainer_job(models / "1b", ONE, sbatch("--gres=gpu:h100:8"))
    assert estimate(files, gpu="H200").gpu.name == "H200"
    assert estimate(files).gpu.name == "H100"
    assert estimate(trainer_job(models / "1b", ONE)).gpu.name == "Local"
    with pytest.raises(UsageError, match=r"job\.sh:2:1: the GPU 'ampere' is not known"):
        estimate(trainer_job(models / "1b", ONE, sbatch("--gres=gpu:ampere:8")))


def test_a_sequence_length_that_is_not_known_is_asked_for(estimate, models):
    files = trainer_job(models / "1b", ONE)
    files["train.py"] = files["train.py"].replace(', max_length=2048, padding="max_length"', "")
    with pytest.raises(UsageError, match="pass --sequence-length"):
        estimate(files)
    assert "of 512 tokens" in estimate(files, sequence_length=512).settings[2]


def test_a_model_that_loads_before_its_zero3_config_is_whole_on_every_rank(estimate, models):
    files = trainer_job(models / "8b", f'{ONE}, deepspeed="ds.json"') | {"ds.json": ZERO3}
    sharded = estimate(files)
    lines = files["train.py"].splitlines(keepends=True)
    lines.insert(2, lines.pop(7))
    whole = estimate(files | {"train.py": "".join(lines)})
    assert phase(sharded.gpu, "loading").parts["parameters"] < 3 * GIB
    assert phase(whole.gpu, "loading").parts["parameters"] >= 2 * whole.parameters


@pytest.mark.parametrize(("version", "is_whole"), [("4.51.3", False), ("5.27.1", True)])
def test_transformers_5_leaves_a_quantized_model_on_the_gpu(version, is_whole, estimate, models):
    launch = "accelerate launch --num_processes 8 --use_fsdp --fsdp_cpu_ram_efficient_loading true"
    options = "BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)"
    loading = f"dtype=torch.bfloat16, quantization_config={options}"
    launch += " --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP"
    files = trainer_job(models / "8b", ONE, launch, loading)
    files["train.py"] = f"from transformers import BitsAndBytesConfig\n{files['train.py']}"
    report = estimate(files, lora_rank=8, target=f"transformers=={version}")
    assert (phase(report.gpu, "loading").allocated_bytes > 5.6 * GIB) == is_whole


def test_the_host_is_judged_against_the_memory_that_the_script_asks_for(estimate, models):
    def run(size):
        launch = sbatch("--gres=gpu:h100:8", f"--mem={size}G")
        return estimate(trainer_job(models / "1b", ONE, launch, "dtype=torch.float32"))

    small, large = run(30), run(100)
    assert phase(small.host, "loading").peak_bytes == 8 * 4 * small.parameters
    assert (small.verdict, small.gpu.verdict, large.verdict) == ("too-big", "fits", "fits")
    assert "while the model loads, and the job asks for 30.0 GiB" in small.reasons[1]


def test_the_disk_counts_only_if_the_output_folder_is_here(estimate, models, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=45 * GIB))
    files = trainer_job(models / "1b", f"{ONE}, save_total_limit=3", loading="dtype=torch.float32")
    elsewhere = estimate(files, gpu="H100")
    here = estimate(files | {"out/log.txt": ""}, gpu="H100")
    assert here.checkpoint.kept_bytes == 3 * here.checkpoint.bytes < 45 * GIB
    # The fourth is written before the first is deleted.
    assert (elsewhere.verdict, here.verdict) == ("fits", "too-big")
    [[change]] = (each.changes for each in here.suggestions)
    assert change.what.startswith("set save_total_limit to 2")


def test_evaluation_has_the_trainer_s_own_batch_size(estimate, models):
    arguments = f'{ONE}, eval_strategy="epoch", per_device_eval_batch_size=64'
    assert estimate(trainer_job(models / "1b", arguments)).gpu.peak.name == "evaluation"


@pytest.mark.parametrize(
    ("argument", "word", "direction"),
    [
        ("torch_compile=True", "torch.compile", "too-high"),
        ('optim="galore_adamw"', "galore_adamw", "either"),
        ("label_smoothing_factor=0.1", "loss", "too-low"),
    ],
)
def test_what_is_not_modelled_is_named_with_its_direction(
    argument, word, direction, estimate, models
):
    report = estimate(trainer_job(models / "1b", f"{ONE}, {argument}"), gpu="H100")
    [omission] = report.not_modelled
    assert word in omission.what
    assert omission.direction == direction
    assert ("FITS, apart from" in report.to_text()) == (direction == "too-low")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp32", "optimizer": "sgd"},
        {"precision": "bf16", "optimizer": "adamw-fused", "activation_checkpointing": True},
        {"precision": "bf16-true", "micro_batch": 16},
        {"precision": "bf16", "micro_batch": 16, "lora_rank": 8, "quantization": "4bit"},
        {
            "precision": "bf16",
            "micro_batch": 64,
            "activation_checkpointing": True,
            "fused_loss": True,
        },
    ],
    ids=lambda each: "-".join(map(str, each.values())),
)
def test_the_bound_of_check_is_below_the_estimate(strategy, settings, estimate):
    settings = settings | {"strategy": strategy, "gpus": 8}
    bound = lower_bound(apply(Overrides(**settings), None).job, shape_of(LLAMA_1B), 2, 1024)
    allocated = estimate(**settings).gpu.allocated_bytes
    assert allocated / 10 < sum(bound.values()) <= allocated
