"""Checks that run with the patches installed. See `patched_checks`.

They use the names that both Transformers 4 and 5 accept, such as `torch_dtype`.
"""

import json
import os
import shutil
from pathlib import Path

import deepspeed
import peft
import pytest
import torch
import transformers as hf
from accelerate import init_empty_weights
from datasets import load_dataset
from huggingface_hub import file_exists, hf_hub_download, snapshot_download
from patched_checks import changes, events, set_plan
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BertModel, LlamaModel

from zdoctor.instrument.cpu_patches import skip_deepspeed_shm_op
from zdoctor.instrument.job.context import RehearsalStopped
from zdoctor.instrument.pretrained import was_shrunk
from zdoctor.rehearsal.hub import HubBroker

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 6,
    "vocab_size": 300,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
BERT = {"architectures": ["BertForMaskedLM"], "model_type": "bert", "vocab_size": 300}
TOKENS = torch.tensor([[5, 6, 7]])


def folder_with(config, name="model", **files):
    Path(name).mkdir(parents=True)
    for file, content in {"config": config, **files}.items():
        Path(name, f"{file}.json").write_text(json.dumps(content))
    return name


def blocked(load, *args, **kwargs):
    with pytest.raises(RehearsalStopped) as stop:
        load(*args, **kwargs)
    return str(stop.value)


def check_a_folder_with_only_a_config_loads_as_the_real_one_would():
    name = folder_with(LLAMA, generation_config={"do_sample": True, "temperature": 0.6})
    assert not was_shrunk()
    state = torch.get_rng_state()
    model, info = AutoModelForCausalLM.from_pretrained(
        name, output_loading_info=True, torch_dtype="auto"
    )
    assert torch.equal(state, torch.get_rng_state())
    assert was_shrunk() and not info["missing_keys"] and not info["unexpected_keys"]
    assert model(TOKENS).logits.shape == (1, 3, 300)
    assert model.dtype == torch.bfloat16
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.temperature == 0.6
    assert model.name_or_path == name
    assert changes() == ["model has 2 layers of width 32 and random weights, not 6 of width 512"]
    [(_, sizes, parameters, _)] = events("ModelShrunk")
    assert sizes["hidden_size"] == [512, 32] and parameters > 7_000_000
    again = hf.LlamaForCausalLM.from_pretrained(name, torch_dtype="auto")
    assert torch.equal(again.lm_head.weight, model.lm_head.weight)
    assert len(os.listdir("shared/models")) == 1


def check_heads_are_new_or_mismatched_as_in_the_real_checkpoint():
    load = hf.AutoModelForSequenceClassification.from_pretrained
    _, info = load(folder_with(BERT), num_labels=5, output_loading_info=True)
    assert "classifier.weight" in info["missing_keys"]
    tuned = folder_with(BERT | {"architectures": ["BertForSequenceClassification"]}, "tuned")
    with pytest.raises(RuntimeError, match="mismatch"):
        load(tuned, num_labels=5)
    assert load(tuned, num_labels=5, ignore_mismatched_sizes=True).classifier.out_features == 5


def check_a_subclass_with_its_own_arguments_and_a_given_config():
    class Tagger(hf.BertPreTrainedModel):
        def __init__(self, config, tags):
            super().__init__(config)
            self.bert = BertModel(config)
            self.head = torch.nn.Linear(config.hidden_size, tags)
            self.post_init()

    folder_with(BERT, "models/text")
    config = AutoConfig.from_pretrained("models", subfolder="text")
    model = Tagger.from_pretrained("models", 7, config=config, subfolder="text")
    assert model.head(model.bert(TOKENS)[0]).shape == (1, 3, 7)
    assert config.hidden_size == model.head.in_features == 32


def check_training_from_scratch_is_shrunk_even_after_the_job_sets_sizes():
    config = AutoConfig.from_pretrained(folder_with(LLAMA))
    assert AutoModelForCausalLM.from_config(config).model.norm.weight.shape == (32,)
    config.num_attention_heads, config.hidden_size = 12, 768
    assert LlamaModel(config)(TOKENS)[0].shape[-1] == config.hidden_size == 32
    assert changes()[-1] == "model has 2 layers of width 32, not 6 of width 768"


