"""The kinds of model that an estimate builds, and those that it refuses."""

import pytest
import torch
import transformers
from estimating import LLAMA_1B, phase, shared_worker
from support import TINY_GPT, write

import zdoctor
from zdoctor import UsageError

SMALL = {"num_hidden_layers": 2}
VISION = {"model_type": "clip_vision_model", **SMALL}
KINDS = {
    "MixtralForCausalLM": {"model_type": "mixtral", **SMALL},
    "Qwen3NextForCausalLM": {"model_type": "qwen3_next", **SMALL},
    "GPT2LMHeadModel": {"model_type": "gpt2", "n_layer": 2},
    "T5ForConditionalGeneration": {"model_type": "t5", "num_layers": 2},
    "BertForSequenceClassification": {"model_type": "bert", **SMALL},
    "BertForQuestionAnswering": {"model_type": "bert", **SMALL},
    "ViTForImageClassification": {"model_type": "vit", **SMALL},
    "WhisperForConditionalGeneration": {"model_type": "whisper"},
    "Wav2Vec2ForCTC": {"model_type": "wav2vec2", **SMALL},
    "LlavaForConditionalGeneration": {
        **{"model_type": "llava", "vision_config": VISION},
        "text_config": {"model_type": "llama", **SMALL},
    },
}
FACTORY = """
import torch

def build():
    layers = [torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)]
    return torch.nn.Sequential(*layers), torch.randn(512, 4096), lambda model, x: model(x).mean()
"""
REMOTE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize(
    "name", [e if "Qwen3" in e else pytest.param(e, marks=pytest.mark.older) for e in KINDS]
)
def test_each_kind_of_model_has_its_parameters_and_its_activations(name, estimate, tmp_path):
    write(tmp_path, {"model/config.json": KINDS[name] | {"architectures": [name]}})
    with torch.device("meta"):
        real = getattr(transformers, name)(transformers.AutoConfig.from_pretrained("model"))
    length = 16000 if name.endswith("CTC") else 128
    one, many = (
        estimate(
            model=tmp_path / "model", sequence_length=length, micro_batch=size, optimizer="sgd"
        )
        for size in (1, 64)
    )
    assert one.parameters == real.num_parameters()
    assert many.gpu.parts["activations"] > 10 * one.gpu.parts["activations"]


@pytest.mark.older
def test_an_adapter_on_quantized_weights(estimate, models):
    report = estimate(model=models / "8b", precision="bf16", lora_rank=16, quantization="4bit")
    # PEFT's default is the query and the value projection of each of the 32 layers.
    adapter = 32 * 16 * ((4096 + 4096) + (4096 + 1024))
    assert (report.parameters, report.trainable_parameters) == (8_030_261_248 + adapter, adapter)
    embeddings = 2 * 128256 * 4096
    linear = (8_030_261_248 - embeddings) * (1 / 2 + 4 / 64)
    expected = 2 * embeddings + linear + 4 * adapter
    assert report.gpu.parts["parameters"] == pytest.approx(expected, rel=0.001)


def test_a_factory_gives_the_model_and_the_batch(estimate, tmp_path):
    write(tmp_path, {"net.py": FACTORY})
    report = zdoctor.estimate(model=f"{tmp_path}/net.py:build", optimizer="adamw-fused")
    weights = 4 * 4096 * 4096 * 4
    assert report.parameters == weights // 4
    assert "micro-batches of 512 samples" in report.settings
    assert phase(report.gpu, "steady-step").parts["optimizer"] == 2 * weights


@pytest.mark.usefixtures("models")
def test_the_reference_trainer_s_config_is_a_job():
    report = zdoctor.estimate(TINY_GPT, gpus=2, gpu="T4")
    assert (report.verdict, report.settings[0]) == ("fits", "DDP on 2 GPUs")


@pytest.mark.slow
def test_a_model_on_the_hub_needs_only_its_config(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    with shared_worker():
        report = zdoctor.estimate(model="distilbert/distilgpt2", sequence_length=128)
    assert report.parameters == 81_912_576
    assert [each.name for each in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


def test_remote_code_runs_only_when_it_is_allowed(estimate, tmp_path):
    marker = tmp_path / "ran"
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = LLAMA_1B | {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    write(tmp_path, {"own/config.json": config, "own/own.py": REMOTE.format(marker=str(marker))})
    with pytest.raises(UsageError, match="pass --trust-remote-code"):
        estimate(model=tmp_path / "own")
    assert not marker.exists()
    assert (
        estimate(model=tmp_path / "own", trust_remote_code=True).parameters == estimate().parameters
    )
    assert marker.exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "does not exist"),
        ("{", "config.json of .* could not be loaded"),
        ({"model_type": "no-such-type"}, "no-such-type"),
        (LLAMA_1B | {"num_hidden_layers": 10**6}, "over 1000 layers"),
        (LLAMA_1B | {"intermediate_size": -1}, "could not be built or run: .*negative"),
    ],
)
def test_a_model_that_cannot_be_built_is_named_with_the_cause(config, cause, estimate, tmp_path):
    write(tmp_path, {"model/config.json": config} if config else {})
    with pytest.raises(UsageError, match=cause) as caught:
        estimate(model=tmp_path / "model")
    assert str(tmp_path / "model") in str(caught.value)
