"""Fills in the parts of a Setup's model and data that a Transformers Trainer decides."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.pretrained.datasets import is_streamed, sample_counter
from zdoctor.frontends.pretrained.describe import checkpointing
from zdoctor.frontends.pretrained.tokenizers import TokenizerStub
from zdoctor.frontends.program import Program
from zdoctor.frontends.transformers.names import is_arguments_class, is_trainer
from zdoctor.frontends.trl.trainers import sequence_length
from zdoctor.frontends.workspace import References
from zdoctor.interpreter.python.objects import Arguments, External, Instance
from zdoctor.model.settings import Settings
from zdoctor.model.setup import Setup
from zdoctor.model.spec import SAME_AS_MODEL, DataSpec, ModelSpec
from zdoctor.model.values import ABSENT, Known, Unknown, Value, convert, first_set, known_or
from zdoctor.model.versions import at_least
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, Slots, UnknownNode, is_none

_TRL_NON_REENTRANT_FROM = "0.28"
_HAS_REFERENCE = ("DPOTrainer", "KTOTrainer", "BCOTrainer")
_POSITIONAL = ("model", "args", "data_collator", "train_dataset", "eval_dataset")


def trainer_class(trainer: Instance) -> str:
    """Return the package and name of the framework's class that `trainer` is or extends."""
    dotted = next(name for name in trainer.externals if is_trainer(External(name)))
    return f"{dotted.partition('.')[0]}.{dotted.rpartition('.')[2]}"


def by_name(given: Arguments, cls: str) -> Arguments:
    """Return a Trainer's constructor arguments, with the positional ones under their names."""
    names = list(_POSITIONAL)
    if cls.startswith("trl.") and cls != "trl.SFTTrainer":
        # TRL's other trainers take further models or functions ahead of `args`.
        places = (i for i, node in enumerate(given.positional) if is_arguments_class(node))
        names = ["model", "ref_model" if cls.endswith(_HAS_REFERENCE) else ""]
        names = [*[*names, "", ""][: next(places, 2)], "args"]
    keywords = Map(given.at, Slots(given.keywords.slots.items()))
    for name, node in zip(names, given.positional, strict=False):
        if name:
            keywords.slots[name] = Entry(given.at, node)
    if given.more or (names != list(_POSITIONAL) and len(given.positional) > len(names)):
        keywords.slots.setdefault(MORE, Entry(given.at, given.more or UnknownNode(given.at)))
    return Arguments(given.at, keywords=keywords)


def trainer_arguments(given: Arguments) -> Settings:
    """Return the constructor's arguments, which must be given by name."""
    settings, model = read.settings(given.keywords), given.node("model")
    for name, entry in given.keywords.entries():
        if name != "model" and entry.node is model and isinstance(model, Instance):
            settings.values[str(name)] = Known(SAME_AS_MODEL, entry.at)
    return settings


def with_arguments(setup: Setup, given: Map, references: References) -> ModelSpec:
    """Return the setup's model, with what the training arguments `given` change about it."""
    model, arguments = setup.model, setup.arguments
    is_trl = known_or(setup.trainer_class, "").startswith("trl.")
    prefixes = ("activation", "gradient")
    switch = first_set(*(arguments.flag(f"{prefix}_checkpointing") for prefix in prefixes))
    mode = model.gradient_checkpointing
    if isinstance(switch, Known) and switch.value:
        stated = (read.non_null(given.get(f"{p}_checkpointing_kwargs")) for p in prefixes)
        options = next(filter(None, stated), Entry(switch.at, Scalar(None)))
        options = options._replace(node=read.typed(options.node))
        mode = checkpointing(options, references)
        if is_trl and not read.lookup(options.node, "use_reentrant"):
            release = references.workspace.version_of("trl", setup.at)
            if at_least(release.version, _TRL_NON_REENTRANT_FROM):
                mode = Known("non-reentrant", switch.at)
    elif isinstance(switch, Unknown) and known_or(mode, "off") == "off":
        mode = switch
    # Until TRL 0.12, the trainers also took the length themselves.
    lengths = [sequence_length(setup.trainer_arguments), sequence_length(arguments)] * is_trl
    return model._replace(
        gradient_checkpointing=mode, sequence_length=first_set(*lengths, model.sequence_length)
    )


def data(given: Arguments, tokenizers: TokenizerStub, references: References) -> DataSpec:
    """Describe the data in a Trainer's constructor arguments, which must be given by name."""
    collator = read.non_null(given.entry("data_collator"))
    made = collator.node if collator and isinstance(collator.node, Instance) else None
    is_external = made is not None and isinstance(made.cls, External)
    package = f"{made.cls.name.partition('.')[0]}." if made and is_external else ""
    tokenizer = made.arguments.node("tokenizer", 0) if made else None
    tokenizer = tokenizer or given.node("processing_class") or given.node("tokenizer")
    return DataSpec(
        is_streamed(given.entry("train_dataset")),
        sample_counter(given.entry("train_dataset"), references),
        _is_given(given, "eval_dataset"),
        _evaluation_sets(given.entry("eval_dataset")),
        ABSENT,
        convert(read.setting(collator), lambda name: f"{package}{name}"),
        read.settings(made.arguments.keywords) if made else Settings(),
        tokenizers.pads_with_eos(tokenizer),
        tokenizers.added_tokens(),
        tokenizers.token_counter(tokenizer),
    )


def metrics(function: Entry | None, program: Program) -> Value[tuple[str, ...]]:
    """Interpret `compute_metrics`, and return the keys of its result."""
    if function is None or is_none(function.node):
        return ABSENT
    with program.interpreter.heap.speculate():
        result = program.attempt(function.node, Arguments(function.at, [UnknownNode(function.at)]))

        def keys(node: Node | None) -> Value[tuple[str, ...]]:
            if isinstance(node, Map) and node.exact:
                return Known(tuple(str(key) for key, _ in node.entries()), function.at, node.at)
            return Unknown(f"the keys that compute_metrics returns, at {function.at}")

        return read.common_value(result, keys)


def _is_given(given: Arguments, name: str) -> Value[bool]:
    entry = given.entry(name)
    if entry is None or name not in given.keywords.slots:
        return read.unknown(entry.node) if entry else Known(False)
    return read.common_value(entry.node, lambda node: Known(not is_none(node), entry.at))


def _evaluation_sets(entry: Entry | None) -> Value[tuple[str, ...]]:
    def one(node: Node | None) -> Value[tuple[str, ...]]:
        assert entry is not None
        if node is None or is_none(node):
            return ABSENT
        if isinstance(node, Instance) and node.name == "DatasetDict":
            node = node.arguments.node("", 0) or node.arguments.keywords
        if isinstance(node, Map) and node.exact:
            return Known(tuple(str(name) for name, _ in node.entries()), entry.at, node.at)
        if isinstance(node, Instance) and node.is_constructed and "Dict" not in node.name:
            return Known((), entry.at, node.at)
        return read.unknown(node)

    return read.common_value(entry.node, one) if entry else ABSENT
