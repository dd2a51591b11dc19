"""Rules for operations that every rank must take part in, but only some ranks reach."""

from collections.abc import Iterator

from zdoctor.model.actions import Action, Guard
from zdoctor.model.setup import Setup
from zdoctor.rules.base import (
    Answer,
    Label,
    Violation,
    absent,
    equals,
    holds,
    is_sharded,
    label,
    matches,
    on,
    present,
    rule,
)

_ALIASES = {"wait_for_everyone": "barrier", "monitored_barrier": "barrier"}
# Collectives that return no shared value for a later condition to test.
_CARRY_NO_DATA = (
    "barrier",
    "wait_for_everyone",
    "fit",
    "train",
    "clip_grad_norm_",
    "log(sync_dist=True)",
)
_HANGS = "so the job hangs until the process group times out."


def _unmatched(actions: list[Action]) -> Iterator[Action]:
    """Yield the actions that some ranks skip, unless those ranks make the same call elsewhere."""
    guarded_calls = {
        (_ALIASES.get(a.name, a.name), a.rank_guard.ranks) for a in actions if a.rank_guard
    }
    for action in actions:
        if guard := action.rank_guard:
            others = "others" if guard.ranks == "first" else "first"
            if (_ALIASES.get(action.name, action.name), others) not in guarded_calls:
                yield action


def _data_dependent_guard(action: Action, setup: Setup) -> Guard | None:
    """Return the enclosing condition that depends on this rank's own batch or loss, if any."""
    guard = next((each for each in reversed(action.guards) if "data" in each.marks), None)
    if guard is None or action.rank_guard:
        return None
    # A helper function may have all-reduced a copy of the value, which the interpreter does not
    # track. So any earlier collective that carries data counts as having reduced it.
    earlier = setup.actions[: setup.actions.index(action)]
    may_be_reduced = any(
        a.kind == "collective" and a.name not in _CARRY_NO_DATA and guard not in a.guards
        for a in earlier
    )
    on_subgroups = setup.calls("all_reduce", "all_gather*", "broadcast*")
    may_be_reduced |= any(absent(call.arguments["group"]) is False for call in on_subgroups)
    return None if may_be_reduced or setup.calls("set_trigger") else guard


def _which_ranks_reach(action: Action) -> str:
    """Return the start of a sentence that says which ranks reach the action."""
    assert action.rank_guard is not None
    return "Only rank 0 reaches" if action.rank_guard.ranks == "first" else "Rank 0 never reaches"


def _guarded_call_labels(action: Action) -> list[Label]:
    """Return labels for a call and for the rank condition that guards it."""
    return [
        (action.at, "the call"),
        (action.rank_guard and action.rank_guard.at, "the condition on the rank"),
    ]


@rule("error", "torch")
def collective_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """Only some ranks reach a collective, so the job hangs.

    This covers `torch.distributed`, Lightning's `all_gather` and `log(sync_dist=True)`, the
    collective methods of Fabric and Accelerate, a metric's `compute`, and a trainer's `fit` or
    `evaluate`. The condition on the rank may be anywhere in the call stack, or in a decorator such
    as `rank_zero_only`. A call is not reported if the other ranks make the same call elsewhere.
    Calls on a subgroup are not checked.
    """
    for action in _unmatched(setup.did("collective")):
        if holds(matches(setup.is_distributed)):
            yield Violation(
                f"{_which_ranks_reach(action)} {action.name}, which every rank must call. The "
                f"call waits for the missing ranks, {_HANGS}",
                "call it on every rank, and restrict only the printing or writing to rank 0.",
                _guarded_call_labels(action),
            )


def _needs_all_ranks(action: Action, setup: Setup) -> Answer:
    """Return whether every rank must make this call under the job's engine."""
    if action.name in ("save_model", "get_state_dict", "save_16bit_model"):
        return is_sharded(setup)
    if action.name in ("save_state", "load_state"):
        return on(setup, "deepspeed", "fsdp", "fsdp2")
    return True


