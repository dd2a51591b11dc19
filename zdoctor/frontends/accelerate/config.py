"""Read Accelerate's config file, and merge the flags of `accelerate launch` over it."""

from __future__ import annotations

from zdoctor.facts import facts
from zdoctor.frontends import read
from zdoctor.frontends.versions import matches_facts
from zdoctor.frontends.workspace import References, Workspace
from zdoctor.model.setup import Engine, InvalidValue, UnknownKey
from zdoctor.model.values import Known, Location, Value
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, UnknownNode, text_of

_TYPE_FLAGS = {"use_deepspeed": "DEEPSPEED", "use_fsdp": "FSDP", "multi_gpu": "MULTI_GPU"}
_ENGINES: dict[str, Engine] = {"DEEPSPEED": "deepspeed", "FSDP": "fsdp"}
_DEEPSPEED_KEYS = ("zero", "offload", "gradient", "deepspeed")


def read_launch(flags: Map, references: References, at: Location) -> tuple[Map, Node | None]:
    """Return the launcher's merged options, and the parsed config file if one is named."""
    chosen = Map(flags.at)
    for flag, kind in _TYPE_FLAGS.items():
        if flag in flags.slots:
            chosen.slots["distributed_type"] = Entry(flags.slots[flag].at, Scalar(kind))
    if not (reference := flags.slots.get("config_file")):
        unseen = UnknownNode(
            at,
            "the settings in Accelerate's default config file: add --config_file to the "
            "accelerate launch command",
        )
        base = Map(at)
        # If a flag selects the distributed type, assume that the job relies on no default file.
        if not chosen.slots:
            base.slots[MORE] = Entry(at, unseen)
        return read.overlay(base, flags, chosen), None
    dialect = "json" if (text_of(reference.node) or "").endswith(".json") else "pyyaml"
    file = references.load(reference.node, at, "accelerate", dialect)
    return read.overlay(flatten(file, references.workspace), flags, chosen), file


def flatten(file: Node, workspace: Workspace) -> Map:
    """Validate a config file, and move its sections' keys to the top level as the launcher does."""
    options = Map(file.at)
    if not isinstance(file, Map):
        options.slots[MORE] = Entry(file.at, UnknownNode(file.at, read.unknown(file).needs))
        return options
    _validate(file, workspace)
    for key, entry in file.entries():
        if not isinstance(entry.node, Map):
            options.slots[key] = entry
            continue
        for name, inner in entry.node.entries():
            is_bare = key == "fsdp_config" and not str(name).startswith("fsdp")
            options.slots[f"fsdp_{name}" if is_bare else name] = inner
    return options


def engine(options: Map) -> Value[Engine]:
    """Return the engine that `distributed_type` and `fsdp_version` select."""
    kind = read.value(options.get("distributed_type"), str)
    if not isinstance(kind, Known):
        return kind
    found = _ENGINES.get(kind.value, "ddp" if kind.value.startswith("MULTI_") else "other")
    if found == "fsdp":
        version = read.value(options.get("fsdp_version"), read.integer)
        found = "fsdp2" if isinstance(version, Known) and version.value == 2 else "fsdp"
    return Known(found, kind.at, lost=kind.lost)


def _validate(file: Map, workspace: Workspace) -> None:
    """Record the file's duplicate keys, unknown keys and invalid values in the workspace."""
    faults, known = workspace.faults, facts("accelerate")
    is_exact = matches_facts("accelerate", workspace.version_of("accelerate", file.at))
    faults.duplicate_keys += read.duplicates(file, "yaml")
    is_sagemaker = text_of(file.node("compute_environment")) == "AMAZON_SAGEMAKER"
    # Accelerate's loader converts the legacy keys fp16 and dynamo_backend to their current names.
    valid = (*known["sagemaker_keys" if is_sagemaker else "keys"], "fp16", "dynamo_backend")
    flags = {name.rstrip("=") for name in facts("launchers")["accelerate"].values()}
    sections = {
        "deepspeed_config": tuple(sorted(f for f in flags if f.startswith(_DEEPSPEED_KEYS))),
        "fsdp_config": (*known["fsdp_defaults"], "fsdp_ignored_modules"),
    }
    for key, entry in file.entries():
        if key not in valid:
            right_section = next(
                (section for section, names in sections.items() if key in names), None
            )
            unknown_key = UnknownKey(
                str(key), entry.at, "", "Accelerate", "doubtful", valid, (), right_section
            )
            faults.stray_keys.append(
                unknown_key._replace(fate="refused") if is_exact else unknown_key
            )
    for section, names in sections.items():
        if isinstance(inner := file.node(section), Map):
            prefix = "fsdp_" * (section == "fsdp_config")
            present = tuple(prefix + str(key).removeprefix(prefix) for key, _ in inner.entries())
            for name, (key, entry) in zip(present, inner.entries(), strict=True):
                if name not in (*names, *flags):
                    unknown_key = UnknownKey(
                        str(key), entry.at, section, "Accelerate", "ignored", names
                    )
                    faults.stray_keys.append(
                        unknown_key._replace(siblings=present, meant=_INTENDED_KEYS.get(name))
                    )

    def require(key: str, choices: list[str]) -> None:
        entry = file.get(key)
        found = read.data(entry.node) if entry else None
        if found not in choices and (found is not None or key == "distributed_type"):
            common = [choice for choice in choices if not choice.endswith(_RARE_DEVICES)]
            shown = {None: "missing", False: "false, which is how YAML reads an unquoted no"}
            faults.invalid_values.append(
                InvalidValue(
                    key,
                    entry.at if entry else file.at,
                    shown[found] if found is None or found is False else repr(found),
                    f"one of {', '.join(map(repr, common))}",
                    "Accelerate",
                )
            )

    if not is_sagemaker:
        require("distributed_type", known["distributed_types"])
    require("mixed_precision", ["no", "fp16", "bf16", "fp8", "NO"])


# The Accelerate key to suggest for a key from DeepSpeed's JSON, or for one that was renamed.
_INTENDED_KEYS = {
    "stage": "zero_stage",
    "zero_optimization": "zero_stage",
    "offload_optimizer": "offload_optimizer_device",
    "offload_param": "offload_param_device",
    "fsdp_cpu_offload": "fsdp_offload_params",
}
# Distributed types for these devices are valid, but are left out of the list in the message.
_RARE_DEVICES = ("NPU", "MLU", "SDAA", "MUSA", "XPU", "HPU", "NEURON")
