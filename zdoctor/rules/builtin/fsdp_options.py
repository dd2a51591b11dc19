"""FSDP's options in Accelerate and the Trainer, and the version that each belongs to."""

from collections.abc import Iterator

from zdoctor.model.autofix import Autofix, autofix, move, put_beside, remove
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Value, or_default
from zdoctor.rules.autofix.base import add_beside, change, place
from zdoctor.rules.base import Violation, holds, known, label, matches, on, present, rule

# The modes of FSDP1 that FSDP2 has too, as reshard_after_forward.
_RESHARDS = {"FULL_SHARD": True, "SHARD_GRAD_OP": False}


def _is_trainers(setup: Setup) -> bool:
    return present(setup.trait("trainers-own-fsdp")) is True


@rule("error", "accelerate", fixes="safe")
def fsdp1_value_under_fsdp2(setup: Setup) -> Iterator[Violation]:
    """An option has a value that only FSDP1 takes, and the version in force is 2.

    The Trainer's default became 2 in the Transformers 5 series.
    """
    if on(setup, "fsdp2") is not True:
        return
    fsdp, stated = setup.fsdp, present(setup.fsdp["version"]) is True
    for key, is_refused, fix in (
        ("reshard_after_forward", lambda text: "SHARD" in text.upper(), "make it true or false"),
        (
            "state_dict_type",
            lambda text: text.upper().startswith("LOCAL"),
            "use SHARDED_STATE_DICT or FULL_STATE_DICT",
        ),
        ("mode", lambda text: text not in ("full_shard", "shard_grad_op"), "use full_shard"),
    ):
        if matches(value := fsdp.text(key), is_refused) is True:
            yield Violation(
                f"{known(value)} is a value for FSDP1, and this job uses FSDP2. It raises a "
                "ValueError at start-up.",
                f"{fix}, or set the version to 1.",
                [*label(value, "the value"), *label(fsdp["version"], "the version")],
                since=None if stated else "transformers 5.27.1",
                autofix=change(value, key, _RESHARDS[known(value)], safe=True)
                if known(value) in _RESHARDS
                else None,
            )


@rule("warning", "accelerate", fixes="unsafe")
def fsdp_sharding_ignored(setup: Setup) -> Iterator[Violation]:
    """The sharding mode is in a key that this FSDP version does not read, so it shards fully.

    Version 1 reads `sharding_strategy` and version 2 `reshard_after_forward`. With `version: 1`,
    the Trainer loses a mode that is named in `fsdp`.
    """
    if on(setup, "fsdp", "fsdp2") is not True:
        return
    is_second = known(setup.engine) == "fsdp2"
    keys: tuple[str, ...]
    if _is_trainers(setup):
        keys, fix = (
            () if is_second else ("mode", "reshard_after_forward"),
            "export FSDP_SHARDING_STRATEGY with that mode, or use version 2.",
        )
    elif is_second:
        keys, fix = (
            ("sharding_strategy",),
            "use fsdp_reshard_after_forward: false, or a parallelism_config.",
        )
    else:
        keys, fix = ("reshard_after_forward",), "name it in fsdp_sharding_strategy."
    for key in (
        keys
        if setup.framework != "transformers" or _is_trainers(setup) or setup.accelerate.at
        else ()
    ):
        asked = setup.fsdp.text(key)
        is_other = (
            matches(asked, lambda text: "SHARD" in text.upper() and text.upper() != "FULL_SHARD")
            is True
        )
        is_met = (
            not _is_trainers(setup)
            and isinstance(setup.fsdp_sharding, Known)
            and setup.fsdp_sharding.at
        )
        if (
            is_other
            and not is_met
            and not (
                setup.launcher and present(setup.launcher.environment["FSDP_SHARDING_STRATEGY"])
            )
        ):
            yield Violation(
                f"{known(asked)} is asked for in a place that FSDP{1 + is_second} does not read. "
                "The job runs with full sharding.",
                fix,
                label(asked, "ignored"),
                autofix=None if _is_trainers(setup) else _mode_in_force(asked, key),
            )


def _mode_in_force(asked: Value[str], key: str) -> Autofix | None:
    if key == "reshard_after_forward":
        edit = move(place(asked), key, "sharding_strategy")
        return autofix(f"rename fsdp_{key} to fsdp_sharding_strategy", edit)
    if known(asked) not in _RESHARDS:
        return None
    edits = put_beside(place(asked), key, "reshard_after_forward", False), remove(place(asked), key)
    return autofix(f"replace fsdp_{key} by fsdp_reshard_after_forward", *edits)


@rule("error", "accelerate", fixes="unsafe")
def fsdp_loading_needs_sync(setup: Setup) -> Iterator[Violation]:
    """`fsdp_cpu_ram_efficient_loading` loads on rank 0 alone, so the states must be synced."""
    loads, syncs = (
        or_default(setup.fsdp.flag("cpu_ram_efficient_loading"), True),
        setup.fsdp.flag("sync_module_states"),
    )
    # As a flag it is text, which the launcher takes as true.
    is_off = matches(setup.fsdp["sync_module_states"], lambda value: value is False) is True
    if setup.accelerate.at and not _is_trainers(setup) and is_off and holds(matches(loads)):
        yield Violation(
            "fsdp_cpu_ram_efficient_loading is on, as it is by default, and "
            "fsdp_sync_module_states is off. accelerate launch raises a ValueError.",
            "set fsdp_sync_module_states to true, or fsdp_cpu_ram_efficient_loading to false.",
            [*label(syncs, "off"), *label(loads, "on")],
            autofix=change(syncs, "fsdp_sync_module_states", True)
            if place(loads)
            else add_beside(syncs, "sync_module_states", "cpu_ram_efficient_loading", False),
        )
