"""Read the `fsdp` and `fsdp_config` training arguments."""

from __future__ import annotations

from zdoctor.facts import history
from zdoctor.frontends import read
from zdoctor.frontends.signatures import Consumer
from zdoctor.frontends.workspace import References
from zdoctor.model.setup import Setup, UnknownKey
from zdoctor.model.values import Known, convert, or_default
from zdoctor.model.versions import KeyHistory, at_least
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, UnknownNode, one_or_many, text_of

_TABLE = "transformers fsdp_config"
# The Trainer's key for each Accelerate option that has a different name.
_INTENDED_KEYS = {"offload_params": "cpu_offload", "sharding_strategy": "reshard_after_forward"}
_MODES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
# The values at which a key asks for what the Trainer does without it.
_NO_OP_VALUES = {
    **dict.fromkeys(("offload_params", "cpu_offload", "cpu_ram_efficient_loading"), (False,)),
    **dict.fromkeys(
        ("sharding_strategy", "reshard_after_forward"), ("FULL_SHARD", "full_shard", 1)
    ),
    "auto_wrap_policy": ("TRANSFORMER_BASED_WRAP",),
    "state_dict_type": ("FULL_STATE_DICT",),
    "version": (1,),
}
# Earlier versions take `fsdp_` off the keys of a file, but not off those of a dict.
_PREFIX_IN_DICT_FROM = "4.52"
# A marker key, set on arguments that come from a tool with its own FSDP keys, such as Axolotl.
TRANSLATED = "<translated>"


def read_fsdp(switch: Entry, given: Entry | None, references: References, setup: Setup) -> None:
    """Fill in `setup` from the `fsdp` argument, `switch`, and the `fsdp_config`, `given`."""
    config: Node = Map(switch.at)
    if given := read.non_null(given):
        config = references.config(given, "other", "json")
    workspace, is_own = references.workspace, TRANSLATED not in setup.arguments.values
    release = workspace.version_of("transformers", switch.at).version
    keys = history.table(_TABLE, release) or {}
    options = Map(config.at)
    if isinstance(config, Map):
        is_inline = is_own and given is not None and given.node is config
        keeps_prefix = is_inline and not at_least(release, _PREFIX_IN_DICT_FROM)
        options.slots.update(
            (k if k is MORE or keeps_prefix else str(k).removeprefix("fsdp_"), e)
            for k, e in config.slots.items()
        )
    else:
        options.slots[MORE] = Entry(config.at, UnknownNode(config.at, read.unknown(config).needs))
    if is_own:
        setup.traits["trainers-own-fsdp"] = Known(True, switch.at)
        _drop_unread_keys(
            options, Consumer("The Trainer", [*keys], [(_TABLE, release)]), setup, references
        )
    words = [w for node in one_or_many(switch.node) for w in (text_of(node) or "").split()]
    for mode in (word for word in words if word in _MODES):
        options.slots["mode"] = Entry(switch.at, Scalar(mode))
    fsdp = setup.fsdp = read.settings(options)

    version = or_default(fsdp.integer("version"), keys.get("version", 1) if is_own else 1)
    if is_own and "version" not in keys:
        version = Known(1)
    setup.engine = convert(version, lambda number: "fsdp2" if number == 2 else "fsdp")
    if isinstance(setup.engine, Known):
        setup.engine = Known(setup.engine.value, switch.at, setup.engine.at)
    if is_own and "auto_wrap_policy" not in keys:
        setup.fsdp_wraps_layers = Known("auto_wrap" in words, switch.at)
    else:
        policy = convert(fsdp.text("auto_wrap_policy"), "NO_WRAP".__ne__)
        setup.fsdp_wraps_layers = or_default(policy, True)
    setup.keeps_parameters = or_default(fsdp.flag("use_orig_params"), True)
    saved = convert(fsdp.text("state_dict_type"), lambda name: name.lower().partition("_")[0])
    setup.fsdp_state_dict = or_default(saved, "full")
    setup.fsdp_sharding = or_default(convert(fsdp.text("mode"), str.upper), "FULL_SHARD")


def _drop_unread_keys(
    options: Map, trainer: Consumer, setup: Setup, references: References
) -> None:
    """Remove the keys that the release never reads, and record those that ask for a change."""
    present, release = tuple(map(str, options.slots)), trainer.tables[0][1]
    for key, entry in options.entries():
        name, bare = str(key), str(key).removeprefix("fsdp_")
        if name in trainer.valid:
            continue
        if not history.is_newer("transformers", release):
            del options.slots[key]
        if read.data(entry.node) in _NO_OP_VALUES.get(bare, ()):
            continue
        unknown = UnknownKey(name, entry.at, "fsdp_config", trainer.name, "ignored", (), present)
        if bare in trainer.valid:
            past = KeyHistory("transformers", release, added_in=_PREFIX_IN_DICT_FROM)
            setup.stray_keys.append(unknown._replace(meant=bare, history=past))
        else:
            meant = _INTENDED_KEYS.get(bare)
            unknown = unknown._replace(meant=meant if meant in trainer.valid else None)
            trainer.record(unknown, setup, references.workspace, bare)
