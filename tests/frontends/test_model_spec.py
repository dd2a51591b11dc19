"""`Setup.model`, `Setup.data` and `Setup.saving`, in each framework that loads a model."""

import pytest
from fine_tunes import LLAMA, LOAD, job, setup_of
from support import found, write

from zdoctor.model.values import ABSENT, Known, Unknown

LORA = "LoraConfig(r=4, target_modules=['q_proj'])"
TRAIN = "Trainer(model=model, args=TrainingArguments()).train()"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))

    def run(files, **targets):
        write(tmp_path, files)
        return setup_of(**targets)

    return run


def plain(*values):
    return [each.value if isinstance(each, Known) else each for each in values]


ADAPTED = {
    "Trainer": [LOAD, f"model = get_peft_model(model, {LORA})", TRAIN],
    "in place": [LOAD, f"get_peft_model(model, {LORA})", TRAIN],
    "add_adapter": [LOAD, f"model.add_adapter({LORA})", TRAIN],
    "the PeftModel class": [LOAD, f"model = PeftModelForCausalLM(model, {LORA})", TRAIN],
    "a saved adapter": [LOAD, "model = PeftModel.from_pretrained(model, 'saved')", TRAIN],
    "peft_config": [LOAD, f"SFTTrainer(model, peft_config={LORA}).train()"],
    "a name": [f"DPOTrainer('base', None, DPOConfig(), peft_config={LORA}).train()"],
    "ModelConfig": [
        "(given,) = TrlParser(ModelConfig).parse_args_and_config()",
        "SFTTrainer(given.model_name_or_path, peft_config=get_peft_config(given)).train()",
    ],
    "subclasses": [
        "class Net(transformers.LlamaForCausalLM): pass",
        "class Mixin: pass",
        "class Mine(Mixin, SFTTrainer):\n  def __init__(self, **k): super().__init__(**k)",
        f"Mine(model=Net.from_pretrained('base'), peft_config={LORA}).train()",
    ],
    "Accelerate": [LOAD, f"Accelerator().prepare(get_peft_model(model, {LORA}))"],
    "DDP": [LOAD, f"torch.nn.parallel.DistributedDataParallel(get_peft_model(model, {LORA}))"],
    "Lightning": [
        f"""
        class Net(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.teacher = AutoModelForCausalLM.from_pretrained("other")
                self.net = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), {LORA})
        L.Trainer().fit(Net())
        """
    ],
}


@pytest.mark.parametrize("parts", ADAPTED.values(), ids=ADAPTED)
def test_the_model_and_its_adapter_are_found(read, parts):
    flags = "--model_name_or_path base --use_peft --lora_r 4 --lora_target_modules q_proj"
    files = job(*parts, launch=f"torchrun --nproc_per_node 2 train.py {flags}")
    files["saved/adapter_config.json"] = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"]}
    setup = read(files)
    adapter = setup.model.adapter.value
    assert plain(setup.model_name, setup.model.config["model_type"]) == ["base", "llama"]
    assert plain(adapter.method, adapter.rank, adapter.targets) == ["lora", 4, ("q_proj",)]


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("output = 'runs/lora-peft'", type(ABSENT)),
        (f"model = get_peft_model(model, {LORA}).merge_and_unload()", type(ABSENT)),
        (f"get_peft_model(AutoModelForCausalLM.from_pretrained('base'), {LORA})", type(ABSENT)),
        (f"if os.getenv('X'): model = get_peft_model(model, {LORA})", Unknown),
        ("import far; model = far.adapt(model)", Unknown),
        ("import far; model = get_peft_model(model, far.config())", Known),
        (
            "if os.getenv('X'): model = AutoModelForCausalLM.from_pretrained('other')\n"
            f"model = get_peft_model(model, {LORA})",
            Known,
        ),
    ],
)
def test_an_adapter_is_stated_only_where_it_is_certain(read, code, kind):
    assert isinstance(read(job(LOAD, code, TRAIN)).model.adapter, kind)


def test_how_the_model_is_loaded(read):
    code = """
        packed = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)
        options = dict(dtype=torch.half, attn_implementation="sdpa", quantization_config=packed)
        SFTTrainer("base", SFTConfig(model_init_kwargs=options, max_length=77)).train()
    """
    model = read(job(code)).model
    assert plain(model.dtype, model.attention, model.quantization, model.quantization_storage) == [
        "float16",
        "sdpa",
        "4bit",
        "bfloat16",
    ]
    assert plain(model.sequence_length, model.loader) == [77, "LlamaForCausalLM"]


@pytest.mark.parametrize(
    ("version", "dtype", "mode"),
    [("4.51.3", "float32", "reentrant"), ("5.1.0", "bfloat16", "non-reentrant")],
)
def test_defaults_follow_the_version(read, version, dtype, mode):
    files = job(LOAD, "model.gradient_checkpointing_enable()", TRAIN)
    model = read(files, transformers=version).model
    assert plain(model.dtype, model.gradient_checkpointing) == [dtype, mode]


def test_a_config_is_read_from_the_cache(read):
    files = job(LOAD.replace("base", "org/name"), TRAIN)
    assert isinstance(read(files).model.config["model_type"], Unknown)
    files["cache/models--org--name/refs/main"] = "abc"
    files["cache/models--org--name/snapshots/abc/config.json"] = LLAMA
    assert plain(read(files).model.config["model_type"]) == ["llama"]


@pytest.mark.parametrize("text", ["{", "[1]", "[" * 5000])
def test_a_broken_config_is_unknown(read, text):
    assert "not a valid JSON" in read(job(LOAD, TRAIN, config=text)).model.config["dtype"].needs


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("Trainer(args=TrainingArguments('o', save_steps=7, save_total_limit=2))", ["steps", 7, 2]),
        ("Trainer(args=TrainingArguments('o', save_strategy='no'))", ["no", ABSENT, ABSENT]),
        ("L.Trainer().fit(L.LightningModule())", ["epoch", 1, 1]),
        (
            "saver = L.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=9, save_top_k=-1)\n"
            "L.Trainer(callbacks=[saver]).fit(L.LightningModule())",
            ["steps", 9, ABSENT],
        ),
    ],
)
def test_saving(read, code, expected):
    saving = read(job(code)).saving
    assert plain(saving.strategy, saving.interval, saving.kept) == expected


def test_a_subclass_of_a_model_is_loaded_like_the_model(check):
    code = """
        class Net(transformers.LlamaForCausalLM): pass
        model = Net.from_pretrained("base", device_map="auto")
    """
    assert found(check(job(code, TRAIN), "run.sh")) == ["error device-map-with-data-parallel"]
