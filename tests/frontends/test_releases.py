"""Arguments, flags, config keys and imports are checked against the job's releases."""

import re

import pytest
from support import found

from zdoctor.facts import history
from zdoctor.model.errors import UsageError

RUN = "torchrun --nproc_per_node 2 train.py"
IMPORTS = """\
import dataclasses, inspect, accelerate, deepspeed, peft, transformers, trl
import lightning as L
from packaging import version
"""
JOB = "\ntransformers.Trainer(model=None, args=transformers.TrainingArguments('o')).train()\n"
PARSED = """\
import transformers
parser = transformers.HfArgumentParser(transformers.TrainingArguments)
{}
args, *_ = parser.parse_args_into_dataclasses({})
transformers.Trainer(model=None, args=args).train()
"""
TRL_PARSED = """\
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser
args, model = TrlParser((SFTConfig, ModelConfig)).parse_args_and_config()
SFTTrainer(model.model_name_or_path, args, train_dataset=load()).train()
"""
UNKNOWN, REMOVED = ["error unknown-key"], ["error removed-key"]


def on_keys(report):
    return [each for each in found(report) if each.endswith(("-key", "-import", "-new", "-value"))]


@pytest.mark.parametrize(
    ("code", "target", "expected"),
    [
        ("transformers.TrainingArguments(evaluation_strategy='no')", "transformers==4.50.3", []),
        (
            "transformers.TrainingArguments(evaluation_strategy='no')",
            "transformers==4.51.3",
            REMOVED,
        ),
        ("transformers.TrainingArguments(eval_strategy='no')", "transformers==4.36", UNKNOWN),
        ("transformers.TrainingArguments(eval_strategy='no')", "transformers==4.41", []),
        ("transformers.Seq2SeqTrainingArguments(predict_with_generate=True)", "peft==0.9", []),
        ("transformers.TrainingArguments(predict_with_generate=True)", "peft==0.9", UNKNOWN),
        # A decorator keeps the deprecated name working.
        ("transformers.Trainer(tokenizer=t)", "transformers==4.57.1", []),
        ("transformers.Seq2SeqTrainer(tokenizer=t)", "transformers==5.0", REMOVED),
        ("transformers.Trainer(processing_class=t)", "transformers==4.45.2", UNKNOWN),
        ("transformers.BitsAndBytesConfig(load_in_4bits=True)", "peft==0.9", UNKNOWN),
        ("transformers.TrainingArguments(optim='adamw_hf')", "transformers==4.49", []),
        ("transformers.TrainingArguments(optim='adamw_hf')", "transformers==4.57.1", REMOVED),
        ("transformers.TrainingArguments(save_strategy='best')", "transformers==4.40", UNKNOWN),
        ("trl.SFTConfig(optim='adamw')", "trl==1.20", ["error invalid-value"]),
        ("trl.SFTConfig(max_seq_length=8)", "trl==0.19.1", []),
        ("trl.SFTConfig(max_seq_length=8)", "trl==0.20", REMOVED),
        ("trl.SFTConfig(max_length=8)", "trl==0.15.2", UNKNOWN),
        ("trl.SFTConfig(warmup_ratio=0.1)", "transformers==5.27.1", REMOVED),
        ("trl.SFTConfig(warmup_ratio=0.1)", "transformers==4.57.1", []),
        ("trl.GRPOConfig(num_generation=4)", "trl==1.20", UNKNOWN),
        ("trl.PPOConfig(mini_batch_size=1)", "trl==0.8.6", []),
        ("trl.DPOTrainer(m, beta=0.1)", "trl==0.8.6", []),
        ("trl.DPOTrainer(m, beta=0.1)", "trl==1.20", REMOVED),
        ("peft.LoraConfig(use_dora=True)", "peft==0.8.2", UNKNOWN),
        ("peft.LoraConfig(use_dora=True)", "peft==0.9", []),
        ("peft.IA3Config(rank=8)", "peft==0.22", UNKNOWN),
        ("accelerate.Accelerator(dispatch_batches=True)", "accelerate==0.34.2", []),
        ("accelerate.Accelerator(dispatch_batches=True)", "accelerate==1.0", REMOVED),
        ("accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)", "accelerate==1.5", UNKNOWN),
        ("L.Fabric(device=2)", "lightning==2.4", UNKNOWN),
        ("L.Trainer().fit(m, weights_only=False)", "lightning==2.4", UNKNOWN),
        ("L.pytorch.strategies.DDPStrategy(find_unused_parameters=True)", "lightning==2.4", []),
        ("L.pytorch.strategies.DDPStrategy(find_unused_parameter=True)", "peft==0.9", UNKNOWN),
        ("L.Fabric(precision='bf16-mixed')", "lightning==1.9.5", ["error invalid-value"]),
        ("L.Fabric(strategy='fsdp_cpu_offload')", "lightning==1.9.5", UNKNOWN),
        ("L.Trainer.add_argparse_args(parser)", "lightning==1.9.5", []),
        ("L.Trainer.add_argparse_args(parser)", "lightning==2.0", ["error removed-import"]),
        ("L.Trainer().tune(m)", "lightning==2.4", ["error removed-import"]),
        ("from transformers import AdamW", "transformers==4.49", []),
        ("from transformers import AdamW", "transformers==4.50", ["error removed-import"]),
        (
            "import transformers.models.qwen3.modeling_qwen3",
            "transformers==4.50",
            ["error import-too-new"],
        ),
        ("from transformers import Qwen3ForCausalLM", "transformers==4.57.1", []),
        ("from trl import GRPOTrainer", "trl==0.13", ["error import-too-new"]),
        ("from trl import DataCollatorForCompletionOnlyLM", "trl==0.20", ["error removed-import"]),
        (
            "from pytorch_lightning.lite import LightningLite",
            "lightning==2.0",
            ["error removed-import"],
        ),
        (
            "try:\n from transformers import deepspeed\nexcept ImportError:\n pass\ndeepspeed.x",
            "peft==0.9",
            [],
        ),
    ],
)
def test_code_is_checked_against_the_release(check, code, target, expected):
    assert on_keys(check({"train.py": IMPORTS + code + JOB}, target=target)) == expected


