"""Validate the flags, config keys and choices that training arguments are given."""

from __future__ import annotations

from collections.abc import Sequence

from zdoctor.facts import history
from zdoctor.frontends.signatures import Consumer, add_faults
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.command_line import CommandLine
from zdoctor.model.setup import InvalidValue, UnknownKey
from zdoctor.model.spelling import nearest
from zdoctor.model.versions import Affected, KeyHistory
from zdoctor.parsers.tree import Map, Node, Scalar

# The versions whose parser takes `--max-steps` only as `--max_steps`.
_NO_HYPHENS = Affected("transformers", fixed="4.46")
# The versions whose TrlParser silently drops the unknown keys of a config file.
_DROP_KEYS = (Affected("trl", fixed="0.9.6"), Affected("trl", "0.13", "0.19"))
# The table of the values that each argument takes.
_CHOICES = {
    **{name: name for name in ("optim", "lr_scheduler_type", "save_strategy", "logging_strategy")},
    **dict.fromkeys(("eval_strategy", "evaluation_strategy"), "eval_strategy"),
}


def resolve_flags(flags: Map, consumer: Consumer, reserved: Sequence[str] = ()) -> Map:
    """Return `flags` with each `--no_x`, and each unambiguous prefix, under its field's name."""
    resolved, valid = Map(flags.at), {*consumer.valid, *reserved}
    for key, entry in flags.slots.items():
        if isinstance(key, str) and key not in valid:
            completions = [name for name in valid if name.startswith(key)]
            if key.startswith("no_") and key[3:] in valid:
                key, entry = key[3:], entry._replace(node=Scalar(False, entry.at))
            elif len(completions) == 1 and not consumer.shares_keys:
                [key] = completions
        resolved.slots[key] = entry
    return resolved


def check_hyphens(words: list[Node], consumer: Consumer, workspace: Workspace) -> None:
    """Record the flags that have hyphens for underscores, if the job's parser is too old for it."""
    release = workspace.version_of("transformers", words[0].at if words else None)
    if consumer.fate != "refused" or not _NO_HYPHENS.includes(release.version):
        return
    past = KeyHistory("transformers", release.version, added_in=_NO_HYPHENS.fixed)
    for flag in CommandLine.split(words).flags:
        name = flag.name[2:].replace("-", "_")
        if name != flag.name[2:] and name in consumer.valid:
            unknown = UnknownKey(flag.name, flag.at, "", consumer.name, "refused", ())
            workspace.faults.stray_keys.append(unknown._replace(meant=f"--{name}", history=past))


def check_config_file(config: Map, consumer: Consumer, workspace: Workspace) -> None:
    """Record the keys of TrlParser's `--config` file that are no field of its dataclasses."""
    version = workspace.version_of("trl", config.at).version
    if consumer.fate == "refused" and any(each.includes(version) for each in _DROP_KEYS):
        consumer = consumer._replace(fate="ignored")
    consumer.check(config, workspace.faults, workspace)


def check_choices(given: Map, workspace: Workspace) -> None:
    """Record each optimizer, scheduler or strategy that the job's release has no name for."""
    version, faults = workspace.version_of("transformers", given.at).version, workspace.faults
    for key, entry in given.entries():
        value = entry.node.value if isinstance(entry.node, Scalar) else None
        if key not in _CHOICES or value is None:
            continue
        table = f"transformers {_CHOICES[str(key)]}"
        valid = list(history.table(table, version) or ())
        if value in valid or history.is_newer("transformers", version):
            continue
        if history.gap(table, str(value), version):
            name = f'{key}="{value}"'
            consumer = Consumer("Transformers", valid, [(table, version)])
            unknown = UnknownKey(name, entry.at, "", consumer.name, "refused", ())
            if fault := consumer.fault(unknown, workspace, str(value)):
                add_faults([fault._replace(name=name)], faults)
        else:
            shown = (
                "false, which is how YAML reads an unquoted no" if value is False else repr(value)
            )
            faults.invalid_values.append(
                InvalidValue(str(key), entry.at, shown, _expected(value, valid), "Transformers")
            )


def _expected(value: object, valid: list[str]) -> str:
    if guess := "no" if value is False and "no" in valid else nearest(str(value), valid):
        return f'"{guess}"'
    similar = [name for name in valid if name[:4] == str(value).lower()[:4]]
    common = sorted(similar or valid, key=lambda name: ("torch" not in name, len(name)))[:5]
    return f"one of {', '.join(map(repr, common))}{', ...' * (len(common) < len(valid))}"
