"""Models LightningCLI, which builds a Trainer and a module from its config and runs them."""

from __future__ import annotations

import re

from zdoctor.frontends import optimizers, read
from zdoctor.frontends.file_types import SUBCOMMANDS
from zdoctor.frontends.lightning.arguments import ASSUMED_CLASS
from zdoctor.frontends.lightning.cli_config import CLASS_KEYS, LayeredConfig
from zdoctor.frontends.lightning.cli_keys import unknown_keys
from zdoctor.frontends.lightning.names import is_a
from zdoctor.frontends.lightning.stub import LightningStub
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.command_line import CommandLine
from zdoctor.interpreter.python.objects import Arguments, Class, External, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth, unknown
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Location
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Scalar,
    Seq,
    Slots,
    UnknownNode,
    is_none,
    one_or_many,
    text_of,
    unseen_slots,
)

# jsonargparse finds a class by its bare name among the imported subclasses of the right base.
_PACKAGE_OF = {
    "callbacks": "lightning.pytorch.callbacks",
    "strategy": "lightning.pytorch.strategies",
    "optimizer": "torch.optim",
    "lr_scheduler": "torch.optim.lr_scheduler",
}
_LITERAL = re.compile(r"true|false|null|-?\d{1,30}", re.IGNORECASE)


class CliStub(PackageStub):
    """Runs the subcommand of each `LightningCLI(...)` that a script constructs.

    `awaits_config` is true if the CLI was given no arguments, so that the caller should pair the
    script with a config file.
    """

    def __init__(self, program: Program, lightning: LightningStub) -> None:
        self._program, self._interpreter, self._lightning = program, program.interpreter, lightning
        self.awaits_config = False

    def constructed(self, instance: Instance) -> None:
        if not is_a(instance, "LightningCLI"):
            return
        given, program = instance.arguments, self._program
        layers = LayeredConfig(program.references, instance.at or Location(program.entry))
        for key in ("default_config_files", "fit.default_config_files"):
            entry = read.lookup(given.node("parser_kwargs"), key)
            for reference in entry.node.items if entry and isinstance(entry.node, Seq) else ():
                # A default file that does not exist is skipped.
                if program.references.locate(reference, program.entry):
                    layers.add_file(reference)
        fixed = given.node("args")
        line = CommandLine.split(
            fixed.items if isinstance(fixed, Seq) else program.start.words or []
        )
        if isinstance(fixed, Map):
            layers.add_tree(fixed)
        layers.add_flags(line)
        self.awaits_config = not (program.start.words or isinstance(fixed, Map | Seq))
        words = {text_of(word) for word in line.positional}
        self._run(layers, instance, next((name for name in SUBCOMMANDS if name in words), "fit"))

    def run_config(self, path: str) -> None:
        """Describe a LightningCLI config whose script was not found, as if `fit` ran it."""
        layers = LayeredConfig(self._program.references, Location(path))
        layers.add_file(Scalar(path, Location(path)))
        if layers.unseen is None:
            self._run(layers, None, "fit")

    def _run(self, layers: LayeredConfig, cli: Instance | None, command: str) -> None:
        """Build the objects in the config and run `command`. `cli` is None without a script."""
        config, given = layers.root, cli.arguments if cli else Arguments(None)
        if layers.unseen:
            config = Map(config.at, Slots([(MORE, Entry(None, layers.unseen))]))
        # A subclass may add options and link arguments, and neither is interpreted.
        is_plain = cli is None or not isinstance(cli.cls, Class)

        seed = (
            config.node("seed_everything") or given.node("seed_everything_default") or Scalar(True)
        )
        if not (isinstance(seed, Scalar) and (seed.value is False or seed.value is None)):
            self._program.record("seed", "seed", seed.at, by_rank=False)
        trainer = self._build_trainer(config, given)
        self._lightning.hparams_come_from_config = True
        model = self._build_component(config, "model", given.node("model_class", 0), is_plain)
        data = self._build_component(config, "data", given.node("datamodule_class", 1), is_plain)
        self._lightning.hparams_come_from_config = False
        if model is None:
            needs = "the LightningModule: also pass the script that calls LightningCLI"
            model = UnknownNode(config.at, needs)

        if isinstance(trainer, Instance):
            if cli is None:
                trainer.slots[ASSUMED_CLASS] = Entry(None, Scalar(True))
            self._lightning.skip_implicit_fit(trainer)
        call = Arguments(config.at, [model])
        call.keywords.slots["datamodule"] = Entry(None, data or Scalar(None))
        call.keywords.slots.update(item for item in config.entries() if item[0] == "ckpt_path")
        if not is_a(trainer, "Trainer"):
            setup = self._program.new_setup("lightning", config.at)
            setup.engine = read.unknown(trainer)
        elif command == "fit":
            setup = self._lightning.fit(trainer, call)
            self._replace_optimizer(config, given, setup)
        else:
            setup = self._lightning.evaluate(trainer, command, call)
        setup.stray_keys += unknown_keys(layers.root)
        setup.duplicate_keys += layers.duplicates

    def _build_trainer(self, config: Map, given: Arguments) -> Node:
        arguments = Arguments(config.at)
        defaults, section = given.node("trainer_defaults"), config.get("trainer")
        if isinstance(defaults, Map):
            arguments.keywords.slots.update(self._to_arguments(defaults))
        callbacks = arguments.node("callbacks")
        if section and not is_none(section.node):
            arguments.at = section.at
            if not isinstance(section.node, Map):
                arguments.keywords.slots.clear()
            arguments.keywords.slots.update(self._to_arguments(section.node))
        # Callbacks in `trainer_defaults` are added to those in the config, not replaced by them.
        listed = arguments.node("callbacks")
        if callbacks and listed and listed is not callbacks:
            both = one_or_many(listed) + one_or_many(callbacks)
            arguments.keywords.slots["callbacks"] = Entry(listed.at, Seq(listed.at, both))
        cls = given.node("trainer_class") or External("lightning.pytorch.Trainer")
        return self._interpreter.call(cls, arguments)

    def _build_component(
        self, config: Map, key: str, cls: Node | None, trusts_defaults: bool
    ) -> Node | None:
        """Build the module (`key` is "model") or the datamodule ("data"), if there is one."""
        entry = config.get(key)
        section = entry.node if entry and not is_none(entry.node) else Map(config.at)
        if text_of(section) or (isinstance(section, Map) and "class_path" in section.slots):
            return self._instantiate(section, key, trusts_defaults)
        if cls is None or is_none(cls):
            return None
        return self._call(cls, self._to_arguments(section), section.at, trusts_defaults)

    def _replace_optimizer(self, config: Map, given: Arguments, setup: Setup) -> None:
        """Apply the config's top-level `optimizer`, which overrides `configure_optimizers`."""
        entry, automatic = config.slots.get("optimizer"), given.node("auto_configure_optimizers")
        if entry is None or is_none(entry.node) or (automatic and not truth(automatic)):
            return
        optimizer = self._instantiate(entry.node, "optimizer")
        setup.replaced_optimizer = setup.code_optimizer
        setup.code_optimizer = optimizers.describe(optimizer)
        setup.code_optimizer_runs_on_cpu = optimizers.runs_on_cpu(optimizer)
        setup.optimizer_count = Known(1, entry.at)
        scheduler = config.get("lr_scheduler")
        has_scheduler = scheduler is not None and not is_none(scheduler.node)
        setup.scheduler_count = Known(int(has_scheduler), scheduler.at if scheduler else None)

    def _to_arguments(self, section: Node) -> Slots:
        """Return a config section as keyword arguments, with each `class_path` instantiated."""
        if not isinstance(section, Map):
            return unseen_slots(unknown(section.at, section))
        return Slots(
            (k, e._replace(node=self._resolve(e.node, str(k)))) for k, e in section.slots.items()
        )

    def _resolve(self, node: Node, key: str) -> Node:
        self._interpreter.tick()
        text = text_of(node)
        if text is not None and "${" in text:
            return UnknownNode(node.at, f"the value of {text} at {node.at}")
        if (isinstance(node, Map) and "class_path" in node.slots) or (text and key == "callbacks"):
            return self._instantiate(node, key)
        if isinstance(node, Seq):
            return Seq(node.at, [self._resolve(item, key) for item in node.items])
        if isinstance(node, Map):
            return Map(node.at, self._to_arguments(node))
        # jsonargparse parses a string again if the argument has another type.
        is_inline_config = key == "config" and (text or "").startswith("{")
        if is_inline_config or (text and _LITERAL.fullmatch(text)):
            return read.typed(node)
        return node

    def _instantiate(self, spec: Node, key: str, trusts_defaults: bool = True) -> Node:
        path = text_of(spec.node("class_path") if isinstance(spec, Map) else spec)
        if not path or "${" in path:
            return UnknownNode(spec.at)
        arguments = Slots()
        for name in CLASS_KEYS[1:]:
            if isinstance(spec, Map) and (section := spec.node(name)) and not is_none(section):
                arguments.update(self._to_arguments(section))
        at = spec.slots["class_path"].at if isinstance(spec, Map) else spec.at
        return self._call(self._find_class(path, key, at), arguments, at, trusts_defaults)

    def _find_class(self, path: str, key: str, at: Location | None) -> Node:
        importer = self._interpreter.importer
        module, _, name = path.rpartition(".")
        if module == "__main__" or not module:
            for scope in importer.modules.values():
                if isinstance(found := scope.node(name), Class):
                    return found
            return External(f"{_PACKAGE_OF[key]}.{name}" if key in _PACKAGE_OF else name, at)
        source = importer.module(module, at or Location(self._program.entry))
        return self._interpreter.attribute(source, name, at)

    def _call(self, cls: Node, given: Slots, at: Location | None, trusts_defaults: bool) -> Node:
        """Instantiate `cls`. Unless `trusts_defaults`, any argument not in `given` is unknown."""
        if not trusts_defaults:
            linked = UnknownNode(at, "the arguments that the LightningCLI subclass links or sets")
            given.setdefault(MORE, Entry(at, linked))
        return self._interpreter.call(cls, Arguments(at, keywords=Map(at, given)))
