"""Read Accelerate's config file, and merge the flags of `accelerate launch` over it."""

from __future__ import annotations

from zdoctor.facts import history
from zdoctor.frontends import read, signatures
from zdoctor.frontends.workspace import References, Workspace
from zdoctor.model.setup import Engine, InvalidValue, UnknownKey
from zdoctor.model.values import Known, Location, Value
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, Slots, UnknownNode, text_of

_TYPE_FLAGS = {"use_deepspeed": "DEEPSPEED", "use_fsdp": "FSDP", "multi_gpu": "MULTI_GPU"}
_ENGINES: dict[str, Engine] = {"DEEPSPEED": "deepspeed", "FSDP": "fsdp"}
_FLAGS = "accelerate launch"
_DEEPSPEED_KEYS = ("zero", "offload", "gradient", "deepspeed")


def read_launch(flags: Map, references: References, at: Location) -> tuple[Map, Node | None]:
    """Return the launcher's merged options, and the parsed config file if one is named."""
    chosen = Map(flags.at)
    _check_flags(flags, references.workspace)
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
    version = workspace.version_of("accelerate", file.at).version
    for key, entry in file.entries():
        if not isinstance(entry.node, Map):
            options.slots[key] = entry
            continue
        for name, inner in entry.node.entries():
            is_bare = key == "fsdp_config" and not str(name).startswith("fsdp")
            flag = f"fsdp_{name}" if is_bare else str(name)
            if not history.gap(_FLAGS, flag, version):
                options.slots[flag] = inner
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


def check_unknown_flags(flags: list[UnknownKey], workspace: Workspace) -> None:
    """Record the flags that the newest launcher lacks, unless the job's release has them."""
    for flag in flags:
        version = workspace.version_of("accelerate", flag.at).version
        name = flag.name.lstrip("-").replace("-", "_")
        if name not in (history.table(_FLAGS, version) or ()):
            consumer = signatures.Consumer(flag.consumer, flag.valid, [(_FLAGS, version)])
            consumer.record(flag._replace(fate="refused"), workspace.faults, workspace, name)


def _check_flags(flags: Map, workspace: Workspace) -> None:
    """Record the flags that the newest launcher has, but the job's release lacks."""
    version = workspace.version_of("accelerate", flags.at).version
    valid = list(history.table(_FLAGS, version) or ())
    consumer = signatures.Consumer(_FLAGS, valid, [(_FLAGS, version)])
    # The parser accepts a prefix of a flag.
    dated = (
        (key, entry)
        for key, entry in flags.entries()
        if history.gap(_FLAGS, str(key), version) and not any(v.startswith(str(key)) for v in valid)
    )
    consumer.check(Map(flags.at, Slots(dated)), workspace.faults, workspace)


def _validate(file: Map, workspace: Workspace) -> None:
    """Record the file's duplicate keys, unknown keys and invalid values in the workspace."""
    faults, version = workspace.faults, workspace.version_of("accelerate", file.at).version
    faults.duplicate_keys += read.duplicates(file, "yaml")
    is_sagemaker = text_of(file.node("compute_environment")) == "AMAZON_SAGEMAKER"
    table = "accelerate.SageMakerConfig" if is_sagemaker else "accelerate.ClusterConfig"
    # Accelerate's loader converts the legacy keys fp16 and dynamo_backend to their current names.
    valid = (*(history.table(table, version) or ()), "fp16", "dynamo_backend")
    flags = sorted(history.table(_FLAGS, version) or ())
    sections = {
        "deepspeed_config": tuple(f for f in flags if f.startswith(_DEEPSPEED_KEYS)),
        "fsdp_config": (*(f for f in flags if f.startswith("fsdp_")), "fsdp_ignored_modules"),
    }
    consumer = signatures.Consumer("Accelerate", valid, [(table, version)])
    for key, entry in file.entries():
        if key not in valid:
            right_section = next(
                (section for section, names in sections.items() if key in names), None
            )
            unknown = UnknownKey(str(key), entry.at, "", "Accelerate", "refused", valid)
            consumer.record(unknown._replace(belongs_in=right_section), faults, workspace)
    for section, names in sections.items():
        if isinstance(inner := file.node(section), Map):
            consumer = signatures.Consumer("Accelerate", names, [(_FLAGS, version)])
            prefix = "fsdp_" * (section == "fsdp_config")
            present = tuple(prefix + str(key).removeprefix(prefix) for key, _ in inner.entries())
            for name, (key, entry) in zip(present, inner.entries(), strict=True):
                if name not in (*names, *flags):
                    unknown = UnknownKey(str(key), entry.at, section, "Accelerate", "ignored", ())
                    unknown = unknown._replace(siblings=present, meant=_INTENDED_KEYS.get(name))
                    consumer.record(unknown, faults, workspace, name)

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
        kinds = history.table("accelerate distributed_type", version) or {}
        require("distributed_type", list(kinds))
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
