"""Model `@hydra.main`, `hydra.utils.instantiate` and OmegaConf's functions."""

from __future__ import annotations

import os

from zdoctor.frontends import read
from zdoctor.frontends.hydra.compose import Composer, merged
from zdoctor.frontends.hydra.interpolate import UnresolvedNode, resolved
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.command_line import CommandLine
from zdoctor.interpreter.python.objects import Arguments, External, Function, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.values import Location
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, Seq, UnknownNode, text_of

_HYDRA_KEYS = ("_target_", "_partial_", "_recursive_", "_convert_", "_args_")
_FLAGS = {
    "--config-name": "config_name",
    "-cn": "config_name",
    "--config-path": "config_path",
    "-cp": "config_path",
}


class HydraStub(PackageStub):
    """Composes the config of a `@hydra.main` function, and instantiates `_target_` sections."""

    def __init__(self, program: Program) -> None:
        self._program, self._interpreter = program, program.interpreter
        self._mains: dict[Node, tuple[Function, Instance]] = {}

    def decorate(self, decorator: Node, function: Function) -> Node | None:
        if not (isinstance(decorator, Instance) and decorator.cls.name == "hydra.main"):
            return None
        main = Instance(External("hydra.Main"), function.at)
        main.slots["__wrapped__"] = Entry(function.at, function)
        self._mains[main] = function, decorator
        return main

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if owner not in self._mains or name != "__call__":
            return None
        function, decorator = self._mains[owner]
        config = next(iter(arguments.positional), None) or self._compose(decorator)
        self._program.omegaconf_objects.add(config)
        return self._interpreter.call(function, Arguments(arguments.at, [config]))

    def call(self, name: str, arguments: Arguments) -> Node | None:
        first, last = next(iter(arguments.positional), None), name.rpartition(".")[2]
        if name.startswith("hydra.") and last in ("instantiate", "call") and first:
            rest = Arguments(arguments.at, arguments.positional[1:], arguments.keywords)
            return self.instantiate(first, rest)
        is_empty = first is None or (isinstance(first, Seq) and not first.slots)
        if name.startswith("omegaconf.") and last in ("create", "from_dotlist") and is_empty:
            return Map(arguments.at) if last == "from_dotlist" or not arguments.nodes() else None
        if not (name.startswith("omegaconf.") and first):
            return None
        result = self._omegaconf(last, first, arguments)
        if last in ("to_container", "to_object"):
            self._program.omegaconf_objects.discard(first)
        elif result and last in ("load", "merge", "create", "DictConfig"):
            self._program.omegaconf_objects.add(result)
        return result

    def _omegaconf(self, last: str, first: Node, arguments: Arguments) -> Node | None:
        if last == "load":
            return resolved(self._program.open(first, "yaml"))
        if last == "merge":
            for layer in arguments.positional[1:]:
                first = merged(first, layer if isinstance(layer, Map) else UnknownNode(layer.at))
            return first
        if last in ("resolve", "set_struct", "to_yaml", "open_dict"):
            return UnknownNode(arguments.at)
        return first if last in ("create", "to_container", "to_object", "DictConfig") else None

    def instantiate(self, config: Node, extra: Arguments | None = None) -> Node:
        """Interpret `hydra.utils.instantiate(config)`, with `extra` as its other arguments."""
        self._interpreter.tick()
        if isinstance(config, UnresolvedNode) and self._is_final(config):
            self._program.workspace.faults.unresolved.append(config.fault)
        if isinstance(config, Seq):
            return Seq(config.at, [self.instantiate(item) for item in config.items])
        if not isinstance(config, Map):
            return config
        given = (
            read.overlay(config, extra.keywords)
            if extra and MORE not in extra.keywords.slots
            else config
        )
        recurses = truth(given.slots["_recursive_"].node) if "_recursive_" in given.slots else True
        keywords = Map(config.at)
        for key, entry in given.slots.items():
            if key not in _HYDRA_KEYS:
                is_data = not extra or key not in extra.keywords.slots
                keywords.slots[key] = (
                    entry._replace(node=self.instantiate(entry.node))
                    if recurses and is_data
                    else entry
                )
        if "_target_" not in given.slots:
            return keywords
        at = given.slots["_target_"].at
        module, _, name = (text_of(given.node("_target_")) or "").rpartition(".")
        if not module:
            return UnknownNode(at)
        source = self._interpreter.importer.module(module, at or Location(self._program.entry))
        target = self._interpreter.attribute(source, name, at)
        listed = given.slots["_args_"].node if "_args_" in given.slots else None
        positional = (extra and extra.positional) or (
            listed.items if isinstance(listed, Seq) else []
        )
        positional = [self.instantiate(item) for item in positional]
        if "_partial_" in given.slots and truth(given.slots["_partial_"].node):
            return self._interpreter.call(
                External("functools.partial"), Arguments(at, [target, *positional], keywords)
            )
        return self._interpreter.call(target, Arguments(at, positional, keywords))

    def _is_final(self, value: UnresolvedNode) -> bool:
        """Return whether neither the script nor an unseen command line can still set the value."""
        program, launcher = self._program, self._program.start.launcher
        if self._interpreter.context.guards or program.may_have_used(
            f"{value.key}=*", "omegaconf*.merge*", "omegaconf*.update", "merge_with*"
        ):
            return False
        is_command_known = program.start.words is not None and not (
            launcher and launcher.takes_more_arguments
        )
        return is_command_known or "???" not in value.fault.message

    def _compose(self, decorator: Instance) -> Node:
        at, words = decorator.at or Location(self._program.entry), self._program.start.words or []
        given = {
            key: decorator.arguments.node(key, n)
            for n, key in enumerate(("config_path", "config_name"))
        }
        for flag in CommandLine.split(words).flags:
            if flag.name in _FLAGS:
                given[_FLAGS[flag.name]] = flag.value
        folder, name = text_of(given["config_path"] or Scalar("")), text_of(given["config_name"])
        if (
            folder is None
            or name is None
            or self._program.may_have_used("ConfigStore.*", "*SearchPathPlugin")
        ):
            return UnknownNode(
                at,
                f"the config of @hydra.main at {at}: zdoctor composes it only if config_path and "
                "config_name are known, and neither ConfigStore nor a searchpath is used",
            )
        root = os.path.join(os.path.dirname(at.path), folder)
        return resolved(
            Composer(root, self._program.workspace, is_complete=True).compose(name, words, at)
        )
