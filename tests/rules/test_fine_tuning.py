"""The rules for adapters, quantization and evaluation, beyond their evidence."""

import json

import pytest
from fine_tunes import LLAMA, LOAD, job, setup_of
from setups import AUTO, zero
from support import found, undecided

from zdoctor.frontends.pretrained import attention

TRAIN = "Trainer(model=model, args=TrainingArguments('out'), train_dataset=rows).train()"
OLD = {"target": ["transformers==4.51.3", "trl==0.17.0", "peft==0.15.2"]}
FSDP = "fsdp=True, fsdp_config={{'version': {}, 'transformer_layer_cls_to_wrap': [{!r}]}}"


def lora(options=""):
    return f"model = get_peft_model(model, LoraConfig({options}))"


def train(arguments="", more="", cls="Trainer"):
    config = {"Trainer": "TrainingArguments"}.get(cls, cls.replace("Trainer", "Config"))
    return (
        f"trainer = {cls}(model=model, args={config}('out', {arguments}), {more}); trainer.train()"
    )


@pytest.fixture
def verdict(check):
    """Return the severities that one rule reports, or "undecided"."""

    def run(rule, files, **options):
        report = check(files, "run.sh", select=[rule], **options)
        words = [each.severity for each in report.findings] + ["undecided"] * bool(
            undecided(report)
        )
        return " ".join(words)

    return run


COMPOSITE = {
    "model_type": "llava",
    "text_config": {"model_type": "llama"},
    "vision_config": {"model_type": "clip_vision_model"},
}


@pytest.mark.parametrize(
    ("options", "config", "expected"),
    [
        ("target_modules=['q_proj', 'layers.0.mlp.up_proj']", LLAMA, ""),
        ("target_modules=['q_proj', 'v_prj']", LLAMA, "warning"),
        ("target_modules=['q_proj', 'v_proj']", {"model_type": "phi3"}, "error"),
        ("target_modules=['q_proj'], modules_to_save=['wte']", LLAMA, "warning"),
        ("target_modules='q_proj,v_proj'", LLAMA, "error"),
        ("target_modules='q_proj'", LLAMA, "error"),
        ("target_modules='.*q_proj'", LLAMA, ""),
        ("target_modules='all-linear'", LLAMA, ""),
        ("", LLAMA, ""),
        ("", {"model_type": "phi3"}, "error"),
        ("target_modules=['w1']", {"model_type": "mixtral"}, ""),
        ("target_modules=['q_proj', 'fc1']", COMPOSITE, ""),
        ("target_modules=['c_attn']", COMPOSITE, "error"),
        ("target_modules=['c_attn']", {"model_type": "llava"}, "undecided"),
        ("target_modules=['c_attn']", {"model_type": "novel"}, "undecided"),
        ("target_modules=['c_attn']", {**LLAMA, "auto_map": {"AutoModel": "a.B"}}, "undecided"),
    ],
)
def test_target_modules(verdict, options, config, expected):
    files = job(LOAD, lora(options), TRAIN, config=config)
    assert verdict("target-modules-not-found", files) == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2", "phi3", "qwen3_moe", "gpt_neox", "t5", "bert"])
def test_the_table_has_every_module_of_the_real_model(kind):
    import torch
    from transformers import AutoConfig, AutoModel

    from zdoctor.facts.architectures import architecture_of
    from zdoctor.model.settings import Settings
    from zdoctor.model.spec import ModelSpec
    from zdoctor.model.values import Known

    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(kind, num_hidden_layers=1))
    spec = ModelSpec(loader=Known("AutoModel"), config=Settings(model_type=Known(kind)))
    listed = architecture_of(spec).value
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    assert {name for name in names if name.isidentifier()} <= listed.modules
    own = {type(each) for each in model.modules() if ".models." in type(each).__module__}
    assert {cls.__name__ for cls in own} <= listed.classes


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LlamaDecoderLayer", ""),
        ("Qwen2DecoderLayer", "error"),
        ("LlamaDecodeLayer", "error"),
        ("Embedding", "undecided"),
    ],
)
@pytest.mark.parametrize("load", [LOAD, "model = 'base'"])
def test_wrap_classes_are_checked_against_the_config(verdict, load, name, expected):
    files = job(load, train(FSDP.format(2, name), cls="SFTTrainer"))
    assert verdict("fsdp-wrap-class-missing", files) == expected


