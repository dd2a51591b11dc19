"""Writes zdoctor/facts/decoders.json: the types of decoder whose parameters a formula counts.

Each causal language model of the installed Transformers is built on the meta device, with its
default config and with other sizes. A type is listed if the formula is at most 5% low for both, and
never high. Two lists are named after the number of matrices in an MLP. The others have the types
whose keys are never grouped, and those whose embeddings are not tied by default.
"""

import contextlib
import json
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from zdoctor.memory.shape import with_matrices

ROOT = Path(__file__).parent.parent
LEAST_SHARE = 0.95
OTHER_SIZES = {
    "hidden_size": 1536,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "intermediate_size": 2560,
    "vocab_size": 300_000,
}


def counts(kind, **sizes):
    """Return the config's keys and the model's real parameter count."""
    stated = transformers.AutoConfig.for_model(kind).to_dict()
    config = transformers.AutoConfig.for_model(kind, **{k: sizes[k] for k in sizes if k in stated})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return {"tie_word_embeddings": False} | config.to_dict() | {
        "model_type": None
    }, model.num_parameters()


def holds(samples, matrices):
    for keys, real in samples:
        heads = {"num_key_value_heads": keys.get("num_attention_heads")}
        shape = with_matrices(heads | keys, matrices)
        if not (shape and LEAST_SHARE <= (shape.embeddings + shape.layer_parameters) / real <= 1):
            return False
    return True


def render():
    transformers.logging.set_verbosity_error()
    found = {"2": [], "3": [], "ungrouped": [], "untied": []}
    for kind, cls in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()):
        # Some types have no usable default config, or need a package that is not installed.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stated = transformers.AutoConfig.for_model(kind).to_dict()
            # An encoder such as BERT has a causal head too, but is not used with it.
            if (
                "is_decoder" in stated
                or not cls.endswith("ForCausalLM")
                or not with_matrices(stated, 2)
            ):
                continue
            samples = [counts(kind), counts(kind, **OTHER_SIZES)]
            if matrices := next((each for each in (3, 2) if holds(samples, each)), None):
                found[str(matrices)].append(kind)
                found["ungrouped"] += [kind] * ("num_key_value_heads" not in stated)
                found["untied"] += [kind] * (not stated.get("tie_word_embeddings"))
    lists = {name: " ".join(kinds) for name, kinds in found.items()}
    text = json.dumps({"transformers": transformers.__version__, **lists}, indent=1) + "\n"
    return {ROOT / "zdoctor" / "facts" / "decoders.json": text}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