def test_every_argument_of_a_release_passes_on_it(check):
    for release in ("4.36.0", "4.57.1"):
        names = history.arguments("transformers.TrainingArguments", release)
        assert {"warmup_ratio", "jit_mode_eval", "ray_scope"} <= names.keys()
        code = f"transformers.TrainingArguments({', '.join(f'{name}=x' for name in names)})"
        assert on_keys(check({"train.py": IMPORTS + code}, target=f"transformers=={release}")) == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (
            "@dataclasses.dataclass\nclass A(trl.SFTConfig):\n own: int = 1\nA(own=2, seed=1)",
            [],
        ),
        ("@dataclasses.dataclass\nclass A(trl.SFTConfig):\n own: int = 1\nA(owned=2)", UNKNOWN),
        (
            "class T(trl.SFTTrainer):\n def __init__(self, own, **rest):\n"
            "  super().__init__(**rest)\nT(own=1, tokenizer=t)",
            REMOVED,
        ),
        (
            "class T(transformers.Trainer):\n def __init__(self, tokenizer, **rest):\n"
            "  super().__init__(processing_class=tokenizer, **rest)\nT(tokenizer=t)",
            [],
        ),
        (
            "if version.parse(transformers.__version__) < version.parse('4.46'):\n"
            " transformers.Trainer(tokenizer=t)",
            [],
        ),
        (
            "if 'tokenizer' in inspect.signature(trl.SFTTrainer).parameters:\n"
            " trl.SFTTrainer(m, tokenizer=t)",
            [],
        ),
        ("try:\n transformers.Trainer(tokenizer=t)\nexcept TypeError:\n pass", []),
        ("try:\n transformers.Trainer(tokenizer=t)\nexcept OSError:\n pass", REMOVED),
    ],
)
def test_subclasses_and_code_that_adapts_to_the_version(check, code, expected):
    assert on_keys(check({"train.py": IMPORTS + code + JOB})) == expected