@pytest.mark.parametrize(
    ("code", "options", "expected"),
    [
        (train("eval_strategy='steps'", "eval_dataset=None"), {}, "error"),
        (train("eval_strategy='steps'", "eval_dataset=far()"), {}, ""),
        (train("eval_strategy='steps'", "eval_dataset=far() if far else None"), {}, "undecided"),
        (train("eval_strategy='steps'", "**far"), {}, "undecided"),
        (train() + "; trainer.evaluate()", {}, "error"),
        (train() + "; trainer.evaluate(far)", {}, ""),
        (train() + "; trainer.eval_dataset = far; trainer.evaluate()", {}, ""),
    ],
)
def test_evaluation_without_dataset(verdict, code, options, expected):
    assert verdict("evaluation-without-dataset", job(LOAD, code), **options) == expected


SCORES = "compute_metrics=lambda output: {'f1': 1}"
HOOK = "class Add(transformers.TrainerCallback):\n  def on_evaluate(self, *a, **k): pass"


@pytest.mark.parametrize(
    ("metric", "more", "expected"),
    [
        (None, "eval_dataset={'a': x}", "error"),
        (None, "eval_dataset=DatasetDict({'a': x})", "error"),
        (None, "eval_dataset=x", ""),
        ("eval_a_loss", "eval_dataset={'a': x}", ""),
        ("a_loss", "eval_dataset=x", ""),
        ("b_loss", "eval_dataset={'a': x}", "error"),
        ("f1", "eval_dataset=x", "error"),
        ("f1", f"eval_dataset=x, {SCORES}", ""),
        ("a_f1", f"eval_dataset={{'a': x}}, {SCORES}", ""),
        ("accuracy", f"eval_dataset=x, {SCORES}", "error"),
        ("accuracy", "eval_dataset=x, compute_metrics=lambda output: far(output)", "undecided"),
        ("accuracy", "eval_dataset=x, callbacks=[Add()]", "undecided"),
    ],
)
def test_the_best_metric(verdict, metric, more, expected):
    best = f"eval_strategy='steps', load_best_model_at_end=True, metric_for_best_model={metric!r}"
    assert verdict("best-metric-not-reported", job(LOAD, HOOK, train(best, more))) == expected


@pytest.mark.parametrize(
    ("change", "warmup", "expected"),
    [
        ("", 13, "warning"),
        ("", 12, ""),
        (".shuffle().map(f).train_test_split(0.1)['train']", 13, "warning"),
        (".map(f, batched=True)", 13, ""),
        (".repeat(9)", 13, ""),
    ],
)
@pytest.mark.parametrize("text", ['{"a": 1}\n' * 64, json.dumps([{"a": 1}] * 64, indent=1)])
def test_warmup_is_compared_with_the_local_data(verdict, text, change, warmup, expected):
    # 64 rows make 4 batches of 8 on each of 2 ranks, in each of 3 epochs.
    rows = f"rows = load_dataset('json', data_files='rows.json', split='train'){change}"
    files = job(LOAD, rows, train(f"warmup_steps={warmup}", "train_dataset=rows"), rows_json=text)
    assert verdict("warmup-longer-than-run", files) == expected


@pytest.mark.parametrize(
    ("packages", "launch", "options", "expected"),
    [
        ([], "", {}, "warning"),
        (["kernels"], "", {}, "note"),
        (["flash-attn"], "", {}, ""),
        ([], "", OLD, "undecided"),
        ([], "export VIRTUAL_ENV=/far/away\n", {}, "undecided"),
    ],
)
def test_flash_attention(verdict, monkeypatch, packages, launch, options, expected):
    monkeypatch.setattr(attention, "installed", lambda: packages)
    load = LOAD.replace(")", ", attn_implementation='flash_attention_2')")
    files = job(load, TRAIN, launch=f"{launch}python train.py")
    assert verdict("attention-not-available", files, **options) == expected


@pytest.mark.parametrize(("name", "expected"), [("flash_attn", "error"), ("org/kernel", "")])
def test_the_name_of_the_attention(verdict, name, expected):
    load = LOAD.replace(")", f", attn_implementation={name!r})")
    assert verdict("attention-not-available", job(load, TRAIN)) == expected


@pytest.mark.parametrize(
    ("stage", "code", "expected"),
    [
        (3, "trainer.model.merge_and_unload()", "error"),
        (2, "trainer.model.merge_and_unload()", ""),
        (
            3,
            "import deepspeed\nwith deepspeed.zero.GatheredParameters(x): model.merge_and_unload()",
            "",
        ),
        (3, f"{LOAD}; PeftModel.from_pretrained(model, 'out').unload()", ""),
    ],
)
def test_merging(verdict, stage, code, expected):
    trainer = train("deepspeed='ds.json'", "peft_config=LoraConfig()", "SFTTrainer")
    files = job(LOAD, trainer, code, ds_json={**AUTO, **zero(stage)})
    assert verdict("merge-under-zero3", files) == expected


