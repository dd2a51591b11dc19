"""Read an Accelerate config or launch command whose training script is not available."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.accelerate import config, plugins
from zdoctor.frontends.deepspeed.config import read_config
from zdoctor.frontends.launchers import topology
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.launch import Launcher
from zdoctor.model.settings import Settings
from zdoctor.model.setup import Setup
from zdoctor.model.values import ABSENT, Known, Location
from zdoctor.parsers.tree import Map


def read_file(path: str, workspace: Workspace) -> Setup:
    """Read an Accelerate config that no launch command names."""
    file = workspace.parse(path, "accelerate", "json" if path.endswith(".json") else "pyyaml")
    options = config.flatten(file, workspace)
    empty = Settings()
    # Command-line flags may still override the file, so the launch is marked as uncertain.
    launcher = Launcher(
        "accelerate",
        Location(path),
        read.settings(options),
        ABSENT,
        empty,
        empty,
        empty,
        False,
    )
    launcher = topology.accelerate(launcher, options)
    size = topology.world_size(launcher)
    return build_setup(
        LaunchContext(launcher, world_size=size, accelerate=options, accelerate_file=file),
        workspace,
    )


def build_setup(context: LaunchContext, workspace: Workspace) -> Setup:
    """Return the setup that Accelerate's options alone determine."""
    options = context.accelerate or Map(None)
    setup = context.new_setup(None, options.at, workspace)
    setup.engine = config.engine(options)
    setup.precision = read.value(options.get("mixed_precision"), read.text)
    if isinstance(setup.engine, Known) and setup.engine.value == "deepspeed":
        given = plugins.deepspeed_config(options, None, context.references(workspace), setup)
        read_config(plugins.with_precision(given, setup.precision), setup, workspace, "json")
    elif isinstance(setup.engine, Known) and setup.engine.value.startswith("fsdp"):
        plugins.read_fsdp(options, setup)
    return setup