def test_the_advice_names_what_the_release_has(check):
    code = "trl.SFTTrainer(m, max_seq_length=8)\nfrom trl import CPOConfig"
    fixes = [f.fix for f in check({"train.py": IMPORTS + code}).findings if "removed" in f.rule]
    assert fixes == ["pass max_length to SFTConfig.", "import it from trl.experimental.cpo."]
    code = "transformers.TrainingArguments(eval_strategy='no')"
    [finding] = check({"train.py": IMPORTS + code}, target="transformers==4.36").findings
    assert finding.fix == "use evaluation_strategy, or upgrade to transformers 4.41 or later."
    assert finding.since is None


@pytest.mark.parametrize(
    ("files", "target"),
    [
        (
            {"train.py": IMPORTS + "transformers.TrainingArguments(learning_rates=1)"},
            "transformers",
        ),
        ({"train.py": IMPORTS + "trl.SFTConfig(packings=1)" + JOB}, "trl"),
        ({"ds.json": {"zero_optimization": {"stage": 2, "overlap_comms": True}}}, "deepspeed"),
        ({"a.yaml": "distributed_type: MULTI_GPU\nnum_processess: 2"}, "accelerate"),
    ],
)
def test_an_unknown_key_is_no_error_on_a_version_newer_than_the_data(check, files, target):
    assert on_keys(check(files)) == UNKNOWN
    assert on_keys(check(files, target=f"{target}==99")) == ["warning unknown-key"]


@pytest.mark.parametrize(
    ("config", "target", "expected"),
    [
        ({"zero_optimization": {"stage": 3, "leaf_module": {}}}, "0.17.6", UNKNOWN),
        ({"zero_optimization": {"stage": 3, "leaf_module": {}}}, "0.18.0", []),
        ({"zero_optimization": {}, "torch_autocast": {}}, "0.16.9", ["warning unknown-key"]),
        ({"zero_optimization": {}, "aio": {"thread_count": 1}}, "0.16.3", []),
        ({"zero_optimization": {}, "aio": {"thread_count": 1}}, "0.16.4", ["warning removed-key"]),
        # The fp16 section became strict in a patch release.
        ({"zero_optimization": {}, "fp16": {"opt_level": "O2"}}, "0.17.0", ["warning unknown-key"]),
        ({"zero_optimization": {}, "fp16": {"opt_level": "O2"}}, "0.17.1", UNKNOWN),
    ],
)
def test_a_deepspeed_config_is_checked_against_the_release(check, config, target, expected):
    assert on_keys(check({"ds.json": config}, target=f"deepspeed=={target}")) == expected


def test_a_copied_section_is_one_finding_with_a_date(check):
    config = {"zero_optimization": {}, "bf16": {"enabled": True, "loss_scale": 0, "hysteresis": 2}}
    [finding] = [each for each in check({"ds.json": config}).findings if each.severity != "note"]
    assert finding.message.startswith("DeepSpeed does not know loss_scale or hysteresis in bf16.")
    assert (finding.since, finding.fix, finding.autofix) == (
        "deepspeed 0.17.1",
        "remove them.",
        None,
    )


def test_a_file_that_the_jobs_own_code_reads_is_not_held_to_transformers(check):
    files = {"job.yaml": "output_dir: o\nnum_train_epochs: 1\nlogging_dir: logs"}
    assert [each.rule for each in check(files).findings] == ["removed-key"]
    script = (
        "import accelerate, tools\naccelerate.Accelerator(project_dir=tools.load().logging_dir)"
    )
    assert check({**files, "train.py": script}).findings == []


