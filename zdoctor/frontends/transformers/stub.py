"""Model the Hugging Face `Trainer` and its training arguments."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.deepspeed.checkpoints import read_trainer_resume
from zdoctor.frontends.pretrained.tokenizers import TokenizerStub
from zdoctor.frontends.program import Program
from zdoctor.frontends.release_stub import PARSED
from zdoctor.frontends.torch import data, policies
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.frontends.torch.model_tags import Loaded, Wrap, taints, wrapper
from zdoctor.frontends.transformers import specs
from zdoctor.frontends.transformers.arguments import fill_setup, with_defaults
from zdoctor.frontends.transformers.keys import check_choices
from zdoctor.frontends.transformers.names import (
    arguments_class,
    default_arguments_class,
    is_arguments_class,
    is_trainer,
)
from zdoctor.frontends.transformers.saving import saving
from zdoctor.frontends.trl.trainers import prepare_model
from zdoctor.interpreter.python.context import pushed
from zdoctor.interpreter.python.objects import (
    Arguments,
    Class,
    External,
    Function,
    Instance,
    PackageStub,
)
from zdoctor.interpreter.python.taint import NONDETERMINISTIC
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Location, Unknown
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
    unseen_slots,
)

_SETS_UP_ZERO_INIT = ("HfDeepSpeedConfig", "HfTrainerDeepSpeedConfig", "zero.Init", "Accelerator")
_TRAINS = ("train", "hyperparameter_search")
# The methods of a Trainer subclass or a callback that `Setup.hooks` lists.
_HOOKS = (
    *("create_optimizer", "create_optimizer_and_scheduler", "create_scheduler"),
    *("evaluate", "evaluation_loop", "_evaluate", "_maybe_log_save_evaluate", "log"),
    *("get_train_dataloader", "get_eval_dataloader", "on_evaluate", "on_log"),
    *("save_model", "_save", "_save_checkpoint"),
)


class TransformersStub(PackageStub):
    """Creates a Setup for each `Trainer`, and records what the program does with it."""

    def __init__(self, program: Program, loop: LoopStub, tokenizers: TokenizerStub) -> None:
        self._tokenizers = tokenizers
        self._program, self._loop, self._interpreter = program, loop, program.interpreter
        self._setups: dict[Node, Setup] = {}
        self._callbacks: dict[Node, list[Node]] = {}
        # Every training arguments object, in order of creation.
        self._arguments: list[Instance] = []

    def finish(self) -> None:
        """If no Trainer was found, create a setup from each training arguments object."""
        if not self._setups:
            for arguments in self._arguments:
                self._new_setup(arguments, arguments)
        for setup in self._setups.values():
            if setup.did("evaluate") and not setup.did("collective", "train"):
                # A `train` whose receiver is unknown may be this Trainer's.
                setup.trains = bool(setup.calls(*_TRAINS)) or isinstance(
                    setup.uses(*_TRAINS), Unknown
                )

    def constructed(self, instance: Instance) -> None:
        if is_arguments_class(instance):
            self._add_arguments(instance)
        elif is_trainer(instance):
            self._add_trainer(instance)

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        engine = self._setups[owner].engine if owner in self._setups else None
        if isinstance(engine, Known) and name in ("is_deepspeed_enabled", "is_fsdp_enabled"):
            return Scalar(engine.value.startswith(name.split("_")[1]), at)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if (setup := self._setups.get(owner)) is None:
            return None
        if name == "train":
            checkpoint = arguments.entry("resume_from_checkpoint", 0)
            if checkpoint and isinstance(checkpoint.node, Scalar) and checkpoint.node.value:
                setup.traits["resumes"] = Known(True, checkpoint.at, checkpoint.node.at)
                read_trainer_resume(checkpoint, self._program, setup)
            self._program.record("collective", name, arguments.at, [setup])
            self._interpret_callbacks(owner)
            self._interpret_overrides(owner, setup)
        elif name == "add_callback" and (added := arguments.node("callback", 0)):
            self._callbacks[owner].append(added)
            self._list_hooks(added, setup)
        elif name in ("evaluate", "predict"):
            self._program.record(
                "evaluate",
                name,
                arguments.at,
                [setup],
                after_training=bool(setup.did("collective", "train")),
                is_given_data=name == "predict" or not is_none(arguments.node("eval_dataset", 0)),
            )
            self._program.record("collective", name, arguments.at, [setup])
        elif name in ("save_model", "push_to_hub"):
            self._program.record("joint-save", "save_model", arguments.at, [setup])
        return None

    def _add_arguments(self, instance: Instance) -> None:
        """Set the attributes of a new training arguments object."""
        given = Map(instance.at, Slots(instance.arguments.keywords.slots.items()))
        given.slots.pop(PARSED, None)
        # A subclass's own `__post_init__` may translate a name before Transformers sees it.
        if not instance.method("__post_init__"):
            check_choices(given, self._program.workspace)
        if instance.arguments.positional:
            given.slots["output_dir"] = Entry(instance.at, instance.arguments.positional[0])
        # A subclass's fields are already set, with the subclass's defaults, and must be kept.
        complete = with_defaults(given, arguments_class(instance), self._program.workspace)
        for key, entry in complete.slots.items():
            instance.slots.setdefault(key, entry)
        instance.slots.pop("local_rank", None)
        self._arguments.append(instance)

    def _add_trainer(self, trainer: Instance) -> None:
        """Create the setup of a new Trainer from its constructor arguments."""
        cls = specs.trainer_class(trainer)
        given = specs.by_name(trainer.arguments, cls)
        arguments, model = given.node("args"), given.node("model") or UnknownNode(trainer.at)
        if cls.startswith("trl."):
            model = prepare_model(cls, given, model, self._program)
        setup = self._setups[trainer] = self._new_setup(trainer, arguments)
        setup.trainer_class = Known(cls, trainer.at)
        setup.trainer_arguments = specs.trainer_arguments(given)
        setup.data = specs.data(given, self._tokenizers, self._program.references)
        if isinstance(setup.arguments["metric_for_best_model"], Known):
            metrics = specs.metrics(given.entry("compute_metrics"), self._program)
            setup.data = setup.data._replace(metrics=metrics)
        listed = given.node("callbacks")
        more = listed.node(MORE) if isinstance(listed, Seq) else None
        self._callbacks[trainer] = one_or_many(listed) + one_or_many(more)
        self._program.attach_object_specs(setup, trainer, self._callbacks[trainer])
        trainer.slots["train_dataset"] = given.entry("train_dataset") or Entry(
            None, UnknownNode(trainer.at)
        )
        trainer.slots.update(
            model=Entry(trainer.at, model),
            args=Entry(trainer.at, arguments or UnknownNode(trainer.at)),
        )
        self._loop.wrap(setup, model, model, trainer.at)
        if isinstance(arguments, Instance):
            stated = Map(arguments.at, arguments.slots)
            setup.model = specs.with_arguments(setup, stated, self._program.references)
        if isinstance(setup.engine, Known) and setup.engine.value == "ddp":
            setup.unused_layers += self._loop.forward.unused_layers(
                model, self._loop.forward.trace_call(model)
            )

        pair = given.entry("optimizers")
        if pair and isinstance(pair.node, Seq):
            for item in pair.node.items:
                if isinstance(item, Instance):
                    setup.traits.setdefault(
                        "own-optimizers", Known(item is pair.node.items[0], pair.at, item.at)
                    )
        for owner in (trainer, *self._callbacks[trainer]):
            self._list_hooks(owner, setup)
        for loaded in taints(Loaded, model):
            is_early = all(
                loaded.call.slots.created_at < each.slots.created_at for each in self._arguments
            )
            if (
                is_early
                and isinstance(arguments, Instance)
                and not self._program.may_have_used(*_SETS_UP_ZERO_INIT)
            ):
                setup.traits["loaded-before-arguments"] = Known(True, loaded.call.at, arguments.at)
        policies.check_wrap_classes(model, setup)

    def _new_setup(self, owner: Instance, arguments: Node | None) -> Setup:
        program = self._program
        setup = program.new_setup("transformers", owner.at)
        if isinstance(arguments, Instance) and arguments in self._arguments:
            given = Map(arguments.at, Slots(arguments.slots.items()))
            # The constructor sets up the engine, so a later assignment to these has no effect.
            for name in ("deepspeed", "fsdp"):
                needs = f"the training argument {name}, which is known only at run time"
                given.slots[name] = (
                    arguments.arguments.entry(name)
                    or given.get(name)
                    or Entry(None, UnknownNode(None, needs))
                )
        elif is_none(arguments):
            cls = default_arguments_class(owner.externals[0])
            given = with_defaults(Map(owner.at), cls, program.workspace)
        else:
            given = Map(
                owner.at,
                unseen_slots(UnknownNode(owner.at, read.unknown(arguments or owner).needs)),
            )
        if (folder := given.get("output_dir")) and NONDETERMINISTIC in folder.node.taints:
            setup.traits["output-by-chance"] = Known(True, folder.at, folder.node.at)
        fill_setup(given, program.start, program.references, setup)
        setup.saving = saving(setup.arguments)
        return setup

    def _list_hooks(self, owner: Node, setup: Setup) -> None:
        cls = owner.cls if isinstance(owner, Instance) else owner
        for name in _HOOKS:
            if isinstance(cls, Class) and (hook := cls.find(name)):
                setup.hooks.setdefault(name, hook.at)

    def _interpret_overrides(self, trainer: Node, setup: Setup) -> None:
        """Interpret a Trainer subclass's `get_train_dataloader` and `compute_loss`."""
        assert isinstance(trainer, Instance)
        interpreter, model = self._interpreter, trainer.slots["model"].node

        def call(name: str, *given: Node) -> Node | None:
            if not trainer.method(name):
                return None
            with interpreter.heap.speculate(), pushed(interpreter.context.within, name):
                return self._program.attempt(
                    interpreter.attribute(trainer, name, None), Arguments(trainer.at, [*given])
                )

        if data.is_loader(loader := call("get_train_dataloader")):
            setup.loader = data.describe(loader, self._program)
        if (
            isinstance(setup.engine, Known)
            and setup.engine.value == "ddp"
            and trainer.method("compute_loss")
        ):
            outer = wrapper("torch.nn.parallel.DistributedDataParallel", model, trainer.at)
            self._loop.wraps.append(Wrap(setup, model, outer, trainer.at))
            call("compute_loss", outer, UnknownNode(trainer.at))
            self._loop.wraps.pop()

    def _interpret_callbacks(self, trainer: Node) -> None:
        """Interpret the `on_*` hooks of the user's callbacks, to record their actions."""
        assert isinstance(trainer, Instance)
        given = trainer.arguments
        state = Instance(External("transformers.TrainerState"), None)
        for callback in one_or_many(given.node("callbacks")):
            if not (isinstance(callback, Instance) and isinstance(callback.cls, Class)):
                continue
            for name, entry in callback.cls.entries():
                if str(name).startswith("on_") and isinstance(entry.node, Function):
                    call = Arguments(
                        entry.at, [trainer.slots["args"].node, state, UnknownNode(entry.at)]
                    )
                    call.keywords.slots.update(
                        {"model": trainer.slots["model"], MORE: Entry(None, UnknownNode(entry.at))}
                    )
                    hook = self._interpreter.attribute(callback, str(name), entry.at)
                    with (
                        self._interpreter.heap.speculate(),
                        pushed(self._interpreter.context.within, str(name)),
                    ):
                        self._program.attempt(hook, call)
