"""The sizes of well-known models. Every other setting has the default of its config class."""

import json


def decoder(kind, layers, width, mlp, heads, key_value_heads, vocabulary, is_tied, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": is_tied,
        "max_position_embeddings": 32768,
        **more,
    }


CONFIGS = {
    "gpt2": {"model_type": "gpt2"},
    "t5-base": {
        **{"model_type": "t5", "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12},
        "decoder_start_token_id": 0,
    },
    "mixtral-0.5b": decoder("mixtral", 8, 1024, 2048, 16, 4, 32000, False, num_local_experts=8),
    "qwen2.5-0.5b": decoder("qwen2", 24, 896, 4864, 14, 2, 151936, True),
    "tinyllama-1.1b": decoder("llama", 22, 2048, 5632, 32, 4, 32000, False),
    "llama-3.2-1b": decoder("llama", 16, 2048, 8192, 32, 8, 128256, True),
    "llama-3.2-3b": decoder("llama", 28, 3072, 8192, 24, 8, 128256, True),
    "llama-3.1-8b": decoder("llama", 32, 4096, 14336, 32, 8, 128256, False),
    "llama-2-70b": decoder("llama", 80, 8192, 28672, 64, 8, 32000, False),
    "llama-3.1-70b": decoder("llama", 80, 8192, 28672, 64, 8, 128256, False),
}


def write_config(parent, name, **changes):
    """Return a folder that holds the model's config.json, and no weights."""
    folder = parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | {"dtype": "bfloat16"} | changes))
    return folder
