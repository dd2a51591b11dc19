"""Writes zdoctor/facts/architectures.json from the source of the installed Transformers and PEFT.

For each type of language model, it lists the names that its submodules and their classes can have.
The source is read and not run, so the lists cover every branch that a config can select.
"""

import ast
import json
import os
import re
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parent.parent
TASKS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "SEQUENCE_CLASSIFICATION")
TASKS += ("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ")
# The vision and audio encoders that such models are composed of.
ENCODERS = ("clip", "siglip", "siglip2", "pixtral", "vit", "dinov2", "wav2vec2")
NOT_MODULES = re.compile(
    r"(getattr|hasattr|isinstance|int|float|bool|len|max|min|sum|list|tuple|set|dict|range)$"
    r"|(math|config|kwargs)\.|torch\.[a-mo-z]|(torch\.)?nn\.(Parameter|Buffer)$"
)


def source(package, file=""):
    return Path(metadata.distribution(package).locate_file(f"{package}/{file}"))


def model_types(transformers):
    """Return the types of language model, each with the name of one of its classes."""
    found = {}
    for node in ast.parse((transformers / "models/auto/modeling_auto.py").read_text()).body:
        name = getattr(node.targets[0], "id", "") if isinstance(node, ast.Assign) else ""
        if name.endswith("_MAPPING_NAMES") and isinstance(node.value, ast.Call):
            is_task = name in (f"MODEL_FOR_{task}_MAPPING_NAMES" for task in TASKS)
            pairs = re.findall(r"\('([\w-]+)', \(?'(\w+)'", ast.unparse(node.value))
            for kind, cls in pairs:
                is_part = name == "MODEL_MAPPING_NAMES" and (
                    kind.removesuffix("_vision_model") in ENCODERS or kind.endswith("_text")
                )
                if is_task or is_part:
                    found.setdefault(kind, cls)
    return found


def may_be_module(value):
    if isinstance(value, ast.IfExp):
        return may_be_module(value.body) or may_be_module(value.orelse)
    if isinstance(value, ast.Call):
        return not NOT_MODULES.match(ast.unparse(value.func))
    if isinstance(value, ast.Subscript):
        return ast.unparse(value.value).isupper()
    return isinstance(value, ast.Attribute) and "config" not in ast.unparse(value)


def submodule_names(function):
    """Yield the names under which a method may register a submodule."""
    nodes = list(ast.walk(function))
    assignments = [n for n in nodes if isinstance(n, ast.Assign | ast.AnnAssign) and n.value]
    targets = [(t, n.value) for n in assignments for t in getattr(n, "targets", None) or [n.target]]
    made = {t.id for t, value in targets if isinstance(t, ast.Name) and may_be_module(value)}
    for target, value in targets:
        is_module = may_be_module(value) or getattr(value, "id", None) in made
        if (
            isinstance(target, ast.Attribute)
            and is_module
            and target.attr.strip("_") == target.attr
        ):
            yield target.attr
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if ast.unparse(call.func).endswith(("ModuleDict", "OrderedDict", "add_module")):
            texts = (getattr(each, "value", None) for each in ast.walk(call))
            yield from (text for text in texts if isinstance(text, str) and text.isidentifier())


def describe(text):
    """Return the submodule and class names of one modeling file."""
    classes = [
        node
        for node in ast.parse(text).body
        if isinstance(node, ast.ClassDef)
        and not any(re.search("Output|Cache|TypedDict", ast.unparse(base)) for base in node.bases)
    ]
    modules = {
        name
        for cls in classes
        for method in cls.body
        if getattr(method, "name", None) == "__init__"
        for name in submodule_names(method)
    }
    # These heads are defined outside the file.
    modules |= {"score", "qa_outputs"} if "GenericFor" in text else set()
    names = [cls.name for cls in classes if not cls.name.endswith("PreTrainedModel")]
    prefix = os.path.commonprefix(names)  # noqa: RUF071 - these are not paths
    entry = {
        "prefix": prefix,
        "classes": " ".join(name.removeprefix(prefix) for name in names),
        "modules": " ".join(sorted(modules)),
    }
    if re.search(r"\bAuto\w+\.from_config|load_backbone|from \.\.(?!auto)\w+\.modeling", text):
        entry["is_composite"] = True
    return entry


def architectures(transformers):
    types, files, found = model_types(transformers), {}, {}
    for path in sorted(transformers.glob("models/*/modeling_*.py")):
        text = path.read_text()
        for cls in re.findall(r"^class (\w+)\(", text, re.MULTILINE):
            files.setdefault(cls, (path, text))
    first = {}
    # The type that a folder is named after comes before the others that share its file.
    folders = {path.parent.name for path, _ in files.values()}
    for kind, cls in sorted(types.items(), key=lambda pair: (pair[0] not in folders, pair[0])):
        if cls in files:
            path, text = files[cls]
            # Types that share a file refer to the first of them.
            found[kind] = first.get(path) or describe(text)
            first.setdefault(path, kind)
    return found


def lora_defaults():
    """Return the model types for which PEFT chooses LoRA's target modules."""
    for node in ast.parse(source("peft", "utils/constants.py").read_text()).body:
        if ast.unparse(node).startswith("TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING ="):
            return " ".join(sorted(key.value for key in node.value.keys))
    raise SystemExit("PEFT no longer has TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.")


def render():
    rows = (
        f"{json.dumps(k)}: {json.dumps(v)}"
        for k, v in architectures(source("transformers")).items()
    )
    head = {name: metadata.version(name) for name in ("transformers", "peft")}
    text = json.dumps({**head, "lora_defaults": lora_defaults()})[:-1]
    text += ', "types": {\n' + ",\n".join(rows) + "\n}}\n"
    return {ROOT / "zdoctor" / "facts" / "architectures.json": text}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
