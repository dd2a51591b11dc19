"""Decides whether a pretrained model contains a layer of a given class."""

from __future__ import annotations

from zdoctor.facts import architectures
from zdoctor.frontends.pretrained import state
from zdoctor.frontends.pretrained.describe import as_loaded
from zdoctor.interpreter.python.objects import Class, Instance
from zdoctor.model.values import Known
from zdoctor.parsers.tree import text_of

# Maps a word in an official model's name to the prefixes of that model's class names.
_FAMILIES = {
    **{name.lower(): (name,) for name in ("Llama", "Qwen", "Mixtral", "Gemma", "Bloom", "Falcon")},
    **{"mistral": ("Mi",), "gpt2": ("GPT2",), "facebook/opt": ("OPT",)},
    **dict.fromkeys(("pythia", "gpt-neox"), ("GPTNeoX",)),
}
_OFFICIAL = (
    *("meta-llama/", "qwen/", "mistralai/", "google/", "eleutherai/", "bigscience/", "facebook/"),
    *("openai-community/", "distilbert/", "gpt2"),
)


def has_class(call: Instance, name: str) -> bool | None:
    """Return whether the model from `call` contains the class `name`, or None if unknown."""
    if isinstance(call.cls, Class):
        return None
    is_transformers_class = architectures.is_known_class(name)
    references = getattr(call.node(state.FILES), "value", None)
    found = references and architectures.architecture_of(as_loaded(call, references))
    if isinstance(found, Known):
        if name in found.value.classes:
            return True
        # Any other name may be a class of torch or PEFT, such as Embedding.
        is_block = name.lower().removesuffix("s").endswith(("layer", "block"))
        return False if is_transformers_class or (is_block and "Lora" not in name) else None
    if not is_transformers_class:
        return None
    cls = call.cls.name.removesuffix(".from_pretrained").rpartition(".")[2]
    if (classes := architectures.classes_beside(cls)) is not None:
        return name in classes
    hub_name = (text_of(call.arguments.node("pretrained_model_name_or_path", 0)) or "").lower()
    prefixes = tuple(p for word, each in _FAMILIES.items() if word in hub_name for p in each)
    if hub_name.startswith(_OFFICIAL) and prefixes and not name.startswith(prefixes):
        # A multimodal model of these families also has its vision encoder's layers.
        return None if name.startswith(("Siglip", "CLIP", "Pixtral", "Mllama")) else False
    return None
