"""Healthy jobs pass from start to resume under each engine and precision."""

import shutil

import pytest
from rehearsing import assert_passes_through_resume, statuses
from stacks import are_met
from support import ROOT

import zdoctor

pytestmark = pytest.mark.slow
FP16 = [('"bf16": {"enabled": True}', '"fp16": {"enabled": True}'), ("bfloat16", "float16")]
OFFLOAD = '"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}'
GATHER = '"stage3_gather_16bit_weights_on_model_save": True'
ZERO = {
    "stage 0": [('"stage": 2', '"stage": 0')],
    "stage 1 in fp16": [('"stage": 2', '"stage": 1'), *FP16],
    "stage 3 with offload": [('"stage": 2', f"{OFFLOAD}, {GATHER}")],
}


@pytest.mark.parametrize("name", ZERO)
def test_deepspeed(name, rehearse):
    assert_passes_through_resume(rehearse("deepspeed", *ZERO[name]))


@pytest.mark.requires("deepspeed<0.17")
def test_older_deepspeed_in_fp16_without_zero_and_with_its_activation_checkpointing(rehearse):
    checkpointed = (
        "    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))",
        "    net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))\n"
        "    net[1].forward = lambda x: deepspeed.checkpointing.checkpoint(torch.relu, x)\n"
        "    return net",
    )
    assert_passes_through_resume(rehearse("deepspeed", *ZERO["stage 0"], *FP16, checkpointed))


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])
def test_lightning(strategy, rehearse):
    assert_passes_through_resume(rehearse("lightning", ('"ddp"', f'"{strategy}"')))


@pytest.mark.parametrize(
    "fsdp",
    [
        'True, fsdp_config={"version": 1}',
        'True, fsdp_config={"version": 2}',
        pytest.param('"full_shard auto_wrap"', marks=pytest.mark.requires("transformers<5")),
    ],
)
def test_transformers_under_fsdp(fsdp, rehearse):
    assert_passes_through_resume(rehearse("causal-lm", ("bf16=True", f"bf16=True, fsdp={fsdp}")))


@pytest.mark.older
def test_an_8b_model_with_trl_and_lora_under_zero3_on_two_nodes(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "benchmarks" / "trl-8b", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if are_met(["trl<1"]):
        # There, bf16 is not the default. DeepSpeed also removes LoRA's empty parameter group, after
        # which torch rejects a scheduler that the Trainer has built.
        own = '{**zero3, "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}}'
        script = tmp_path / "train.py"
        script.write_text(script.read_text().replace("=zero3,", f"={own}, bf16=True,"))
    report = zdoctor.rehearse("job.sbatch", memory_gib=5)
    assert_passes_through_resume(report)
    assert (report.world_size, report.real_world_size) == (2, 16)
    assert any("not 32 of width 4096" in each.what for each in report.changes)
    assert any("the tokenizer was made up" in line for line in report.not_checked)
    assert statuses(report)["validation"] == "skipped"