def check_the_jobs_own_checkpoints_are_loaded_as_they_are():
    made_by_hand = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA | {"num_hidden_layers": 2}))
    for model in (made_by_hand, AutoModelForCausalLM.from_pretrained(folder_with(LLAMA))):
        torch.nn.init.constant_(model.model.norm.weight, 3)
        model.save_pretrained("saving")
        shutil.rmtree("saved", ignore_errors=True)
        os.rename("saving", "saved")
        assert AutoModelForCausalLM.from_pretrained("saved").model.norm.weight[0] == 3
    os.remove("saved/model.safetensors")
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained("saved")


def check_a_tiny_local_model_is_left_alone():
    values = LLAMA | {"hidden_size": 64, "intermediate_size": 64, "architectures": None}
    weights = LlamaModel(hf.LlamaConfig(**values)).state_dict()
    save_file(weights, f"{folder_with(values)}/model.safetensors")
    loaded = LlamaModel.from_pretrained("model", torch_dtype=torch.float32)
    assert torch.equal(loaded.embed_tokens.weight, weights["embed_tokens.weight"])
    assert not changes() and not was_shrunk()


def check_the_plan_can_keep_the_width_or_the_depth():
    folder_with(LLAMA)
    for setting, expected in (("keep_width", (2, 512)), ("keep_depth", (6, 32))):
        set_plan(**{setting: True})
        model = LlamaModel.from_pretrained("model")
        assert (len(model.layers), len(model.norm.weight)) == expected


def check_the_build_ignores_the_jobs_contexts():
    config = AutoConfig.from_pretrained(folder_with(LLAMA))
    with init_empty_weights(), torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).device.type == "meta"
    assert LlamaModel.from_pretrained("model").embed_tokens.weight.float().std() > 0.01


def check_a_model_that_cannot_be_shrunk_blocks():
    class Config(hf.PretrainedConfig):
        model_type = "rigid"

    class Rigid(hf.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.table = torch.nn.Embedding(10**6, 4096)

    name = folder_with({"model_type": "rigid", "hidden_size": 4096})
    assert "4,096,000,000 parameters" in blocked(Rigid.from_pretrained, name)


def check_quantization_is_dropped_and_peft_still_prepares_the_model():
    four_bits = hf.BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModelForCausalLM.from_pretrained(folder_with(LLAMA), quantization_config=four_bits)
    assert peft.prepare_model_for_kbit_training(model).is_gradient_checkpointing
    tuned = peft.get_peft_model(model, peft.LoraConfig()).train()
    tuned(TOKENS, labels=TOKENS).loss.backward()
    folder_with(LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq")
    AutoModelForCausalLM.from_pretrained("gptq")
    assert {"the model is loaded without quantization", "gptq is not quantized"} < {*changes()}


def check_a_real_adapter_gets_random_weights_and_the_jobs_own_does_not():
    folder_with(LLAMA)
    settings = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}
    Path("real").mkdir()
    settings["base_model_name_or_path"] = "model"
    Path("real/adapter_config.json").write_text(json.dumps(settings))
    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"
    save_file({key: torch.zeros(512, 4)}, "real/adapter_model.safetensors")

    def matrix(model):
        return next(value for name, value in model.named_parameters() if "lora_B" in name)

    assert matrix(AutoModelForCausalLM.from_pretrained("real")).any()
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "real")
    assert matrix(model).any() and "the adapter real has random weights" in changes()
    torch.nn.init.constant_(matrix(model), 2)
    model.save_pretrained("own")
    assert matrix(peft.AutoPeftModelForCausalLM.from_pretrained("own"))[0, 0] == 2
    assert matrix(AutoModelForCausalLM.from_pretrained("own"))[0, 0] == 2


def check_zero3_partitions_what_it_would_at_the_real_size():
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    skip_deepspeed_shm_op()
    torch.distributed.init_process_group(
        "gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1
    )
    zero = {"stage": 3, "stage3_param_persistence_threshold": 10_000}
    settings = {"train_batch_size": 1, "zero_optimization": zero}
    active = hf.integrations.HfDeepSpeedConfig(settings)
    model = AutoModelForCausalLM.from_pretrained(folder_with(LLAMA), torch_dtype=torch.float32)
    assert active.is_zero3() and model.lm_head.weight.numel() == 0
    lora = peft.LoraConfig(r=32, target_modules=["q_proj", "k_proj"], rank_pattern={"k_proj": 8})
    model = peft.get_peft_model(model, lora)
    deepspeed.initialize(model=model, config=settings)
    layer = model.base_model.model.model.layers[0]
    assert layer.input_layernorm.weight.ds_persist
    assert not layer.mlp.up_proj.weight.ds_persist
    assert layer.self_attn.k_proj.lora_A["default"].weight.ds_persist
    assert not layer.self_attn.q_proj.lora_A["default"].weight.ds_persist


