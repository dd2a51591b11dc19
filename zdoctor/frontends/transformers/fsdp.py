"""Read the `fsdp` and `fsdp_config` training arguments."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.versions import matches_facts
from zdoctor.frontends.workspace import References
from zdoctor.model.setup import Setup, UnknownKey
from zdoctor.model.values import Known, convert, or_default
from zdoctor.model.versions import at_least
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, UnknownNode, one_or_many, text_of

_KEYS = (
    *("activation_checkpointing", "auto_wrap_policy", "backward_prefetch", "cpu_offload"),
    *("cpu_ram_efficient_loading", "forward_prefetch", "limit_all_gathers", "min_num_params"),
    *("reshard_after_forward", "state_dict_type", "sync_module_states", "use_orig_params"),
    *("transformer_layer_cls_to_wrap", "version", "xla", "xla_fsdp_grad_ckpt", "xla_fsdp_v2"),
    "xla_fsdp_settings",
)
# The Trainer's key for each Accelerate option that has a different name.
_INTENDED_KEYS = {"offload_params": "cpu_offload", "sharding_strategy": "reshard_after_forward"}
_MODES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_FSDP2_BY_DEFAULT_FROM = "5.10"
# A marker key, set on arguments that come from a tool with its own FSDP keys, such as Axolotl.
TRANSLATED = "<translated>"


def read_fsdp(switch: Entry, given: Entry | None, references: References, setup: Setup) -> None:
    """Fill in `setup` from the `fsdp` argument, `switch`, and the `fsdp_config`, `given`."""
    config: Node = Map(switch.at)
    if given := read.non_null(given):
        config = references.config(given, "other", "json")
    options = Map(config.at)
    if isinstance(config, Map):
        options.slots.update(
            (k if k is MORE else str(k).removeprefix("fsdp_"), e) for k, e in config.slots.items()
        )
    else:
        options.slots[MORE] = Entry(config.at, UnknownNode(config.at, read.unknown(config).needs))
    words = [w for node in one_or_many(switch.node) for w in (text_of(node) or "").split()]
    for mode in (word for word in words if word in _MODES):
        options.slots["mode"] = Entry(switch.at, Scalar(mode))
    fsdp = setup.fsdp = read.settings(options)

    release = references.workspace.version_of("transformers", switch.at)
    is_untranslated = TRANSLATED not in setup.arguments.values
    keys_are_known = is_untranslated and matches_facts("transformers", release)
    defaults_to_fsdp2 = is_untranslated and at_least(release.version, _FSDP2_BY_DEFAULT_FROM)
    version = or_default(fsdp.integer("version"), 2 if defaults_to_fsdp2 else 1)
    setup.engine = convert(version, lambda number: "fsdp2" if number == 2 else "fsdp")
    if isinstance(setup.engine, Known):
        setup.engine = Known(setup.engine.value, switch.at, setup.engine.at)
    setup.fsdp_wraps_layers = or_default(
        convert(fsdp.text("auto_wrap_policy"), "NO_WRAP".__ne__), True
    )
    setup.keeps_parameters = or_default(fsdp.flag("use_orig_params"), True)
    saved = convert(fsdp.text("state_dict_type"), lambda name: name.lower().partition("_")[0])
    setup.fsdp_state_dict = or_default(saved, "full")
    setup.fsdp_sharding = or_default(convert(fsdp.text("mode"), str.upper), "FULL_SHARD")
    if not keys_are_known:
        return
    setup.traits["trainers-own-fsdp"] = Known(True, switch.at)
    present = tuple(map(str, options.slots))
    for key, entry in options.entries():
        if key not in (*_KEYS, "mode") and not _is_default(str(key), entry):
            unknown_key = UnknownKey(
                str(key), entry.at, "fsdp_config", "The Trainer", "ignored", _KEYS, present
            )
            setup.stray_keys.append(unknown_key._replace(meant=_INTENDED_KEYS.get(str(key))))


def _is_default(key: str, entry: Entry) -> bool:
    """Return whether an Accelerate-style key only asks for what the Trainer does by default."""
    return key in _INTENDED_KEYS and read.data(entry.node) in (False, "FULL_SHARD", 1)
