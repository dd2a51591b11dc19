"""Read training arguments from a YAML recipe or from flags, when the script is not available."""

from __future__ import annotations

import ast
import re
from functools import lru_cache

from zdoctor.facts import facts, history
from zdoctor.frontends import read, signatures
from zdoctor.frontends.flags import read_flags, typed
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.transformers.arguments import fill_setup, with_defaults
from zdoctor.frontends.transformers.fsdp import TRANSLATED
from zdoctor.frontends.transformers.keys import check_choices, check_config_file, resolve_flags
from zdoctor.frontends.transformers.names import is_arguments_name
from zdoctor.frontends.transformers.saving import saving
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Location, known_or
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import (
    Entry,
    Map,
    Node,
    NotAnalyzed,
    Scalar,
    Slots,
    UnknownNode,
    Unparsable,
    text_of,
)

_AXOLOTL_NAMES = {
    "micro_batch_size": "per_device_train_batch_size",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
}
# Axolotl chooses these values itself if they are not given.
_AXOLOTL_DERIVES = ("max_grad_norm", "warmup_steps", "max_steps", "weight_decay", "fp16")
_TRL_SCRIPT = re.compile(r"(?:.*/)?trl[./]scripts[./](\w+)(?:\.py)?")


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
    classes = _trl_classes(context, workspace)
    dialect = "pyyaml" if classes else "yaml"
    file: Node = (
        workspace.parse(path, "hf-trainer", "json" if path.endswith(".json") else dialect)
        if path
        else Map(at)
    )
    setup = context.new_setup("transformers", at, workspace)
    if not isinstance(file, Map):
        return setup
    setup.duplicate_keys += read.duplicates(file, "yaml")
    config = Map(at, Slots((k, e._replace(node=typed(str(k), e.node))) for k, e in file.entries()))
    cls = user_keys = None
    if classes:
        given = _read_trl_arguments(classes, config, flags, context, workspace)
        cls = next(filter(is_arguments_name, classes), None)
        check_choices(given, workspace)
    elif "base_model" in (given := read.overlay(config, flags)).slots:
        _translate_axolotl(given)
        user_keys = {argument: key for key, argument in _AXOLOTL_NAMES.items()}
    else:
        _check_names(given, setup, workspace)
    given = with_defaults(given, cls, workspace, user_keys)
    fill_setup(given, context, context.references(workspace), setup)
    setup.saving = saving(setup.arguments)
    if cls:
        from zdoctor.frontends.trl.command import describe_command

        describe_command(cls, given, setup, context, workspace)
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


def _check_names(given: Map, setup: Setup, workspace: Workspace) -> None:
    """Record dated keys and likely typos. Any other key may be one of the script's own fields."""
    if signature := signatures.find("transformers.TrainingArguments", workspace, given.at):
        consumer = signatures.consumer_of("TrainingArguments", [signature], fate="doubtful")
        found = consumer._replace(shares_keys=True).faults(given, workspace)
        signatures.add_faults((key for key in found if not _is_read(key.name, workspace)), setup)


def _is_read(key: str, workspace: Workspace) -> bool:
    """Return whether the checked jobs' own code has a field or reads an attribute of this name.

    The file is then likely to be that code's config, and the key never to reach Transformers.
    """
    files, scripts = workspace.files, (p for p, kind in workspace.kinds.items() if kind == "python")
    return any(
        key.encode() in files.read_bytes(p) and key in _attributes(p, files) for p in scripts
    )


@lru_cache(maxsize=64)
def _attributes(path: str, files: Files) -> set[str]:
    try:
        nodes = list(ast.walk(files.python(path)))
    except (Unparsable, NotAnalyzed):
        return set()
    fields = (node.target for node in nodes if isinstance(node, ast.AnnAssign))
    names = {field.id for field in fields if isinstance(field, ast.Name)}
    return names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def _trl_classes(context: LaunchContext, workspace: Workspace) -> list[str]:
    """Return the dataclasses of the launched script, if it is one that TRL ships."""
    if not (launcher := context.launcher):
        return []
    program = known_or(launcher.script, "")
    if program == "trl" and context.words:
        command = text_of(context.words[0])
    elif script := _TRL_SCRIPT.fullmatch(program):
        command = script[1]
    else:
        return []
    version = workspace.version_of("trl", launcher.at).version
    return sorted(history.table(f"trl {command}", version) or ())


def _read_trl_arguments(
    classes: list[str], config: Map, flags: Map, context: LaunchContext, workspace: Workspace
) -> Map:
    """Validate the flags and the config file of a TRL script, and return them merged."""
    found = [signatures.find(cls, workspace, flags.at) for cls in classes]
    consumer = signatures.consumer_of("trl", filter(None, found), ["config"])
    consumer = consumer._replace(shares_keys=None in found)
    # The scripts drop what they do not know, but the command hands it to a launcher that fails.
    if context.launcher and known_or(context.launcher.script, "") != "trl":
        consumer = consumer._replace(fate="ignored")
    flags = resolve_flags(flags, consumer)
    consumer.check(flags, workspace.faults, workspace)
    # The `trl` command passes the file's other keys on to its launcher.
    launchers = facts("launchers")
    others = [
        dest.rstrip("=") for tool in ("accelerate", "torchrun") for dest in launchers[tool].values()
    ]
    valid = [*consumer.valid, *others, "accelerate_config", "env"]
    check_config_file(config, consumer._replace(valid=valid), workspace)
    return read.overlay(config, flags)