@pytest.mark.parametrize(
    ("added", "options", "expected"),
    [
        ("add_special_tokens({'additional_special_tokens': ['<a>']})", "", "warning"),
        ("add_special_tokens({'pad_token': '<pad>'})", "", ""),
        ("add_tokens('<a>')", "trainable_token_indices=[9]", ""),
        ("add_tokens('<a>')", "target_modules=['embed_tokens']", ""),
        ("add_tokens('<a>')", "modules_to_save=far", "undecided"),
    ],
)
def test_new_tokens(verdict, added, options, expected):
    code = f"AutoTokenizer.from_pretrained('base').{added}; model.resize_token_embeddings(9)"
    assert verdict("new-tokens-frozen", job(LOAD, code, lora(options), TRAIN)) == expected


@pytest.mark.parametrize(
    ("token", "rows", "vocabulary", "expected"),
    [
        ("[PAD]", 2, {"a": 0, "b": 1}, "error"),
        ("[PAD]", 2, [["a", 0.0], ["b", 0.0]], "error"),
        ("[PAD]", 3, {"a": 0, "b": 1}, ""),
        ("b", 2, {"a": 0, "b": 1}, ""),
        ("[PAD]", 2, None, "undecided"),
    ],
)
def test_a_new_token_needs_a_spare_embedding(verdict, token, rows, vocabulary, expected):
    code = f"""
        words = AutoTokenizer.from_pretrained("base")
        words.add_special_tokens({{"pad_token": {token!r}}})
    """
    files = job(
        LOAD, code, train("", "processing_class=words"), config={**LLAMA, "vocab_size": rows}
    )
    files["base/tokenizer.json"] = {"model": {"vocab": vocabulary}}
    assert verdict("embeddings-not-resized", files) == expected


def test_an_adapter_is_merged_without_an_import_of_peft(verdict):
    code = """
import trl
args = trl.SFTConfig(deepspeed="ds.json")
lora = trl.get_peft_config(trl.ModelConfig(use_peft=True))
trl.SFTTrainer("base", args, peft_config=lora).model.merge_and_unload()
"""
    assert (
        verdict("merge-under-zero3", {**job(ds_json={**AUTO, **zero(3)}), "train.py": code})
        == "error"
    )


def test_one_target_on_the_command_line_is_a_list(verdict):
    code = """
        import dataclasses
        @dataclasses.dataclass
        class Options:
            targets: list[str] = None
        (given,) = transformers.HfArgumentParser(Options).parse_args_into_dataclasses()
    """
    launch = "python train.py --targets q_proj"
    files = job(LOAD, code, lora("target_modules=given.targets"), TRAIN, launch=launch)
    assert verdict("target-modules-not-found", files) == ""


ON = "gradient_checkpointing=True, ddp_find_unused_parameters=False"


@pytest.mark.parametrize(
    ("parts", "options", "expected"),
    [
        ([lora(), train(ON)], OLD, "error"),
        ([lora(), train(ON)], {}, ""),
        ([lora(), "model.enable_input_require_grads()", train(ON)], OLD, ""),
        (["model.gradient_checkpointing_enable()", lora(), train(ON)], OLD, ""),
        ([lora("modules_to_save=['embed_tokens']"), train(ON)], OLD, ""),
        (["model.add_adapter(LoraConfig())", train("gradient_checkpointing=True")], OLD, ""),
        ([train(ON, "peft_config=LoraConfig()", "SFTTrainer")], OLD, ""),
        (
            [train("gradient_checkpointing=True", "peft_config=LoraConfig()", "SFTTrainer")],
            OLD,
            "error",
        ),
    ],
)
def test_reentrant_checkpointing(verdict, parts, options, expected):
    assert verdict("reentrant-checkpointing-with-adapter", job(LOAD, *parts), **options) == expected


@pytest.mark.parametrize(
    ("version", "options", "expected"),
    [
        (1, "load_in_4bit=True, bnb_4bit_quant_storage='bfloat16'", ""),
        (1, "load_in_4bit=True, bnb_4bit_quant_storage=torch.float32", "error"),
        (2, "load_in_4bit=True, bnb_4bit_quant_storage=torch.float32", ""),
        (2, "load_in_4bit=True", "warning"),
        (2, "load_in_8bit=True", "error"),
    ],
)
def test_quantized_weights_under_fsdp(verdict, version, options, expected):
    load = LOAD.replace(")", f", quantization_config=BitsAndBytesConfig({options}))")
    files = job(load, lora(), train(FSDP.format(version, "LlamaDecoderLayer")))
    assert verdict("quantized-weights-not-sharded", files) == expected


