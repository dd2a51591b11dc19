"""Validate a DeepSpeed config's keys and values against what DeepSpeed accepts."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from zdoctor.facts import facts, history
from zdoctor.frontends import read
from zdoctor.frontends.signatures import Consumer, Fate
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import InvalidValue, Setup, UnknownKey
from zdoctor.parsers.tree import Map, Node, Scalar, Seq, may_be_unset, text_of

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SECTIONS = (
    "fp16",
    "bf16",
    "optimizer",
    "scheduler",
    "zero_optimization.offload_optimizer",
    "zero_optimization.offload_param",
)
_SIZES = tuple(
    f"zero_optimization.{name}"
    for name in (
        "reduce_bucket_size",
        "allgather_bucket_size",
        "stage3_prefetch_bucket_size",
        "stage3_param_persistence_threshold",
        "stage3_max_live_parameters",
        "stage3_max_reuse_distance",
        "sub_group_size",
    )
)
# The sections in which a misplaced key most often belongs.
_LIKELY_SECTIONS = ("zero_optimization", "", "fp16", "optimizer.params", "scheduler.params")
_CONFIG, _STRICT = "deepspeed config", "deepspeed strict sections"


def check_keys(config: Map, setup: Setup, workspace: Workspace) -> None:
    """Record the config's unknown, too new and removed keys in `setup`."""
    version = workspace.version_of("deepspeed", config.at).version
    sections = _sections(version) | dict(_parameters(config))
    refused = history.table("deepspeed refused keys", version) or {}
    for section, consumer in sections.items():
        found = read.lookup(config, section)
        if not (found and isinstance(found.node, Map)):
            continue
        present = tuple(str(key) for key, _ in found.node.entries())
        for key, entry in found.node.entries():
            name, dotted = str(key), f"{section}.{key}".lstrip(".")
            # A separate rule reports max_grad_norm, and says where clipping belongs.
            is_clipping = dotted == "optimizer.params.max_grad_norm"
            if name in consumer.valid or may_be_unset(entry) or is_clipping:
                continue
            if consumer.fate == "ignored" and (name[:1] in "_/#$" or "comment" in name.lower()):
                continue
            candidates = (
                h
                for h in _LIKELY_SECTIONS
                if h in sections and name in sections[h].valid and name != "enabled"
                # These come from a copied fp16 section, and bf16 needs no loss scale.
                if not (h == "fp16" and section in ("bf16", "bfloat16"))
            )
            right_section = next(
                (h for h in candidates if not read.lookup(config, f"{h}.{name}")), None
            )
            # DeepSpeed's validated sections drop every "auto" value before they look at its key.
            is_dropped = text_of(entry.node) == "auto" and not section.endswith("params")
            fate: Fate = (
                "refused" if dotted in refused else "ignored" if is_dropped else consumer.fate
            )
            unknown = UnknownKey(
                name, entry.at, section, "DeepSpeed", fate, (), present, right_section
            )
            consumer.record(unknown, setup, workspace, dotted)


@cache
def _sections(version: str) -> dict[str, Consumer]:
    """Return the reader of each section whose keys are all known, in one release."""
    keys: dict[str, list[str]] = {}
    for dotted in sorted(history.table(_CONFIG, version) or ()):
        section, _, key = dotted.rpartition(".")
        keys.setdefault(section, []).append(key)
    strict, tables = history.table(_STRICT, version) or {}, [(_CONFIG, version)]
    sections = {}
    for name, valid in keys.items():
        if name in strict:
            # A section that is strict from its start is too new for the versions before that.
            gap = history.gap(_STRICT, name, "0")
            since = gap.added_in if gap and not history.gap(_CONFIG, name, "0") else None
            sections[name] = Consumer("DeepSpeed", valid, tables, strict_since=since)
        # Other code reads the remaining sections too, so the parser does not show all their keys.
        elif name in facts("deepspeed")["sections"]:
            sections[name] = Consumer("DeepSpeed", valid, tables, "ignored")
    return sections


def _parameters(config: Map) -> Iterator[tuple[str, Consumer]]:
    """Yield the sections that go to a constructor, which the config alone does not determine."""
    optimizer, scheduler = (_type_of(config, name) for name in ("optimizer", "scheduler"))
    known = facts("deepspeed")
    if optimizer.lower() in ("adam", "adamw"):
        yield "optimizer.params", Consumer("DeepSpeed", known["adam_parameters"], (), "doubtful")
    if scheduler in known["schedulers"]:
        yield (
            "scheduler.params",
            Consumer("DeepSpeed", [*known["schedulers"][scheduler]], (), "doubtful"),
        )


def _type_of(config: Map, section: str) -> str:
    entry = read.lookup(config, f"{section}.type")
    return (text_of(entry.node) if entry else None) or ""


def check_values(config: Map, setup: Setup) -> None:
    """Record invalid values of the keys that rules read, which would otherwise be only Unknown."""

    def require(keys: Iterable[str], expected: str, fits: Callable[[Node], bool]) -> None:
        for key in keys:
            entry = read.lookup(config, key)
            if entry and isinstance(entry.node, Scalar | Map | Seq) and not fits(entry.node):
                found = json.dumps(read.data(entry.node), default=str)
                setup.invalid_values.append(
                    InvalidValue(key, entry.at, found, expected, "DeepSpeed")
                )

    def is_count(node: Node) -> bool:
        raw = read.data(node)
        if raw is None or (
            raw == "auto" and setup.framework in (None, "transformers", "accelerate")
        ):
            return True
        return isinstance(raw, int | float) and (read.integer(raw) or 0) > 0

    def is_stage(node: Node) -> bool:
        return text_of(node) == "auto" or read.integer(read.data(node)) in range(4)

    def is_size(node: Node) -> bool:
        raw = read.data(node)
        if isinstance(raw, str):
            return raw == "auto" or raw.strip().replace("_", "").removesuffix(".0").isdecimal()
        return raw is None or read.integer(raw) is not None

    def is_switch(node: Node) -> bool:
        return text_of(node) == "auto" or read.flag(read.data(node)) is not None

    def is_section(node: Node) -> bool:
        return isinstance(node, Map) or read.data(node) in (None, "auto")

    counts = _BATCH_KEYS[:2] if setup.framework == "lightning" else _BATCH_KEYS
    auto = ' (only Hugging Face fills in "auto")' if setup.framework else ""
    require(counts, f"a whole number above 0{auto}", is_count)
    require(["zero_optimization.stage"], "0, 1, 2 or 3", is_stage)
    require(["fp16.enabled", "bf16.enabled"], "true or false", is_switch)
    require(["steps_per_print"], "a whole number above 0", lambda node: read.data(node) != 0)
    require(_SIZES, "a whole number", is_size)
    dtypes = ("fp16", "bf16", "fp32", "none")
    require(
        ["communication_data_type"],
        "fp16, bf16 or fp32",
        lambda n: str(read.data(n)).lower() in dtypes,
    )
    devices = ("cpu", "nvme", "none", "auto", None)
    require(
        [f"{section}.device" for section in _SECTIONS[-2:]],
        "cpu, nvme or none",
        lambda n: read.data(n) in devices,
    )
    require(_SECTIONS, "an object, {...}", is_section)
    require(
        ["zero_optimization"],
        'an object, such as {"stage": 2}',
        lambda node: is_section(node) or isinstance(read.data(node), bool),
    )