def check_a_hub_name_resolves_to_the_files_that_zdoctor_fetches():
    root = Path(os.environ["HF_HOME"], "hub/models--acme--llama")
    snapshot = folder_with(LLAMA, root / "snapshots" / ("a" * 40))
    words = Tokenizer(models.WordLevel({"?": 0, "hello": 1}, unk_token="?"))
    words.save(f"{snapshot}/tokenizer.json")
    Path(snapshot, "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    Path(snapshot, "model.safetensors").write_text("These weights must not be read.")
    (root / "refs").mkdir()
    (root / "refs/main").write_text("a" * 40)
    with HubBroker(Path("shared").resolve()):
        tokenizer = AutoTokenizer.from_pretrained("acme/llama", cache_dir="elsewhere")
        assert tokenizer("hello")["input_ids"] == [1]
        assert AutoModelForCausalLM.from_pretrained("acme/llama").name_or_path == "acme/llama"
        assert json.loads(Path(hf_hub_download("acme/llama", "config.json")).read_text()) == LLAMA
        assert LlamaModel.from_pretrained(snapshot_download("acme/llama", local_dir="copy"))
        assert file_exists("acme/llama", "model.safetensors")
        grown = AutoModelForCausalLM.from_pretrained("acme/llama")
        grown.resize_token_embeddings(310, mean_resizing=False)
        saved = peft.get_peft_model_state_dict(peft.get_peft_model(grown, peft.LoraConfig()))
        assert any("embed_tokens" in key for key in saved)
        assert "only small files" in blocked(hf_hub_download, "acme/llama", "model.safetensors")
        assert "not in the cache" in blocked(AutoConfig.from_pretrained, "acme/absent")


def check_a_config_without_weights_gets_a_made_up_tokenizer():
    folder = folder_with({**LLAMA, "vocab_size": 2000, "eos_token_id": 1999})
    made_up = AutoTokenizer.from_pretrained(folder)
    assert made_up.decode(made_up("Hello, wörld")["input_ids"]) == "Hello, wörld"
    assert (len(made_up), made_up.eos_token_id) == (2000, 1999)
    Path(folder, "model.safetensors").touch()
    assert "no tokenizer files" in blocked(AutoTokenizer.from_pretrained, folder)


def check_what_is_not_on_this_machine_blocks():
    assert "no tokenizer files" in blocked(AutoTokenizer.from_pretrained, folder_with(LLAMA))
    elsewhere = "/no-such-disk/models/llama"
    assert "not on this machine" in blocked(AutoModelForCausalLM.from_pretrained, elsewhere)
    assert "acme/texts is not on this machine" in blocked(load_dataset, "acme/texts")
    url = "https://example.invalid/weights.pt"
    assert url in blocked(torch.hub.load_state_dict_from_url, url, "weights")
    assert events("Blocked")[-1][2][0] == __file__
    with pytest.raises(FileNotFoundError):
        load_dataset("json", data_files="absent.jsonl")


def check_a_folder_that_the_job_failed_to_save_is_the_jobs_fault():
    with HubBroker(Path("shared").resolve()):
        AutoModelForCausalLM.from_pretrained(folder_with(LLAMA)).save_pretrained("out/last")
        with pytest.raises(OSError):
            AutoModelForCausalLM.from_pretrained("out/best")


def check_remote_code():
    code = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    name = folder_with({"model_type": "custom", "n_embd": 2048, "n_layer": 9, "auto_map": code})
    Path(name, "custom.py").write_text(
        "import torch, transformers\n"
        "class Config(transformers.PretrainedConfig):\n"
        "    model_type = 'custom'\n"
        "class Model(transformers.PreTrainedModel):\n"
        "    config_class = Config\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.linear = torch.nn.Linear(config.n_embd, config.n_layer)\n"
        "        self.post_init()\n"
    )
    model = hf.AutoModel.from_pretrained(name, trust_remote_code=True)
    assert model.linear.weight.shape == (2, 32)