@rule("error", "torch")
def save_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """Only some ranks reach a checkpoint call that needs all ranks, so the job hangs.

    The checkpoint methods of DeepSpeed, Lightning and Fabric always need every rank, because they
    gather from the other ranks or wait for them. `save_model`, `get_state_dict` and FSDP's
    `state_dict` need every rank when the parameters are sharded.
    """
    for action in _unmatched(setup.did("joint-save")):
        if holds(matches(setup.is_distributed), _needs_all_ranks(action, setup)):
            yield Violation(
                f"{_which_ranks_reach(action)} {action.name}, which every rank must call. The "
                f"call waits for the missing ranks, {_HANGS}",
                "call it on every rank; it already ensures that each file is written only once.",
                [*_guarded_call_labels(action), *label(setup.engine, "the engine")],
            )


@rule("error", "torch")
def sharded_forward_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """Only some ranks run a sharded model, for example to generate samples or validate on rank 0.

    Under FSDP and ZeRO-3, each layer's forward pass gathers its parameters from all ranks, so the
    job hangs.
    """
    actions = [a._replace(name="the model") for a in (*setup.did("forward"), *setup.did("method"))]
    for action in _unmatched(actions):
        if not any("summon" in name or "Gathered" in name for name in action.within) and holds(
            matches(setup.is_distributed), is_sharded(setup)
        ):
            yield Violation(
                f"{_which_ranks_reach(action)} this call of the sharded model. The call gathers "
                f"parameters from all ranks, {_HANGS}",
                "run the model on every rank, and use the result on rank 0.",
                [*_guarded_call_labels(action), *label(setup.engine, "the engine")],
            )


@rule("error", "torch")
def loop_left_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """Only some ranks break out of the training loop, for example when only rank 0 stops early.

    The remaining ranks wait in the next backward pass for the ranks that left, and hang or crash.
    """
    for action in setup.did("break"):
        guard, depth = action.rank_guard, len(action.loops)
        if guard is None or guard.depth < depth:
            continue
        syncs = [
            a for a in setup.did("backward") if a.loops[:depth] == action.loops and not a.rank_guard
        ]
        is_matched = any(
            a.loops == action.loops and a.rank_guard != guard
            for a in setup.did("break")
            if a.rank_guard and a.rank_guard.ranks != guard.ranks
        )
        if syncs and not is_matched and holds(matches(setup.is_distributed)):
            yield Violation(
                f"{_which_ranks_reach(action)} this break. The ranks that stay in the loop wait "
                "at the next step for the ranks that left, and hang or crash there.",
                "decide on one rank, broadcast the decision, and break on every rank.",
                [(action.at, "the break"), (guard.at, "the condition on the rank")],
            )


@rule("warning", "torch")
def step_skipped_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """A rank skips a step or stops based on its own loss, while the other ranks wait for it.

    Skipping a batch whose loss is NaN is a typical case. A value that has been through a collective
    is the same on all ranks, so a condition on such a value is not reported.
    """
    for action in (*setup.did("continue"), *setup.did("break")):
        guard, depth = _data_dependent_guard(action, setup), len(action.loops)
        if guard is None or guard.depth < depth:
            continue
        index = setup.actions.index(action)
        backward_indices = [
            n
            for n, a in enumerate(setup.actions)
            if a.kind == "backward" and a.loops[:depth] == action.loops
        ]
        if (
            backward_indices
            and (action.kind == "break" or min(backward_indices) > index)
            and holds(matches(setup.is_distributed))
        ):
            yield Violation(
                "Each rank decides from its own loss whether to run the next backward pass. If "
                "only some ranks do, they get out of sync, and the job hangs or averages "
                "gradients from different steps.",
                "all-reduce the decision so that all ranks skip together, or replace the loss "
                "with zero.",
                [(action.at, "the step is skipped here"), (guard.at, "the condition")],
            )


