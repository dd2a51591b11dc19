"""The state of one interpreted Python program, which all of its stubs share."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from zdoctor.frontends.code import InterpretedCode
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.workspace import GPUS_NEEDED, Workspace
from zdoctor.interpreter.python.builtin_functions import BuiltinFunctions
from zdoctor.interpreter.python.command_line import Argparse
from zdoctor.interpreter.python.data_methods import DataMethods
from zdoctor.interpreter.python.dynamic import DynamicCode
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import Arguments, Environment, Instance
from zdoctor.interpreter.python.stdlib import StandardLibrary
from zdoctor.interpreter.python.taint import TYPE_TEST, WORLD_SIZE, Several, rank, tainted
from zdoctor.model.actions import Action, Guard, Kind
from zdoctor.model.setup import Framework, Setup
from zdoctor.model.values import Absent, Known, Location, Unknown, Value, known_or
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Node,
    NotAnalyzed,
    Scalar,
    UnknownNode,
    Unparsable,
    rebuilt,
    text_of,
)

if TYPE_CHECKING:
    from zdoctor.model.object_spec import Parts

CONFIG_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"
_ENGINE_WORDS = re.compile(
    r"deepspeed|fsdp|ddp|distributed|strategy|zero_?(3|stage|optim|gather)|world_size|"
    r"num_processes|is_?(dir|file)",
    re.IGNORECASE,
)
_NEED_A_WRAPPER = (
    "missing-attribute",
    "method",
    "forward",
    "backward",
    "clip",
    "joint-save",
    "save-weights",
)
_VARIABLE_NEEDED = (
    "the value of an environment variable that the job reads: export it in the shell script that "
    "starts the job, and pass that script too"
)
_GLOBAL_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
_OTHER_RANK_VARIABLES = ("WORLD_SIZE", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")


class Program:
    """One run of a script in the abstract interpreter, with the setups and actions found so far.

    `entry` is the path of the script, or of the config if one is checked without its script.
    """

    def __init__(self, entry: str, start: LaunchContext, workspace: Workspace) -> None:
        self.entry, self.start, self.workspace = entry, start, workspace
        self.references = start.references(workspace)
        self.setups: list[Setup] = []
        # Config files that the program opens itself.
        self.opened: set[str] = set()
        # The configs that are OmegaConf objects, and not plain dictionaries.
        self.omegaconf_objects: set[Node] = set()
        # The actions that belong to no particular setup. Each new setup inherits them.
        self.actions: list[Action] = []
        self._recorded: set[object] = set()
        # Called with each action and each of its setups, every time that the action is reached.
        self.on_record: list[Callable[[Action, Setup], None]] = []
        self._guards_at_creation: dict[int, tuple[Guard, ...]] = {}

        self.environment = _environment(start, workspace)
        interpreter = self.interpreter = Interpreter(workspace.files, entry)
        interpreter.importer.environment = self.environment
        self.code = InterpretedCode(interpreter, workspace.files)
        self.argparse = Argparse(interpreter, start.words)
        interpreter.stubs += [
            DynamicCode(interpreter, lambda name: self.references.locate(name, entry)),
            BuiltinFunctions(interpreter),
            StandardLibrary(interpreter, self.open, self.references.written),
            DataMethods(interpreter.heap),
            self.argparse,
        ]

    def new_setup(self, framework: Framework | None, at: Location | None) -> Setup:
        """Create and register a setup that inherits the program's actions so far."""
        setup = self.start.new_setup(framework, at, self.workspace)
        setup.actions, setup.code, setup.mentions = list(self.actions), self.code, self.mentions
        if self.workspace.nodes and known_or(setup.nodes, None) != self.workspace.nodes:
            setup.nodes = Known(self.workspace.nodes)
        setup.has_script = not self.entry.lower().endswith((".yaml", ".yml", ".json"))
        self.setups.append(setup)
        self._guards_at_creation[id(setup)] = tuple(self.interpreter.context.guards)
        return setup

    def attach_object_specs(
        self, setup: Setup, trainer: Instance, callbacks: list[Node], loads: Node | None = None
    ) -> None:
        """Let a probe ask `setup` for the trainer's object specs, which are built on demand."""

        def parts() -> Parts:
            from zdoctor.frontends.object_specs import parts_of

            return parts_of(trainer, callbacks, self.interpreter, loads)

        setup.parts = parts

    def record(
        self,
        kind: Kind,
        name: str,
        at: Location | None,
        of: Iterable[Setup] | None = None,
        **details: object,
    ) -> None:
        """Record an action on the setups in `of`, or by default on every setup of the program."""
        self.interpreter.importer.depends_on_job()
        self.interpreter.limits.actions += kind not in ("break", "continue")
        context = self.interpreter.context
        loops = tuple(loop.at for loop in context.loops)
        action = Action(
            kind, name, at, tuple(context.guards), loops, tuple(context.within), details
        )
        key = (*action[:-2], *details.items())
        owners: list[Setup | None] = [None, *self.setups] if of is None else [*of]
        for setup in owners:
            if setup:
                for listener in self.on_record:
                    listener(action, setup)
            if (id(setup), key) not in self._recorded:
                self._recorded.add((id(setup), key))
                inherited = self._guards_at_creation.get(id(setup), ())
                # Where the model was wrapped under an unknown condition, any other condition may be
                # the opposite one, unless it is about the step, the data or the rank.
                may_be_unwrapped = kind in _NEED_A_WRAPPER and any(
                    g not in action.guards for g in inherited if not g.marks
                )
                tests = (
                    g.at
                    for g in action.guards
                    if g not in inherited
                    and ((may_be_unwrapped and not g.marks) or self._tests_engine(g))
                )
                actions = setup.actions if setup else self.actions
                actions.append(action._replace(doubted_at=next(tests, None)))

    def _tests_engine(self, guard: Guard) -> bool:
        """Return whether the guard is an undecided condition that may test the engine in use."""
        lines = self.workspace.files.lines(guard.at.path)[guard.at.line - 1 : guard.at.line + 4]
        test = re.split(r":\s*(#.*)?(\n|$)", "\n".join(lines), maxsplit=1)[0]
        return not guard.is_decided and (
            TYPE_TEST in guard.marks or bool(_ENGINE_WORDS.search(test))
        )

    def attempt(self, function: Node, arguments: Arguments) -> Node | None:
        """Call a function that the job's settings do not depend on, such as a callback's hook.

        If the call reaches an interpreter limit, list its file as not checked and return None.
        """
        results: list[Node] = []
        if not self.interpreter.attempt(
            lambda: results.append(self.interpreter.call(function, arguments))
        ):
            at = function.at or Location(self.entry)
            self.workspace.unchecked[at.path] = (
                f"the function on line {at.line} was checked only in part, because it is too long "
                "or complex to interpret"
            )
        return next(iter(results), None)

    def may_have_used(self, *names: str) -> bool:
        """Return whether the program may have used one of `names` so far. See `Setup.uses`."""
        return not isinstance(self.code.uses(names), Absent)

    def mentions(self, pattern: str) -> bool:
        """Return whether the source of any module loaded so far matches the regular expression."""
        files, modules = self.workspace.files, self.interpreter.importer.modules
        return any(files.mentions(path, pattern) for path in modules)

    def open(self, reference: Node, dialect: str) -> Node:
        """Load a config that the program opens itself, as a copy that the program may modify."""
        if text_of(reference):
            self.interpreter.importer.depends_on_job()
        path = self.references.locate(reference, self.entry)
        if not isinstance(path, str):
            document = self.references.documents.get(
                os.path.basename(str(getattr(reference, "value", "")))
            )
            return (
                self.references.load(reference, document.at, "", dialect)
                if document
                else path or UnknownNode(reference.at)
            )
        try:
            self.interpreter.tick(len(self.workspace.files.read_bytes(path)) // 20)
            tree = rebuilt(self.workspace.files.tree(path, dialect))
        except Unparsable as error:
            self.workspace.unparsable(error, "other")
            return UnknownNode(reference.at, f"the contents of {path}, which cannot be parsed")
        except NotAnalyzed:
            return UnknownNode(reference.at)
        self.opened.add(path)
        return tree


def count_node(count: Value[int], at: Location | None) -> Node:
    """Return what the program gets when it asks for its number of ranks or GPUs."""
    needs = count.needs if isinstance(count, Unknown) else GPUS_NEEDED.needs
    node = Scalar(count.value, at) if isinstance(count, Known) else Several(at, needs)
    return tainted(node, WORLD_SIZE)


def _environment(context: LaunchContext, workspace: Workspace) -> Environment:
    """Return the `os.environ` that the program sees, with the launcher's rank variables."""
    environment = Environment(None)
    # Only this variable is taken from zdoctor's environment. Any other may differ in the real job.
    environment.slots[CONFIG_VARIABLE] = Entry(None, Scalar(os.getenv(CONFIG_VARIABLE)))
    environment.slots.update(context.environment.items())
    if not context.is_one_process:
        for name in (*_GLOBAL_RANKS, *_LOCAL_RANKS):
            if not name.startswith(("SLURM", "OMPI")) or not context.has_launcher:
                environment.slots[name] = Entry(
                    None, rank(None, "global" if name in _GLOBAL_RANKS else "local", as_text=True)
                )
        if isinstance(size := workspace.world_size(context.world_size), Known):
            environment.slots["WORLD_SIZE"] = Entry(size.at, Scalar(str(size.value), size.at))
        else:
            environment.slots["WORLD_SIZE"] = Entry(None, count_node(size, None))
    if context.launcher and not context.has_launcher:
        # srun sets only its own variables, from which a script or a framework may set the others.
        is_set = False if context.launcher.tool == "python" and not context.is_one_process else None
        for name in (*_GLOBAL_RANKS, *_LOCAL_RANKS, *_OTHER_RANK_VARIABLES):
            if not name.startswith("SLURM") and name not in context.environment:
                environment.provisional[name] = environment.slots.get(name), is_set
        if is_set is False and text_of(environment.node("SLURM_NTASKS")) is None:
            environment.slots["SLURM_NTASKS"] = environment.slots["WORLD_SIZE"]
    environment.slots[MORE] = Entry(None, UnknownNode(None, _VARIABLE_NEEDED))
    return environment
