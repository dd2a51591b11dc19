"""Read training arguments from a YAML recipe or from flags, when the script is not available."""

from __future__ import annotations

from zdoctor.facts import facts, removals
from zdoctor.frontends import read
from zdoctor.frontends.flags import read_flags, typed
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.transformers.arguments import fill_setup, with_defaults
from zdoctor.frontends.transformers.fsdp import TRANSLATED
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import RemovedKey, Setup, UnknownKey
from zdoctor.model.spelling import is_typo_of
from zdoctor.model.values import Known, Location
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Slots, UnknownNode, text_of

_AXOLOTL_NAMES = {
    "micro_batch_size": "per_device_train_batch_size",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
}
# Axolotl chooses these values itself if they are not given.
_AXOLOTL_DERIVES = ("max_grad_norm", "warmup_steps", "max_steps", "weight_decay", "fp16")


def read_file(path: str, workspace: Workspace) -> Setup:
    """Read a recipe that no command names."""
    return read_recipe(path, LaunchContext(), workspace)


def read_recipe(path: str | None, context: LaunchContext, workspace: Workspace) -> Setup:
    """Return the setup of a recipe, or of the command's flags alone if `path` is None.

    Flags and LLaMA-Factory's `key=value` words override the file.
    """
    words = context.words or []
    flags = read_flags(words)
    for word in words:
        key, is_pair, value = (text_of(word) or "").partition("=")
        if is_pair and key.isidentifier():
            flags.slots[key] = Entry(word.at, typed(key, Scalar(value, word.at)))
    at = Location(path) if path else flags.at
    file: Node = (
        workspace.parse(path, "hf-trainer", "json" if path.endswith(".json") else "yaml")
        if path
        else Map(at)
    )
    setup = context.new_setup("transformers", at, workspace)
    if not isinstance(file, Map):
        return setup
    setup.duplicate_keys += read.duplicates(file, "yaml")
    given = read.overlay(
        Map(at, Slots((k, e._replace(node=typed(str(k), e.node))) for k, e in file.entries())),
        flags,
    )
    user_keys = None
    if "base_model" in given.slots:
        _translate_axolotl(given)
        user_keys = {argument: key for key, argument in _AXOLOTL_NAMES.items()}
    else:
        _check_names(given, setup)
    given = with_defaults(given, is_plain=False, user_keys=user_keys)
    fill_setup(given, context, context.references(workspace), setup)
    checkpoint = setup.arguments["resume_from_checkpoint"]
    if isinstance(checkpoint, Known) and checkpoint.value:
        setup.traits["resumes"] = Known(True, checkpoint.at)
    return setup


def _translate_axolotl(given: Map) -> None:
    """Add to `given` the training arguments that its Axolotl keys stand for."""
    given.slots[TRANSLATED] = Entry(None, Scalar(True))
    for key, argument in _AXOLOTL_NAMES.items():
        if entry := read.non_null(given.slots.get(key)):
            given.slots[argument] = entry
    for name in (
        *_AXOLOTL_DERIVES,
        "bf16",
        "gradient_accumulation_steps",
        "load_best_model_at_end",
    ):
        entry = read.non_null(given.slots.get(name))
        if entry is None or text_of(entry.node) == "auto":
            needs = f"the value of {name}, which Axolotl chooses at run time: set {name} explicitly"
            given.slots[name] = Entry(None, UnknownNode(None, needs))
    if (config := read.non_null(given.slots.get("fsdp_config"))) and isinstance(config.node, Map):
        given.slots["fsdp"] = read.non_null(given.slots.get("fsdp")) or Entry(
            config.at, Scalar(True)
        )
        version = Map(
            None,
            Slots(
                [("version", given.slots["fsdp_version"])] if "fsdp_version" in given.slots else []
            ),
        )
        given.slots["fsdp_config"] = config._replace(node=read.overlay(config.node, version))


def _check_names(given: Map, setup: Setup) -> None:
    """Record removed keys and likely typos. Any other key may be one of the script's own fields."""
    valid = tuple(facts("transformers")["arguments"])
    for key, entry in given.entries():
        if removal := removals.TRAINING_ARGUMENTS.get(str(key)):
            setup.removed_keys.append(
                RemovedKey(str(key), entry.at, "transformers", *removal, False)
            )
        elif key not in valid and any(
            is_typo_of(str(key), name) for name in valid if name not in given.slots
        ):
            setup.stray_keys.append(
                UnknownKey(str(key), entry.at, "", "TrainingArguments", "doubtful", valid)
            )