@rule("warning", "torch")
def collective_depends_on_data(setup: Setup) -> Iterator[Violation]:
    """A collective or checkpoint call is conditional on this rank's own batch or loss.

    Saving a checkpoint when the loss improves is the usual case. It works until the ranks disagree,
    and then the job hangs.
    """
    for action in (*setup.did("collective"), *setup.did("joint-save")):
        guard = _data_dependent_guard(action, setup)
        is_matched = guard and any(
            a.name == action.name and a.at != action.at and any(g.at == guard.at for g in a.guards)
            for a in setup.actions
        )
        if (
            guard
            and not is_matched
            and holds(matches(setup.is_distributed), _needs_all_ranks(action, setup))
        ):
            yield Violation(
                f"Each rank decides from its own data whether to call {action.name}, which every "
                "rank must call. When the ranks disagree, the job hangs.",
                "all-reduce the value before testing it, or make the call unconditional.",
                [(action.at, "the call"), (guard.at, "the condition")],
            )


@rule("warning", "torch")
def ddp_forward_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """Only some ranks run a DDP model that has buffers, for example to validate on rank 0.

    The DDP wrapper's forward pass broadcasts the model's buffers, such as batch norm statistics, so
    every rank must take part.
    """
    buffers, syncs = setup.trait("has-buffers"), setup.arguments.flag("broadcast_buffers")
    calls = [a for a in setup.did("forward") if not a.details["bypasses"]]
    for action in (
        _unmatched(calls)
        if present(buffers) is True and setup.framework in ("torch", "accelerate", "fabric")
        else ()
    ):
        if equals(syncs, False) is False and holds(on(setup, "ddp"), matches(setup.is_distributed)):
            yield Violation(
                f"{_which_ranks_reach(action)} this call of the DDP wrapper, which broadcasts the "
                "model's buffers to all ranks. The ranks get out of sync, and hang or exchange "
                "the wrong data.",
                "call the unwrapped model here: model.module(x).",
                [*_guarded_call_labels(action), *label(buffers, "the model's buffers")],
            )


@rule("error", "torch")
def cpu_tensor_under_nccl(setup: Setup) -> Iterator[Violation]:
    """A collective is given a CPU tensor, but the NCCL backend supports only GPU tensors."""
    groups = [action for action in setup.did("init-group") if action.details["backend"] == "nccl"]
    for action in (
        setup.did("collective") if groups and setup.framework in ("torch", "deepspeed") else ()
    ):
        if (at := action.details.get("cpu_tensor_at")) and holds(
            absent(setup.uses("set_default_device", "set_default_tensor_type"))
        ):
            yield Violation(
                f"{action.name} is given a CPU tensor, but the process group uses NCCL, which "
                "supports only GPU tensors. The call raises a RuntimeError.",
                "create the tensor on this rank's GPU.",
                [(action.at, "the call"), (at, "the tensor"), (groups[0].at, "the NCCL backend")],
            )


@rule("warning", "torch")
def read_before_written(setup: Setup) -> Iterator[Violation]:
    """All ranks read a file that rank 0 writes, with no barrier between the write and the read."""
    # The other ranks may poll for the file.
    if any("while" in call.within for call in setup.calls("exists", "isfile", "is_file")):
        return
    pending: dict[str, Action] = {}
    for action in setup.actions:
        if action.kind in ("collective", "joint-save", "backward") or any(
            name.endswith("_first") for name in action.within
        ):
            pending.clear()
        elif action.kind == "call" and action.name == "write" and action.rank_guard:
            pending[action.details["path"]] = action
        elif (
            action.name == "torch.load"
            and not action.rank_guard
            and action.details["path"] in pending
        ) and holds(matches(setup.is_distributed)):
            yield Violation(
                "One rank writes this file, and the other ranks read it without waiting. They may "
                "find it missing, truncated or out of date.",
                "add a barrier between the write and the read.",
                [
                    (action.at, "read here"),
                    (pending[action.details["path"]].at, "written here"),
                ],
            )
