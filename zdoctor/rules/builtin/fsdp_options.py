"""Rules for the FSDP options of Accelerate and the Trainer, which differ by FSDP version."""

from collections.abc import Iterator

from zdoctor.model.autofix import Autofix, autofix, move, put_beside, remove
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Value, or_default
from zdoctor.rules.autofix.base import add_beside, location_of, set_value
from zdoctor.rules.base import (
    Violation,
    holds,
    known,
    label,
    matches,
    on,
    present,
    rule,
    version_at_least,
)

# The FSDP1 modes that FSDP2 supports too, with the equivalent value of reshard_after_forward.
_RESHARD_AFTER_FORWARD = {"FULL_SHARD": True, "SHARD_GRAD_OP": False}


def _is_configured_by_trainer(setup: Setup) -> bool:
    """Return whether FSDP is configured by the Trainer's `fsdp` and `fsdp_config` arguments."""
    return present(setup.trait("trainers-own-fsdp")) is True


@rule("error", "accelerate", fixes="safe")
def fsdp1_value_under_fsdp2(setup: Setup) -> Iterator[Violation]:
    """An FSDP option has a value that only FSDP1 accepts, but the job uses FSDP2.

    The Trainer's default FSDP version changed to 2 during the Transformers 5 series, so a config
    that sets no version can start to fail after an upgrade.
    """
    if on(setup, "fsdp2") is not True:
        return
    fsdp, has_version = setup.fsdp, present(setup.fsdp["version"]) is True
    for key, is_rejected, fix in (
        (
            "reshard_after_forward",
            lambda text: "SHARD" in text.upper(),
            "set reshard_after_forward to true or false",
        ),
        (
            "state_dict_type",
            lambda text: text.upper().startswith("LOCAL"),
            "use SHARDED_STATE_DICT or FULL_STATE_DICT",
        ),
        ("mode", lambda text: text not in ("full_shard", "shard_grad_op"), "use full_shard"),
    ):
        if matches(value := fsdp.text(key), is_rejected) is True:
            yield Violation(
                f"{known(value)} is valid only for FSDP1, but this job uses FSDP2. The job raises "
                "a ValueError at start-up.",
                f"{fix}, or set the FSDP version to 1.",
                [*label(value, "the value"), *label(fsdp["version"], "the FSDP version")],
                since=None if has_version else "transformers 5.10",
                autofix=set_value(value, key, _RESHARD_AFTER_FORWARD[known(value)], safe=True)
                if known(value) in _RESHARD_AFTER_FORWARD
                else None,
            )


@rule("warning", "accelerate", fixes="unsafe")
def fsdp_sharding_ignored(setup: Setup) -> Iterator[Violation]:
    """The sharding mode is set in a key that this FSDP version ignores, so the job shards fully.

    FSDP1 reads `sharding_strategy`, and FSDP2 reads `reshard_after_forward`. With `version: 1`, the
    Trainer also ignores a mode that is given in its `fsdp` argument.
    """
    if on(setup, "fsdp", "fsdp2") is not True:
        return
    is_fsdp2 = known(setup.engine) == "fsdp2"
    keys: tuple[str, ...]
    if _is_configured_by_trainer(setup):
        # Earlier versions pass the mode on under the name that FSDP1 reads.
        modes = ("mode",) if version_at_least(setup, "transformers 5.4") else ()
        keys, fix = (
            () if is_fsdp2 else (*modes, "reshard_after_forward"),
            "export FSDP_SHARDING_STRATEGY with that mode, or use FSDP version 2.",
        )
    elif is_fsdp2:
        keys, fix = (
            ("sharding_strategy",),
            "use fsdp_reshard_after_forward: false, or a parallelism_config.",
        )
    else:
        keys, fix = ("reshard_after_forward",), "set the mode in fsdp_sharding_strategy."
    for key in (
        keys
        if setup.framework != "transformers"
        or _is_configured_by_trainer(setup)
        or setup.accelerate.at
        else ()
    ):
        asked = setup.fsdp.text(key)
        is_not_full_shard = (
            matches(asked, lambda text: "SHARD" in text.upper() and text.upper() != "FULL_SHARD")
            is True
        )
        is_set_in_right_key = (
            not _is_configured_by_trainer(setup)
            and isinstance(setup.fsdp_sharding, Known)
            and setup.fsdp_sharding.at
        )
        if (
            is_not_full_shard
            and not is_set_in_right_key
            and not (
                setup.launcher and present(setup.launcher.environment["FSDP_SHARDING_STRATEGY"])
            )
        ):
            yield Violation(
                f"The sharding mode {known(asked)} is set in an option that FSDP{1 + is_fsdp2} "
                "ignores. The job runs with full sharding.",
                fix,
                label(asked, "the ignored mode"),
                autofix=None
                if _is_configured_by_trainer(setup)
                else _move_sharding_mode(asked, key),
            )


def _move_sharding_mode(asked: Value[str], key: str) -> Autofix | None:
    """Return an autofix that moves the sharding mode to the key that this FSDP version reads."""
    if key == "reshard_after_forward":
        edit = move(location_of(asked), key, "sharding_strategy")
        return autofix(f"rename fsdp_{key} to fsdp_sharding_strategy", edit)
    if known(asked) not in _RESHARD_AFTER_FORWARD:
        return None
    edits = (
        put_beside(location_of(asked), key, "reshard_after_forward", False),
        remove(location_of(asked), key),
    )
    return autofix(f"replace fsdp_{key} by fsdp_reshard_after_forward", *edits)


@rule("error", "accelerate", fixes="unsafe")
def fsdp_loading_needs_sync(setup: Setup) -> Iterator[Violation]:
    """`fsdp_cpu_ram_efficient_loading` is on, but `fsdp_sync_module_states` is off.

    RAM-efficient loading, which is on by default, loads the weights on rank 0 only. They must then
    be broadcast to the other ranks, so `accelerate launch` rejects this combination.
    """
    loads, syncs = (
        or_default(setup.fsdp.flag("cpu_ram_efficient_loading"), True),
        setup.fsdp.flag("sync_module_states"),
    )
    # On the command line the value is a string, which accelerate launch treats as true.
    is_off = matches(setup.fsdp["sync_module_states"], lambda value: value is False) is True
    if (
        setup.accelerate.at
        and not _is_configured_by_trainer(setup)
        and is_off
        and holds(matches(loads))
    ):
        yield Violation(
            "In the Accelerate config, fsdp_cpu_ram_efficient_loading is on (the default), but "
            "fsdp_sync_module_states is off. accelerate launch raises a ValueError.",
            "set fsdp_sync_module_states to true, or fsdp_cpu_ram_efficient_loading to false.",
            [*label(syncs, "the sync setting"), *label(loads, "the loading setting")],
            autofix=set_value(syncs, "fsdp_sync_module_states", True)
            if location_of(loads)
            else add_beside(syncs, "sync_module_states", "cpu_ram_efficient_loading", False),
        )
