"""Hugging Face training arguments: in Python, as flags and in recipes."""

import contextlib

import pytest
from setups import AUTO, program, trainer, zero
from support import found, undecided

FIXED = {**AUTO, "gradient_clipping": 1.0}
MISMATCH = ["error config-disagrees-with-arguments"]
RECIPE = "output_dir: out\nlearning_rate: 2.0e-5\ndeepspeed: ds.json\nmax_grad_norm: 0.5\n"
FLAGS = "--output_dir out --deepspeed ds.json --num_train_epochs 1 --max-grad-norm=0.5"
TRAIN = "Trainer(args=args).train()"
FORMS = {
    "keywords": {
        "train.py": program(
            "args = TrainingArguments(deepspeed='ds.json', max_grad_norm=0.5)", TRAIN
        )
    },
    "no Trainer": {
        "train.py": program("TrainingArguments(deepspeed='ds.json', max_grad_norm=0.5)")
    },
    "a subclass's default": {
        "train.py": program(
            """
            import dataclasses
            @dataclasses.dataclass
            class Mine(TrainingArguments):
                max_grad_norm: float = dataclasses.field(default=0.5)
            (args,) = HfArgumentParser(Mine).parse_args_into_dataclasses()
            """,
            TRAIN,
        ),
        "run.sh": "deepspeed train.py --deepspeed ds.json",
    },
    "flags": {
        "train.py": program(
            "(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()", TRAIN
        ),
        "run.sh": f"torchrun train.py {FLAGS}",
    },
    "flags of a missing script": {"run.sh": f"torchrun far.py {FLAGS}"},
    "TRL": {
        "train.py": "import trl\n(args,) = "
        "trl.TrlParser(trl.SFTConfig).parse_args_and_config()\ntrl.SFTTrainer('gpt2', "
        "args).train()",
        "recipe.yaml": RECIPE.replace("0.5", "1.0"),
        "run.sh": "torchrun train.py --config recipe.yaml --max_grad_norm 0.5",
    },
    "a recipe alone": {"recipe.yaml": RECIPE},
    "LLaMA-Factory": {
        "recipe.yaml": RECIPE.replace("0.5", "1.0"),
        "run.sh": "llamafactory-cli train recipe.yaml max_grad_norm=0.5",
    },
    "Axolotl": {
        "recipe.yaml": RECIPE + "base_model: gpt2\nbf16: auto\nwarmup_ratio: 0.1",
        "run.sh": "accelerate launch -m axolotl.cli.train recipe.yaml",
    },
    "through Accelerate's file": {
        "train.py": program("args = TrainingArguments(max_grad_norm=0.5)", TRAIN),
        "a.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}",
        "run.sh": "accelerate launch --config_file a.yaml train.py",
    },
}


@pytest.mark.parametrize("files", FORMS.values(), ids=FORMS)
def test_every_form_of_the_arguments_is_compared_with_the_deepspeed_config(check, files):
    assert found(check({**files, "ds.json": FIXED})) == MISMATCH
    assert found(check({"ds.json": AUTO})) == []


def test_without_its_flags_a_script_is_undecided(check):
    report = check({"train.py": FORMS["flags"]["train.py"], "ds.json": FIXED})
    assert (found(report), bool(undecided(report))) == ([], True)


@pytest.mark.parametrize(
    ("recipe", "key"), [(RECIPE, "optim"), (RECIPE + "base_model: gpt2\n", "optimizer")]
)
def test_an_unknown_default_names_the_key_that_decides_it(check, recipe, key):
    def optimizer(text):
        [job] = check({"recipe.yaml": text, "ds.json": AUTO}, effective=True).effective
        return job.values["optimizer"]

    assert optimizer(recipe).needs.endswith(f": set {key} explicitly")
    assert "adafactor" in optimizer(f"{recipe}{key}: adafactor").value


@pytest.mark.parametrize(
    ("config", "arguments", "expected"),
    [
        ({"bf16": {"enabled": True}}, "", MISMATCH),
        ({"bf16": {"enabled": True}}, "bf16=True", []),
        ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}, "bf16=True", []),
        (
            {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.95]}}},
            "",
            MISMATCH,
        ),
        (
            {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.95]}}},
            "adam_beta2=0.95",
            [],
        ),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}},
            "warmup_steps=5",
            MISMATCH,
        ),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}},
            "warmup_steps=0.1",
            [],
        ),
        (zero(2, allgather_bucket_size="auto"), "", ["error auto-not-filled"]),
        ({}, "fp16=True, bf16=True", ["error fp16-with-bf16"]),
        ({}, "max_grad_nrom=1", ["error unknown-key"]),
    ],
)
def test_the_trainer_fills_in_auto_values_and_compares_the_others(
    check, config, arguments, expected
):
    assert found(check(trainer({**AUTO, **config}, arguments))) == expected


@pytest.mark.parametrize(("version", "since"), [("4.46.3", None), ("5.0.0", "transformers 5.0")])
def test_a_removed_argument_is_reported_only_from_the_version_that_removed_it(
    check, version, since
):
    report = check(trainer(AUTO, "overwrite_output_dir=True"), target=f"transformers=={version}")
    assert [finding.since for finding in report.findings] == ([since] if since else [])


@pytest.mark.parametrize(
    ("steps", "is_rejected"),
    [
        ({"eval_steps": 100, "save_steps": 150}, True),
        ({"eval_steps": 100, "save_steps": 200}, False),
        ({"eval_steps": 300}, True),
        ({"logging_steps": 30, "save_steps": 100}, True),
        ({"eval_steps": 0.1, "save_steps": 0.3}, False),
        ({"eval_steps": 100, "save_steps": 150, "save_strategy": "best"}, False),
    ],
)
def test_the_best_model_needs_saves_that_fall_on_evaluations(check, steps, is_rejected):
    from transformers import TrainingArguments

    given = {"eval_strategy": "steps", "load_best_model_at_end": True, **steps}
    with pytest.raises(ValueError, match="multiple") if is_rejected else contextlib.nullcontext():
        TrainingArguments(use_cpu=True, **given)
    report = check(trainer(None, f"**{given}"), select=["best-model-needs-matching-saves"])
    assert found(report) == ["error best-model-needs-matching-saves"] * is_rejected


@pytest.mark.parametrize(("version", "engine"), [("5.9.0", "FSDP1"), ("5.10.1", "FSDP2")])
def test_the_default_fsdp_depends_on_the_transformers_version(check, version, engine):
    files = {"train.py": "import transformers\ntransformers.TrainingArguments('out', fsdp=True)"}
    [job] = check(files, target=f"transformers=={version}", effective=True).effective
    assert job.values["sharding"].value.startswith(engine)