@pytest.mark.parametrize(
    ("flag", "target", "expected"),
    [("--ipex", "1.0", []), ("--ipex", "1.16", REMOVED), ("--fsdp_version 2", "1.0", UNKNOWN)],
)
def test_the_launchers_flags_are_those_of_the_release(check, flag, target, expected):
    files = {"run.sh": f"accelerate launch {flag} train.py", "train.py": IMPORTS + JOB}
    assert on_keys(check(files, target=f"accelerate=={target}")) == expected


def test_accelerates_config_is_checked_against_the_release(check):
    config = {"a.yaml": "distributed_type: MULTI_GPU\nenable_cpu_affinity: false\nipex_config: {}"}
    assert on_keys(check(config, target="accelerate==0.27.2")) == UNKNOWN
    assert on_keys(check(config, target="accelerate==1.0")) == []
    assert on_keys(check(config)) == REMOVED


@pytest.mark.parametrize(
    ("flags", "before", "call", "target", "expected"),
    [
        ("--lerning_rate 1", "", "", "5.27.1", UNKNOWN),
        ("--lerning_rate 1", "", "look_for_args_file=False", "5.27.1", UNKNOWN),
        ("--port 1", "def unused(other): other.add_argument('--port')", "", "5.27.1", UNKNOWN),
        ("--port 1", "parser.add_argument('--port')", "", "5.27.1", []),
        ("--port 1", "parser.add_argument_group().add_argument('--port')", "", "5.27.1", []),
        ("--prot 1", "parser.add_argument('--port')", "", "5.27.1", UNKNOWN),
        ("--port 1", "import tools; tools.add_flags(parser)", "", "5.27.1", []),
        ("--port 1", "", "return_remaining_strings=True", "5.27.1", []),
        ("--lerning_rate 1", "", "return_remaining_strings=True", "5.27.1", UNKNOWN),
        (
            "--warmup_ratio 1",
            "",
            "return_remaining_strings=True",
            "5.27.1",
            ["warning removed-key"],
        ),
        ("--learning_r 1 --no_dataloader_pin_memory", "", "", "5.27.1", []),
        ("--eval_strategy no", "", "", "4.40.2", UNKNOWN),
        ("--max-steps 1", "", "", "4.45.2", UNKNOWN),
        ("--max-steps 1", "", "", "4.46.1", []),
    ],
)
def test_flags_are_checked_against_the_parser(check, flags, before, call, target, expected):
    files = {"run.sh": f"{RUN} --output_dir o {flags}", "train.py": PARSED.format(before, call)}
    assert on_keys(check(files, target=f"transformers=={target}")) == expected


def test_aliases_and_the_parsers_own_defaults_reach_the_arguments(check):
    script = """\
        import dataclasses, transformers
        @dataclasses.dataclass
        class Arguments(transformers.TrainingArguments):
            fp16: bool = dataclasses.field(default=False, metadata={"aliases": ["--half"]})
        parser = transformers.HfArgumentParser(Arguments)
        parser.set_defaults(bf16=True)
        transformers.Trainer(model=None, args=parser.parse_args_into_dataclasses()[0]).train()
        """
    assert found(check({"run.sh": f"{RUN} --half", "train.py": script})) == ["error fp16-with-bf16"]


def test_rules_see_a_renamed_argument_under_its_new_name(check):
    code = (
        "a = transformers.TrainingArguments('o', evaluation_strategy='steps', "
        "save_strategy='epoch', load_best_model_at_end=True)"
    )
    report = check({"train.py": IMPORTS + code}, target="transformers==4.36.2")
    assert found(report) == ["error best-model-needs-matching-saves"]


def test_a_keyword_of_the_parser_does_not_hide_the_flags(check):
    script = PARSED.format("", "look_for_args_file=False")
    report = check({"run.sh": f"{RUN} --bf16 --fp16", "train.py": script})
    assert found(report) == ["error fp16-with-bf16"]


