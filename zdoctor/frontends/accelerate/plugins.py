"""Model how Accelerate's DeepSpeed and FSDP plugins apply their options."""

from __future__ import annotations

from collections.abc import Mapping

from zdoctor.frontends import read
from zdoctor.frontends.deepspeed.auto_values import fill_auto_values
from zdoctor.frontends.workspace import References
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Value, convert, or_default
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, Slots, UnknownNode, text_of

_ZERO = "zero_optimization"
# Each option of the DeepSpeed plugin, with the DeepSpeed key that it sets and its default.
OPTION_KEYS = {
    "zero_stage": (f"{_ZERO}.stage", 2),
    "offload_optimizer_device": (f"{_ZERO}.offload_optimizer.device", "none"),
    "offload_param_device": (f"{_ZERO}.offload_param.device", "none"),
    "offload_optimizer_nvme_path": (f"{_ZERO}.offload_optimizer.nvme_path", "none"),
    "offload_param_nvme_path": (f"{_ZERO}.offload_param.nvme_path", "none"),
    "zero3_save_16bit_model": (f"{_ZERO}.stage3_gather_16bit_weights_on_model_save", False),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", "auto"),
    "gradient_clipping": ("gradient_clipping", "auto"),
}
SIZED_BY_MODEL = tuple(
    f"{_ZERO}.{name}"
    for name in (
        "reduce_bucket_size",
        "stage3_prefetch_bucket_size",
        "stage3_param_persistence_threshold",
    )
)


def deepspeed_config(
    options: Map, given: Entry | None, references: References, setup: Setup
) -> Node:
    """Return the DeepSpeed config that the plugin starts from.

    That is `given` or the options' `deepspeed_config_file`. With neither, the plugin generates a
    config from its options.
    """
    given = given or read.non_null(options.get("deepspeed_config_file"))
    values = {
        key: (name, _typed(options.get(name)) or Entry(None, Scalar(default)))
        for name, (key, default) in OPTION_KEYS.items()
    }
    if given is None or text_of(given.node) == "none":
        return _generate_config({key: entry for key, (_, entry) in values.items()}, setup)
    setup.config_given_at = given.at
    config = references.config(given, "deepspeed", "json")
    return fill_auto_values(
        config, {k: v for k, v in values.items() if text_of(v[1].node) != "auto"}, setup
    )


def with_precision(config: Node, precision: Value[str]) -> Node:
    """Enable fp16 or bf16 to match `mixed_precision`, if the config has no section for it."""
    if not (isinstance(config, Map) and isinstance(precision, Known)):
        return config
    if precision.value not in ("fp16", "bf16") or config.get(precision.value):
        return config
    block = Map(precision.at, Slots([("enabled", Entry(precision.at, Scalar(True)))]))
    result = read.overlay(config, Map(None, Slots([(precision.value, Entry(precision.at, block))])))
    result.duplicates = config.duplicates
    return result


def read_fsdp(options: Map, setup: Setup, keeps_parameters: bool = True) -> None:
    """Copy the `fsdp_*` options of the launcher or of the plugin into `setup`.

    `keeps_parameters` is the default of `use_orig_params`, which is true only under the launcher.
    """
    fsdp_options = Map(options.at)
    for key, entry in options.slots.items():
        if key is MORE or str(key).startswith("fsdp_"):
            fsdp_options.slots[key if key is MORE else str(key).removeprefix("fsdp_")] = entry
    fsdp = setup.fsdp = read.settings(fsdp_options)
    is_fsdp2 = isinstance(setup.engine, Known) and setup.engine.value == "fsdp2"
    wraps = convert(fsdp.text("auto_wrap_policy"), lambda name: name.upper() != "NO_WRAP")
    setup.fsdp_wraps_layers = or_default(wraps, False)
    kept = or_default(fsdp.flag("use_orig_params"), keeps_parameters)
    setup.keeps_parameters = Known(True) if is_fsdp2 else kept
    saved = convert(fsdp.text("state_dict_type"), lambda name: name.lower().partition("_")[0])
    setup.fsdp_state_dict = or_default(saved, "sharded" if is_fsdp2 else "full")
    setup.fsdp_sharding = or_default(fsdp.text("sharding_strategy"), "FULL_SHARD")
    if is_fsdp2:
        reshards = or_default(fsdp.flag("reshard_after_forward"), True)
        setup.fsdp_sharding = convert(reshards, lambda on: "FULL_SHARD" if on else "SHARD_GRAD_OP")


def _typed(entry: Entry | None) -> Entry | None:
    entry = read.non_null(entry)
    return entry._replace(node=read.typed(entry.node)) if entry else None


def _generate_config(values: Mapping[str, Entry], setup: Setup) -> Node:
    auto = Entry(None, Scalar("auto"))
    config = Map(setup.at)
    batch = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), auto)
    for dotted, entry in {**batch, **values}.items():
        section = config
        *parents, key = dotted.split(".")
        for parent in parents:
            inner = section.slots.setdefault(parent, Entry(entry.at, Map(entry.at))).node
            assert isinstance(inner, Map)
            section = inner
        section.slots[key] = entry
    return config


def hidden_size_values() -> dict[str, tuple[str, Entry]]:
    """Return the `"auto"` values that are computed from the model's hidden size, as unknowns."""
    needs = "the model's hidden size, which is known only once the model is loaded"
    unseen = Entry(None, UnknownNode(None, needs))
    return dict.fromkeys(SIZED_BY_MODEL, ("the model's hidden size", unseen))
