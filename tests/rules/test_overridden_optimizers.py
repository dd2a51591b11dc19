"""Which optimizer, learning rate and accumulation a wrapping framework really leaves in force."""

import pytest
from setups import AUTO, accelerate, plain, trainer, zero
from support import found

OFFLOAD = {"deepspeed_config": {"zero_stage": 2, "offload_optimizer_device": "cpu"}}
SWAPPED = ["error optimizer-swapped-for-adam"]
STEPS = "gradient_accumulation_steps"


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ("bitsandbytes.optim.Lion", []),
        ("bitsandbytes.optim.Lion32bit", []),
        ("functools.partial(bitsandbytes.optim.Lion, optim_bits=8)", SWAPPED),
        ("bitsandbytes.optim.Lion8bit", SWAPPED),
        ("lion_pytorch.Lion", SWAPPED),
    ],
)
def test_offload_keeps_only_the_32_bit_lion_of_bitsandbytes(optimizer, expected, check):
    files = accelerate("DEEPSPEED", OFFLOAD, optimizer=optimizer)
    files["train.py"] = "import bitsandbytes, lion_pytorch\n" + files["train.py"]
    assert found(check(files)) == expected


@pytest.mark.parametrize(("name", "expected"), [("lion_32bit", []), ("lion_8bit", SWAPPED)])
def test_the_trainers_lion_under_offload(name, expected, check):
    config = {**AUTO, **zero(2, offload_optimizer={"device": "cpu"})}
    assert found(check(trainer(config, f"optim='{name}'"))) == expected


@pytest.mark.parametrize(("version", "count"), [("0.17.0", 1), ("0.17.1", 1), ("0.17.2", 0)])
def test_warmup_peaks_at_its_own_default_until_deepspeed_0_17_2(version, count, check):
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}
    report = check(
        plain(config | {"scheduler": {"type": "WarmupLR"}}), target=f"deepspeed=={version}"
    )
    assert found(report) == ["warning warmup-peak-left-to-default"] * count


def disagreements(report):
    return [f.message for f in report.findings if f.rule == "config-disagrees-with-arguments"]


@pytest.mark.parametrize(("in_json", "count"), [(2, 0), (4, 1)])
def test_the_trainer_compares_its_own_config_with_its_own_argument(in_json, count, check):
    files = trainer(AUTO | {STEPS: in_json}, f"{STEPS}=2")
    files["run.sh"] = f"accelerate launch --num_processes 2 --use_deepspeed --{STEPS} 4 train.py"
    messages = disagreements(check(files))
    assert len(messages) == count
    assert all("is 4 in the DeepSpeed config, but" in each for each in messages)


@pytest.mark.parametrize(
    ("section", "flags", "source"),
    [
        (f"{STEPS}: 4", "", "the Accelerate config"),
        ("deepspeed_config_file: ds.json", f"--{STEPS} 4", "the flags of accelerate launch"),
    ],
)
def test_a_value_from_accelerate_is_blamed_on_accelerate(section, flags, source, check):
    files = trainer(None, f"{STEPS}=2") | {
        "run.sh": f"accelerate launch --config_file a.yaml {flags} train.py",
        "a.yaml": f"distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config: {{{section}}}",
        "ds.json": AUTO,
    }
    [message] = disagreements(check(files))
    assert f"is 4 in {source}, but {STEPS} is 2 in TrainingArguments" in message


@pytest.mark.parametrize(
    ("version", "effect"), [("0.17.0", "is silently on"), ("0.17.1", "stays off")]
)
def test_an_unfilled_auto_precision_depends_on_the_version(version, effect, check):
    config = {"fp16": {"enabled": "auto"}, **zero(2)}
    report = check(plain(config, "AdamW(net.parameters())"), target=f"deepspeed=={version}")
    assert [effect in f.message for f in report.findings if f.rule == "auto-not-filled"] == [True]
