"""Read ESPnet's training YAML and the flags of its `*_train` commands."""

from __future__ import annotations

import re

from zdoctor.facts import facts
from zdoctor.frontends import read
from zdoctor.frontends.deepspeed.config import read_config
from zdoctor.frontends.flags import read_flags
from zdoctor.frontends.launchers.context import LaunchContext, set_size
from zdoctor.frontends.workspace import GPUS_NEEDED, Workspace
from zdoctor.model.setup import Optimizer, Setup, UnknownKey
from zdoctor.model.spelling import is_typo_of
from zdoctor.model.values import Known, Location, Value, convert, or_default
from zdoctor.parsers.tree import Map, Node

COMMAND = re.compile(r"espnet2[./]bin[./](\w+)_train(\.py)?$")


def read_file(path: str, workspace: Workspace) -> Setup:
    """Read an ESPnet config that no command names."""
    return read_espnet(path, LaunchContext(), workspace)


def read_espnet(path: str | None, context: LaunchContext, workspace: Workspace) -> Setup:
    """Return the setup of an ESPnet job.

    `path` is a config that is checked alone. If it is None, the command's `--config` is read.
    """
    references, flags = context.references(workspace), read_flags(context.words or [])
    file: Node = Map(flags.at)
    if path:
        file = workspace.parse(path, "espnet", "pyyaml")
    elif reference := flags.slots.get("config"):
        file = references.config(reference, "espnet", "pyyaml")
    setup = context.new_setup("espnet", Location(path) if path else file.at, workspace)
    if not isinstance(file, Map):
        return setup
    setup.duplicate_keys += read.duplicates(file, "yaml")
    _check_keys(file, setup)
    # A recipe passes many flags. Those that cannot be resolved concern the data and not the
    # training settings, so they are dropped here and do not make the config unknown.
    given = read.overlay(file, Map(None, type(flags.slots)(flags.entries())))
    arguments = setup.arguments = read.settings(given)
    if (other := given.get("lightning_conf")) and other.at:
        workspace.unchecked[other.at.path] = (
            "zdoctor does not check its lightning_conf, which configures a Lightning Trainer"
        )
    script = context.launcher.script if context.launcher else None
    if isinstance(script, Known) and (found := COMMAND.search(script.value)):
        setup.traits["espnet-task"] = Known(found[1], script.at)
    set_size(setup, workspace.world_size(_world_size(setup)))

    is_on = or_default(arguments.flag("use_deepspeed"), False)
    setup.engine = convert(is_on, lambda on: "deepspeed" if on else "ddp")
    lr = arguments.number("optim_conf.lr")
    setup.code_optimizer = convert(arguments.text("optim"), lambda name: Optimizer(name, lr, {}))
    setup.code_schedule = arguments.text("scheduler")
    setup.asked_accumulation = arguments.integer("accum_grad")
    setup.accumulation = or_default(setup.asked_accumulation, 1)
    setup.clip_value = or_default(arguments.number("grad_clip"), 5.0)
    setup.precision = convert(arguments.flag("use_amp"), lambda on: "autocast" if on else "fp32")
    if (
        isinstance(is_on, Known)
        and is_on.value
        and (entry := read.non_null(given.get("deepspeed_config")))
    ):
        setup.config_given_at = entry.at
        read_config(references.config(entry, "deepspeed", "json"), setup, workspace, "json")
    return setup


def _world_size(setup: Setup) -> Value[int]:
    gpus = setup.arguments.integer("ngpu")
    is_one_node = not {"dist_world_size", "dist_launcher", "dist_rank"} & set(setup.arguments)
    if (
        setup.launcher
        and setup.launcher.tool == "python"
        and isinstance(gpus, Known)
        and is_one_node
    ):
        return convert(gpus, lambda count: max(count, 1))
    return GPUS_NEEDED


def _check_keys(file: Map, setup: Setup) -> None:
    """Record the unknown keys that look like typos.

    Other unknown keys may be valid, because ESPnet's tasks change from version to version.
    """
    valid = tuple(facts("espnet")["keys"])
    for key, entry in file.entries():
        name = str(key)
        if name not in valid and (
            name.replace("-", "_") in valid
            or any(is_typo_of(name, v) for v in valid if v not in file.slots)
        ):
            setup.stray_keys.append(UnknownKey(name, entry.at, "", "ESPnet", "doubtful", valid))