@pytest.mark.parametrize(
    ("saved", "code", "options", "expected"),
    [
        ({"temperature": 0.9}, "", OLD, "error"),
        ({"temperature": 0.9}, "", {}, "warning"),
        ({"temperature": 0.9}, "model.generation_config.do_sample = True", OLD, ""),
        ({"temperature": 0.9}, "model.generation_config = GenerationConfig()", OLD, ""),
        ({"temperature": 0.9}, lora(), OLD, ""),
        ({"top_p": 0.9, "do_sample": True}, "", OLD, ""),
        (
            {"top_p": 0.9, "do_sample": True},
            "model.generation_config.do_sample = False",
            {},
            "error",
        ),
    ],
)
def test_the_generation_config(verdict, saved, code, options, expected):
    files = {**job(LOAD, code, TRAIN), "base/generation_config.json": saved}
    assert verdict("generation-config-cannot-be-saved", files, **options) == expected


@pytest.mark.parametrize(
    ("version", "arguments", "expected"),
    [
        ("0.16.0", "gradient_accumulation_steps=2", "error"),
        ("0.17.0", "gradient_accumulation_steps=2", ""),
        ("1.20.0", "steps_per_generation=3, gradient_accumulation_steps=2", "error"),
        ("1.20.0", "generation_batch_size=16", ""),
        (
            "1.20.0",
            "generation_batch_size=16, eval_strategy='steps', per_device_eval_batch_size=1",
            "error",
        ),
    ],
)
def test_generations_and_the_batch(verdict, version, arguments, expected):
    arguments += ", per_device_train_batch_size=2, num_generations=8"
    files = job(LOAD, train(arguments, cls="GRPOTrainer"))
    assert verdict("generations-do-not-divide-batch", files, target=[f"trl=={version}"]) == expected


def test_a_trainer_only_evaluates_if_its_train_is_not_reached(check):
    code = """
        args = TrainingArguments("out", deepspeed="ds.json")
        trainer = Trainer(model=model, args=args, eval_dataset=rows)
        if args.do_train: trainer.train()
        trainer.evaluate()
    """
    assert found(check(job(LOAD, code, ds_json=AUTO), "run.sh")) == ["error evaluation-needs-zero3"]


@pytest.mark.requires("transformers<5")
@pytest.mark.parametrize(
    ("parts", "ranks", "error"),
    [
        ([lora(), train(ON, "train_dataset=ROWS")], 1, "does not require grad"),
        (["model.gradient_checkpointing_enable()", lora(), train(ON, "train_dataset=ROWS")], 1, ""),
        (
            [
                train(
                    "gradient_checkpointing=True",
                    "train_dataset=TEXTS, peft_config=LoraConfig()",
                    "SFTTrainer",
                )
            ],
            2,
            "ready only once",
        ),
    ],
)
def test_reentrant_checkpointing_on_transformers_4(verdict, replay, tmp_path, parts, ranks, error):
    files = job("from tuning import ROWS, TEXTS", LOAD.replace("base", "tiny-llama"), *parts)
    assert verdict("reentrant-checkpointing-with-adapter", files) == ("error" if error else "")
    failure, _ = replay(tmp_path, ranks=ranks)
    assert error in failure if error else failure is None


def test_the_dataset_in_trls_script_arguments_is_counted(verdict):
    code = """
        from trl import ScriptArguments
        given, args = TrlParser((ScriptArguments, SFTConfig)).parse_args_and_config()
        rows = load_dataset("json", data_files=given.dataset_name)[given.dataset_train_split]
        SFTTrainer("base", args, train_dataset=rows).train()
    """
    launch = "python train.py --dataset_name rows.jsonl --warmup_steps 50"
    files = job(code, launch=launch, rows_jsonl="{}\n" * 64)
    assert verdict("warmup-longer-than-run", files) == "warning"


def test_unsloth_takes_more_arguments_than_lora_config(check):
    code = """
        from unsloth import FastLanguageModel
        model, words = FastLanguageModel.from_pretrained("base", load_in_4bit=True)
        model = FastLanguageModel.get_peft_model(model, r=8, random_state=3)
    """
    assert found(check(job(code, train(cls="SFTTrainer")), "run.sh")) == []
    assert setup_of().model.adapter.value.rank.value == 8


def test_an_own_evaluate_may_do_without_a_dataset_under_the_old_name(verdict):
    code = """
        class Mine(Trainer):
            def evaluate(self, *given, **more): pass
        Mine(model, TrainingArguments("out", evaluation_strategy="steps")).train()
    """
    assert verdict("evaluation-without-dataset", job(LOAD, code)) == ""
