"""Probes that run through the real Lightning and Transformers Trainers."""

from pathlib import Path

import pytest
from probing import failures, files_beside_logs, not_passed, notes
from stacks import are_met
from support import ROOT, write

NEW = pytest.mark.requires("transformers>=5.10")
AUTO_VALUES = dict.fromkeys(
    ("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)


def the_run(report):
    [run] = report["runs"]
    return run["trainer"], run["strategy"], run["precision"]


@pytest.mark.parametrize(
    ("arguments", "strategy", "precision"),
    [
        ("strategy='ddp', precision='16-mixed', gradient_clip_val=0.5", "ddp", "fp16"),
        (
            "strategy=FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type='sharded'), "
            "gradient_clip_val=0.01, gradient_clip_algorithm='value', accumulate_grad_batches=2",
            "fsdp1",
            "fp32",
        ),
        ("strategy='fsdp'", "fsdp1", "fp32"),
        ("strategy='deepspeed_stage_3', precision='bf16-mixed'", "zero3", "bf16"),
    ],
)
@pytest.mark.older
def test_a_valid_lightning_setup_passes(lightning, arguments, strategy, precision):
    report = lightning(arguments)
    assert (not_passed(report), the_run(report)) == ([], ("lightning", strategy, precision))
    assert ("the probe patched out that check" in notes(report)) == (strategy != "ddp")


def test_adam_in_pure_fp16_fails_and_the_report_says_why(lightning):
    report = lightning("strategy='ddp', precision='16-true'")
    assert "loss-falls: the loss is not finite at step 2" in not_passed(report)
    assert "Adam's squared gradients underflow" in notes(report)


def test_lightning_divides_twice_under_deepspeed_and_the_report_says_so(lightning):
    report = lightning("strategy='deepspeed', accumulate_grad_batches=2, gradient_clip_val=1")
    assert not_passed(report) == []
    assert "each divide the loss by accumulate_grad_batches" in notes(report)


@pytest.mark.parametrize(
    ("strategy", "fault", "message"),
    [
        ("ddp", "forgets-schedule", "the schedule or the loss scale was not restored: at step 22"),
        (
            "ddp",
            "forgets-optimizer",
            "diverges from the run that continued past step 20 at step 22",
        ),
        ("deepspeed_stage_2", "truncates-file", "new processes could not resume"),
    ],
)
def test_a_planted_fault_in_lightnings_round_trip(lightning, strategy, fault, message):
    report = lightning(f"strategy={strategy!r}", faults=[fault])
    assert message in failures(report["runs"][0])["checkpoint-round-trip"]["detail"]


@pytest.mark.parametrize(
    ("arguments", "strategy"),
    [
        ("gradient_accumulation_steps=2, optim='sgd', lr_scheduler_type='cosine'", "ddp"),
        pytest.param("max_grad_norm=0.5", "ddp", marks=pytest.mark.requires("transformers<5")),
        pytest.param(
            "fsdp=True, fsdp_config={'state_dict_type': 'SHARDED_STATE_DICT'}", "fsdp2", marks=NEW
        ),
        pytest.param(
            "fsdp=True, fsdp_config={'version': 1, 'cpu_offload': True}", "fsdp1", marks=NEW
        ),
        (
            "gradient_accumulation_steps=2, deepspeed="
            + repr(
                {
                    **AUTO_VALUES,
                    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
                    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
                    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
                }
            ),
            "zero3",
        ),
    ],
)
@pytest.mark.older
def test_a_valid_transformers_setup_passes(transformers, arguments, strategy):
    report = transformers(arguments)
    assert (not_passed(report), the_run(report)) == ([], ("transformers", strategy, "fp32"))
    assert files_beside_logs() == ["train.py"]


@pytest.mark.older
@pytest.mark.parametrize(
    ("version", "sharding", "expected"),
    [
        (1, "fsdp_sharding_strategy: SHARD_GRAD_OP", "FullyShardedDataParallel SHARD_GRAD_OP"),
        (2, "fsdp_reshard_after_forward: false", "FSDP_Model False"),
    ],
)
def test_the_trainer_runs_accelerates_fsdp_options(version, sharding, expected, probe):
    config = f"""
        distributed_type: FSDP
        num_processes: 2
        fsdp_config:
          fsdp_version: {version}
          fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
          fsdp_state_dict_type: SHARDED_STATE_DICT
          {sharding}
    """
    script = """
        import transformers as T
        from accelerate.state import AcceleratorState
        from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

        class Witness(T.TrainerCallback):
            def on_train_end(self, args, state, control, model, **_):
                if plugin := getattr(AcceleratorState(), "fsdp_plugin", None):
                    mode = getattr(model, "sharding_strategy", plugin.reshard_after_forward)
                    kinds = (FSDPModule, FullyShardedDataParallel)
                    print("ran", type(model).__name__, getattr(mode, "name", mode), end=" ")
                    print(plugin.state_dict_type.name, end=" ")
                    print(sum(isinstance(each, kinds) for each in model.modules()) > 1)

        model = T.AutoModelForCausalLM.from_pretrained("a-large-model")
        T.Trainer(model, T.TrainingArguments("out"), callbacks=[Witness()]).train()
    """
    launch = "accelerate launch --config_file fsdp.yaml train.py"
    write(Path(), {"fsdp.yaml": config, "train.py": script, "run.sh": launch})
    _, report = probe("run.sh")
    # These releases really lose the optimizer's state when they resume a sharded checkpoint.
    is_state_lost = are_met(["accelerate<1.13" if version == 2 else "accelerate>=1.7"])
    failed = ["checkpoint-round-trip", "checkpoint-portable"] * is_state_lost
    assert [each.partition(":")[0] for each in not_passed(report)] == failed
    assert the_run(report)[1] == f"fsdp{version}"
    logs = "".join(each.read_text() for each in Path("logs").rglob("*.log"))
    assert f"ran {expected} SHARDED_STATE_DICT True" in logs


@pytest.mark.older
def test_a_trainer_that_drops_a_setting_does_not_pass(probe):
    script = """
        import transformers as T
        arguments = T.TrainingArguments(
            "out", fsdp="shard_grad_op auto_wrap", fsdp_config={"version": 1}
        )
        T.Trainer(T.AutoModel.from_pretrained("a-large-model"), arguments).train()
    """
    write(Path(), {"train.py": script})
    code, report = probe("train.py", faults=["drops-sharding-strategy"])
    [run] = report["runs"]
    assert "pass" not in {check["status"] for check in run["checks"]}
    assert "sharding_strategy=FULL_SHARD instead of SHARD_GRAD_OP" in run["checks"][0]["detail"]
    assert code != 0


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp1"])
@pytest.mark.older
def test_a_setup_with_lora_is_probed_with_lora(probe, strategy, tmp_path):
    text = """
        import peft, transformers as T
        model = T.AutoModelForCausalLM.from_pretrained("a-large-model")
        model = peft.get_peft_model(model, peft.LoraConfig(r=16))
        T.Trainer(model, T.TrainingArguments("out")).train()
    """
    write(tmp_path, {"train.py": text})
    report = probe("train.py", "--strategy", strategy)[1]
    if strategy == "zero3" and are_met(["transformers<5"]):
        # An adapter leaves the group without weight decay empty, and DeepSpeed drops that group.
        assert "zip() argument 2 is longer" in not_passed(report)[0]
        return
    assert "a LoRA adapter of rank 16" in notes(report)
    loses_adapter = strategy == "fsdp1" and are_met(["peft>=0.22"])
    failed = ["checkpoint-round-trip", "checkpoint-portable"] * loses_adapter
    assert [each.partition(":")[0] for each in not_passed(report)] == failed
    assert ("with an untrained adapter" in notes(report)) == loses_adapter


def test_a_trainer_config_with_lora_is_probed_with_lora(probe):
    report = probe(str(ROOT / "examples/chat/smollm2.yaml"), "--strategy", "fsdp1,zero3")[1]
    assert (not_passed(report), "loads the saved adapter with PEFT" in notes(report)) == ([], True)
