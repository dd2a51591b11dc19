"""Classify a file by its name and its keys: a DeepSpeed config, a shell script and so on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from zdoctor.facts import facts
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import Map, Seq, Unparsable

SUFFIXES = {
    **dict.fromkeys((".json", ".hjson", ".jsonc"), "json"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".sh", ".bash", ".sbatch", ".slurm", ".sub", ".job", ".pbs"), "shell"),
    ".py": "python",
}
SUBCOMMANDS = ("fit", "validate", "test", "predict")
_DEEPSPEED_KEYS = ("zero_optimization", "train_micro_batch_size_per_gpu", "steps_per_print")
_HF_KEYS = {
    "base_model",
    "model_name_or_path",
    "num_train_epochs",
    "per_device_train_batch_size",
    "output_dir",
}
_HF_TRAINING_KEYS = {"learning_rate", "num_train_epochs", "per_device_train_batch_size", "do_train"}
_ESPNET_KEYS = {"use_deepspeed", "optim_conf", "encoder_conf", "max_epoch", "batch_bins"}
_DECISIVE_KEYS = (
    *("zdoctor", "distributed_type", "compute_environment", "num_processes", "defaults"),
    *("_target_", "trainer", "seed_everything", "class_path", "gradient_clipping"),
)
_JSON_KEY = re.compile(r"(?:^|[{,])[ \t]*[\"']?(\w+)[\"']?[ \t]*:", re.MULTILINE)


def syntax_of(path: str, files: Files) -> str:
    """Return "json", "yaml", "shell" or "python", by the suffix or else by the first line."""
    if known := SUFFIXES.get(os.path.splitext(path)[1].lower()):
        return known
    start = files.display_text(path).lstrip()[:200]
    if start.startswith("#!"):
        return "python" if "python" in start.partition("\n")[0] else "shell"
    return "json" if start.startswith(("{", "//")) else "yaml"


def kind_of(path: str, files: Files) -> str:
    """Return the file's kind, which is one of the `kind` values of the JSON report.

    A file that cannot be parsed is classified by the keys that a text search finds in it.
    """
    syntax = syntax_of(path, files)
    if syntax in ("python", "shell"):
        return syntax
    text = files.display_text(path)
    if not _may_be_a_config(text, syntax):
        return "other"
    try:
        root = files.tree(path, "hjson" if syntax == "json" else "yaml")
    except Unparsable:
        pattern = _JSON_KEY if syntax == "json" else re.compile(r"^(\w+):", re.MULTILINE)
        return _kind_from_keys(set(pattern.findall(text)), None, text, syntax)
    if not isinstance(root, Map):
        return "other"
    return _kind_from_keys({str(key) for key, _ in root.entries()}, root, text, syntax)


def _may_be_a_config(text: str, syntax: str) -> bool:
    """Rule out most other files without parsing them, since a repository can have thousands."""
    # DeepSpeed's keys are recognized even if they are misspelled.
    if syntax == "json" and re.search("train|batch|zero|16|optim|deepspeed", text):
        return True
    names = (*_DECISIVE_KEYS, *_HF_TRAINING_KEYS, *_ESPNET_KEYS, *_DEEPSPEED_KEYS)
    return any(name in text and re.search(rf"{name}[\w.+]*[\"']?\s*:", text) for name in names)


def _kind_from_keys(keys: set[str], root: Map | None, text: str, syntax: str) -> str:
    """Classify a config by its top-level keys. `root` is None if it could not be parsed."""
    if "zdoctor" in keys:
        return "zdoctor"
    if (
        keys & {"distributed_type", "compute_environment"}
        or {"num_processes", "num_machines"} <= keys
    ):
        return "accelerate"
    # A GitHub workflow also has a `defaults` key, but there it is not a list.
    has_defaults = "defaults" in keys and (root is None or isinstance(root.node("defaults"), Seq))
    if has_defaults or re.search(r"\b_target_[\"']?\s*:", text):
        return "hydra"
    if syntax == "json" and _is_deepspeed(keys, root):
        return "deepspeed"
    if _is_lightning_cli(root) if root else keys & {"trainer", "seed_everything"}:
        return "lightning-cli"
    if keys & {"model", "data", *SUBCOMMANDS} and "class_path" in text:
        return "lightning-cli"
    if keys & _HF_KEYS and keys & _HF_TRAINING_KEYS:
        return "hf-trainer"
    return "espnet" if keys & _ESPNET_KEYS else "other"


def _is_deepspeed(keys: set[str], root: Map | None) -> bool:
    first_keys = sorted(keys)[:200]
    if {*first_keys} & {*_DEEPSPEED_KEYS} or any(
        _resembles(k, _DEEPSPEED_KEYS) for k in first_keys
    ):
        return True
    # Other tools also use train_batch_size and fp16, but beside keys that DeepSpeed does not have.
    recognized = keys & {
        *facts("deepspeed")["sections"][""]["keys"],
        *facts("deepspeed")["removed"],
    }
    if root is None:
        return bool(keys & {"train_batch_size", "fp16", "bf16"}) and len(recognized) > 1
    has_block = any(isinstance(root.node(key), Map) for key in ("fp16", "bf16", "bfloat16"))
    optimizer = root.node("optimizer")
    has_block |= isinstance(optimizer, Map) and {"type", "params"} <= set(optimizer.slots)
    has_typical_key = has_block or keys & {"train_batch_size", "gradient_clipping"}
    return bool(has_typical_key) and 2 * len(recognized) >= len(keys)


def _is_lightning_cli(root: Map) -> bool:
    sections = [root, *(root.node(name) for name in SUBCOMMANDS)]
    for section in (node for node in sections if isinstance(node, Map)):
        trainer = section.node("trainer")
        if isinstance(trainer, Map):
            names = [str(key).rstrip("+") for key, _ in trainer.entries()][:100]
            valid = facts("lightning")["trainer"]
            recognized = [name for name in names if name in valid or _resembles(name, valid)]
            if recognized and 3 * len(recognized) >= len(names):
                return True
        if "seed_everything" in section.slots:
            return True
        if any(str(key).startswith("trainer.") for key, _ in section.entries()):
            return True
    return False


def _resembles(key: str, valid: Iterable[str]) -> bool:
    import difflib  # Most files are recognized by an exact key, and do without this import.

    return bool(difflib.get_close_matches(key, valid, 1, 0.85))