@pytest.mark.parametrize(
    ("line", "target", "expected"),
    [
        ("max_length: 8", "1.20", []),
        ("max_seq_length: 8", "1.20", REMOVED),
        ("adapter_size: 8", "1.20", UNKNOWN),
        ("save_strategy: no", "1.20", ["error invalid-value"]),
        # This release drops the unknown keys of the file.
        ("adapter_size: 8", "0.17", ["warning unknown-key"]),
    ],
)
@pytest.mark.parametrize("command", [RUN, "trl sft"])
def test_a_trl_recipe_is_checked_against_the_release(check, command, line, target, expected):
    files = {
        "run.sh": f"{command} --config sft.yaml",
        "sft.yaml": f"model_name_or_path: m\nlearning_rate: 0.1\nenv: {{A: 1}}\n{line}",
        **({"train.py": TRL_PARSED} if command == RUN else {}),
    }
    assert on_keys(check(files, target=f"trl=={target}")) == expected


def test_the_trl_command_hands_its_launchers_flags_on(check):
    command = "trl dpo --beta 0.1 --accelerate_config zero3 --num_processes 4"
    report = check({"run.sh": command}, effective=True)
    assert found(report) == []
    assert re.search(r"world size +4 .* ZeRO-3", report.to_text(), re.DOTALL)
    assert on_keys(check({"run.sh": "trl sft --nproc_per_node 2 --beta 0.1"})) == UNKNOWN


@pytest.mark.parametrize(
    ("fsdp", "config", "target", "expected"),
    [
        ("full_shard auto_wrap", {"use_orig_params": True}, "4.51.3", []),
        ("shard_grad_op auto_wrap", {}, "4.51.3", []),
        ("full_shard auto_wrap", {"cpu_offload": True}, "4.51.3", ["warning unknown-key"]),
        ("full_shard auto_wrap", {"cpu_offload": True}, "5.27.1", []),
        ("full_shard auto_wrap", {"fsdp_min_num_params": 9}, "4.51.3", ["warning unknown-key"]),
        ("full_shard auto_wrap", {"fsdp_min_num_params": 9}, "4.52.1", []),
        ("hybrid_shard auto_wrap", {}, "4.57.1", []),
        ("hybrid_shard auto_wrap", {}, "5.27.1", ["error fsdp1-value-under-fsdp2"]),
    ],
)
def test_fsdp_options_mean_what_the_release_makes_of_them(check, fsdp, config, target, expected):
    code = f"a = transformers.TrainingArguments('o', fsdp={fsdp!r}, fsdp_config={config})"
    files = {"run.sh": RUN, "train.py": IMPORTS + code}
    assert found(check(files, target=f"transformers=={target}")) == expected


@pytest.mark.parametrize(
    ("transformers", "fixes"),
    [
        ("5.0", []),
        ("5.1", ["upgrade to torch 2.4 or later."]),
        ("5.20", ["upgrade to torch 2.6 or later."]),
    ],
)
def test_each_release_needs_its_own_minimum_of_torch(check, transformers, fixes):
    targets = [f"transformers=={transformers}", "torch==2.3"]
    report = check({"train.py": IMPORTS + JOB}, target=targets)
    assert [each.fix for each in report.findings if each.rule == "incompatible-releases"] == fixes


def test_a_target_must_name_a_known_package(check):
    files = {"train.py": IMPORTS + JOB}
    with pytest.raises(UsageError, match="no rule knows; did you mean transformers"):
        check(files, target="transformer==4.40")
    report = check(files, target=["PyTorch_Lightning==2.2", "bitsandbytes==0.43", "trl==0.9.6"])
    assert report.releases["transformers"].source == "installed"


def test_fp32_accumulation_of_bf16_needs_zero_only_from_deepspeed_0_17_6(check):
    config = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    files, rule = {"ds.json": {"train_batch_size": 8, **config}}, "accumulation-dtype-needs-zero"
    assert found(check(files, target=["deepspeed==0.17.5"], select=[rule])) == []
    assert found(check(files, target=["deepspeed==0.17.6"], select=[rule])) == [f"error {rule}"]
