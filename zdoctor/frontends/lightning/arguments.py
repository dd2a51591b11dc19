"""Validates a Trainer's arguments, strategy name and precision against the job's release."""

from __future__ import annotations

from zdoctor.facts import facts, history
from zdoctor.frontends import signatures
from zdoctor.frontends.lightning.names import is_a
from zdoctor.frontends.program import Program
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.objects import Instance
from zdoctor.model.setup import InvalidValue, RemovedKey, Setup, UnknownKey
from zdoctor.model.values import Known, Location, Value

# Set on a Trainer that was built from a config without its script, which may use a subclass.
ASSUMED_CLASS = "<assumed class>"
_REGISTERS_A_STRATEGY = ("*Registry.*", "*REGISTRY.*", "register_strategies")


def check_arguments(trainer: Instance, setup: Setup, workspace: Workspace) -> None:
    """Add the unknown and removed keyword arguments of `trainer` to `setup`."""
    if signature := signatures.find("lightning.Trainer", workspace, trainer.at):
        consumer = signatures.consumer_of("Trainer", [signature])
        for key in consumer.faults(trainer.arguments.keywords, workspace):
            if isinstance(key, UnknownKey) and ASSUMED_CLASS in trainer.slots:
                key = key._replace(fate="doubtful")
            signatures.add_faults([key], setup)


def check_strategy(name: str, at: Location | None, owner: Instance, program: Program) -> None:
    """Record a strategy name that the job's release of the Trainer or Fabric does not know."""
    workspace, half = program.workspace, "fabric" if is_a(owner, "Fabric") else "pytorch"
    table, version = f"lightning {half} strategies", workspace.version_of("lightning", at).version
    # Lightning registers the deprecated "single_tpu" apart from the others.
    valid = ("single_tpu", *(names := history.table(table, version) or ()))
    if not names or name.lower() in ("auto", *valid):
        return
    unknown = UnknownKey(name, at, "", "Lightning", "refused", valid)
    consumer = signatures.Consumer("Lightning", valid, [(table, version)])
    key, faults = consumer.fault(unknown, workspace, name.lower()), workspace.faults
    if isinstance(key, RemovedKey):
        faults.removed_keys.append(key._replace(name=f'The strategy "{name}"'))
    elif key and key.history and key.history.added_in:
        faults.stray_keys.append(key._replace(name=f'the strategy "{name}"'))
    elif key and not program.may_have_used(*_REGISTERS_A_STRATEGY):
        faults.stray_strategies.append(key._replace(fate="doubtful"))


def check_precision(given: Value[str], setup: Setup, workspace: Workspace) -> None:
    """Record a precision that the job's release does not accept."""
    if not isinstance(given, Known):
        return
    version = workspace.version_of("lightning", given.at).version
    valid = history.table("lightning precision", version) or {}
    if not valid or given.value in (*valid, "mixed") or history.is_newer("lightning", version):
        return
    common = [name for name in ("32-true", "16-mixed", "bf16-mixed", "bf16-true") if name in valid]
    *others, last = (f'"{name}"' for name in common or ("32", "16", "bf16"))
    is_later = given.value in facts("lightning")["precisions"]
    setup.invalid_values.append(
        InvalidValue(
            "precision",
            given.at,
            repr(given.value),
            f"a precision such as {', '.join(others)} or {last}",
            f"Lightning {version}" if is_later else "Lightning",
        )
    )
