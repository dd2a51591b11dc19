"""Training arguments in each of their forms, and Accelerate's config with its plugins."""

import contextlib

import pytest
from setups import AUTO, accelerate, program, trainer, zero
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
    "no Trainer in sight": {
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
    "flags of a script that is not here": {"run.sh": f"torchrun far.py {FLAGS}"},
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
def test_every_form_of_the_arguments_meets_the_config(check, files):
    assert found(check({**files, "ds.json": FIXED})) == MISMATCH
    assert found(check({"ds.json": AUTO})) == []


def test_without_its_flags_a_script_is_undecided(check):
    report = check({"train.py": FORMS["flags"]["train.py"], "ds.json": FIXED})
    assert (found(report), bool(undecided(report))) == ([], True)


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
def test_the_trainer_fills_and_compares(check, config, arguments, expected):
    assert found(check(trainer({**AUTO, **config}, arguments))) == expected


@pytest.mark.parametrize(("release", "since"), [("4.46.3", None), ("5.0.0", "transformers 5.0")])
def test_a_removed_argument_is_a_fault_only_from_its_release_on(check, release, since):
    report = check(trainer(AUTO, "overwrite_output_dir=True"), target=f"transformers=={release}")
    assert [finding.since for finding in report.findings] == ([since] if since else [])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (accelerate("DEEPSPEED", {"deepspeed_config": {"stage": 3}}), "error unknown-key"),
        (accelerate("MULTI_GPU", {"zero_stage": 3}), "error unknown-key"),
        (accelerate("DeepSpeed"), "error invalid-value"),
        (accelerate("MULTI_GPU", {"mixed_precision": False}), "error invalid-value"),
        (
            accelerate("FSDP", {"fsdp_config": {"fsdp_version": 2}}, flags="--multi_gpu"),
            "warning section-not-in-force",
        ),
        (
            accelerate(
                "DEEPSPEED",
                {"deepspeed_config": {"gradient_accumulation_steps": 2}},
                "gradient_accumulation_steps=4",
            ),
            "error accumulation-loses-to-config",
        ),
        (accelerate("DEEPSPEED", {}, "gradient_accumulation_steps=4"), None),
        (
            accelerate("DEEPSPEED", then="accelerator.clip_grad_norm_(model.parameters(), 0.5)"),
            "warning clipping-call-has-no-effect",
        ),
        (
            accelerate("DEEPSPEED", then="accelerator.clip_grad_norm_(model.parameters(), 1.0)"),
            None,
        ),
        (accelerate("MULTI_GPU", arguments="deepspeed_plugin=__import__('a').plugin()"), None),
        (accelerate("MULTI_GPU", arguments="even_batches=False"), "error removed-key"),
    ],
)
def test_accelerate(check, files, expected):
    assert found(check(files)) == ([expected] if expected else [])


def test_a_plugin_in_the_code_chooses_the_engine(check):
    files = accelerate(
        "MULTI_GPU",
        arguments="deepspeed_plugin=DeepSpeedPlugin(zero_stage=1, offload_param_device='cpu')",
    )
    files["train.py"] = "from accelerate import DeepSpeedPlugin\n" + files["train.py"]
    assert found(check(files)) == ["warning parameter-offload-needs-stage-3"]


def test_the_precision_may_come_from_the_command_line_beside_a_json(check):
    sections = {"mixed_precision": "bf16", "deepspeed_config": {"deepspeed_config_file": "ds.json"}}
    assert found(check({**accelerate("DEEPSPEED", sections), "ds.json": AUTO})) == [
        "error accelerate-fields-beside-json"
    ]
    assert found(check(accelerate("DEEPSPEED", sections, flags="--mixed_precision bf16"))) == []


@pytest.mark.parametrize(
    ("steps", "is_refused"),
    [
        ({"eval_steps": 100, "save_steps": 150}, True),
        ({"eval_steps": 100, "save_steps": 200}, False),
        ({"eval_steps": 300}, True),
        ({"logging_steps": 30, "save_steps": 100}, True),
        ({"eval_steps": 0.1, "save_steps": 0.3}, False),
        ({"eval_steps": 100, "save_steps": 150, "save_strategy": "best"}, False),
    ],
)
def test_the_best_model_needs_saves_that_fall_on_evaluations(check, steps, is_refused):
    from transformers import TrainingArguments

    given = {"eval_strategy": "steps", "load_best_model_at_end": True, **steps}
    with pytest.raises(ValueError, match="multiple") if is_refused else contextlib.nullcontext():
        TrainingArguments(use_cpu=True, **given)
    report = check(trainer(None, f"**{given}"))
    assert found(report) == ["error best-model-needs-matching-saves"] * is_refused


@pytest.mark.parametrize(("release", "engine"), [("5.9.0", "FSDP1"), ("5.10.1", "FSDP2")])
def test_the_trainers_default_fsdp_goes_by_release(check, release, engine):
    files = {"train.py": "import transformers\ntransformers.TrainingArguments('out', fsdp=True)"}
    [job] = check(files, target=f"transformers=={release}", effective=True).effective
    assert job.values["sharding"].value.startswith(engine)
