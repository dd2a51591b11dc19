"""Where the interpreter keeps what the program has done to a pretrained model.

The state is stored in slots of the object that `from_pretrained` returned, so it is undone and
merged at unknown conditions like any attribute. No Python attribute can have these slots' names.
"""

from __future__ import annotations

from zdoctor.frontends.torch import modules
from zdoctor.frontends.torch.model_tags import Loaded, taints
from zdoctor.interpreter.python.heap import Heap
from zdoctor.interpreter.python.objects import Arguments, Class, External, Instance
from zdoctor.interpreter.python.taint import tainted
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Entry, Node, UnknownNode

# The PEFT config, or the call that loaded a saved adapter.
ADAPTER = "<adapter>"
# On a PeftModel, the model that it wraps.
BASE = "<base>"
# The dtype that the model was cast to after loading.
CAST = "<cast>"
# The `gradient_checkpointing_kwargs` (None for the defaults), or False once it is turned off.
CHECKPOINTING = "<checkpointing>"
# The same for `prepare_model_for_kbit_training`, which affects only a quantized model.
PREPARED = "<prepared>"
# True after `enable_input_require_grads`, or a forward hook that may do the same.
INPUT_GRADIENTS = "<input gradients>"
# True after `resize_token_embeddings`.
RESIZED = "<resized>"
# The object that `generation_config` returns, until the code replaces it.
GENERATION = "<generation>"

# A Scalar with the program's `References`, through which the model's files are found.
FILES = "<files>"

# The class that stands for "the one that `architectures` names in config.json".
CLASS_FROM_CONFIG = "PreTrainedModel"


def load(cls: Class | External, arguments: Arguments) -> Instance:
    """Return the model that `from_pretrained` gives for these arguments."""
    model = Instance(cls, arguments.at)
    model.arguments = arguments
    tainted(model, Loaded(model))
    return model


def is_loaded(node: Node) -> bool:
    """Return whether `node` is itself the result of `from_pretrained`."""
    return isinstance(node, Instance) and Loaded(node) in node.taints


def alternatives(node: Node) -> list[Node]:
    """Return each value that `node` may have."""
    if isinstance(node, UnknownNode) and node.options:
        return [option for option in node.options if option]
    return [node]


def holders(node: Node) -> list[Instance]:
    """Return the objects that hold the state of the model `node`, one for each possible model.

    For a wrapper or a part of a loaded model, that is the loaded model. A PeftModel around a model
    of unknown origin holds its own state.
    """
    found: list[Instance] = []
    for option in alternatives(node):
        base = option.slots.get(BASE) if isinstance(option, Instance) else None
        inner = holders(base.node) if base else [each.call for each in taints(Loaded, option)]
        if not inner and isinstance(option, Instance) and (base or modules.is_module(option)):
            inner = [option]
        found += [each for each in inner if each not in found]
    return sorted(found, key=lambda each: each.slots.created_at)


def store(heap: Heap, model: Node, slot: str, value: Node | None, at: Location | None) -> None:
    """Set one slot of the model's state, or clear it if `value` is None."""
    for holder in holders(model):
        heap.store(holder.slots, slot, Entry(at, value) if value else None)
