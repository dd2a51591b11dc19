"""What all ranks must do together, and only some do."""

from collections.abc import Iterator

from zdoctor.model.actions import Action, Guard
from zdoctor.model.setup import Setup
from zdoctor.rules.base import (
    Answer,
    Label,
    Violation,
    equals,
    holds,
    is_sharded,
    label,
    matches,
    on,
    present,
    rule,
)

_SAME = {"wait_for_everyone": "barrier", "monitored_barrier": "barrier"}
_CARRY_NO_DATA = (
    "barrier",
    "wait_for_everyone",
    "fit",
    "train",
    "clip_grad_norm_",
    "log(sync_dist=True)",
)
_HANGS = "so the job hangs there until the process group times out."


def _unmatched(actions: list[Action]) -> Iterator[Action]:
    """Those that some ranks skip, unless those ranks make the same call somewhere else."""
    made = {(_SAME.get(a.name, a.name), a.rank_guard.ranks) for a in actions if a.rank_guard}
    for action in actions:
        if guard := action.rank_guard:
            others = "others" if guard.ranks == "first" else "first"
            if (_SAME.get(action.name, action.name), others) not in made:
                yield action


def _by_own_data(action: Action, setup: Setup) -> Guard | None:
    """The test of this rank's own batch or loss that the action is under, if there is one."""
    guard = next((each for each in reversed(action.guards) if "data" in each.marks), None)
    if guard is None or action.rank_guard:
        return None
    # A helper may have reduced a copy, which we would not connect with the value.
    earlier = setup.actions[: setup.actions.index(action)]
    is_agreed = any(
        a.kind == "collective" and a.name not in _CARRY_NO_DATA and guard not in a.guards
        for a in earlier
    )
    return None if is_agreed or setup.mentions("set_trigger|group=") else guard


def _who(action: Action) -> str:
    assert action.rank_guard is not None
    return "Only rank 0 reaches" if action.rank_guard.ranks == "first" else "Rank 0 never reaches"


def _places(action: Action) -> list[Label]:
    return [
        (action.at, "the call"),
        (action.rank_guard and action.rank_guard.at, "the ranks part here"),
    ]


@rule("error", "torch")
def collective_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """A collective is reached by some ranks only.

    This covers `torch.distributed`, `all_gather` and `log(sync_dist=True)` in Lightning, Fabric's
    and Accelerate's methods, a metric's `compute`, and a trainer's `fit` or `evaluate`. The rank
    may be tested anywhere on the way there, or by a decorator such as `rank_zero_only`. A call
    that the other ranks match elsewhere is fine, and one on a subgroup is not judged.
    """
    for action in _unmatched(setup.did("collective")):
        if holds(matches(setup.is_distributed)):
            yield Violation(
                f"{_who(action)} {action.name}, which every rank must call. It waits for ranks "
                f"that never come, {_HANGS}",
                "call it on every rank, and keep only the printing or writing to rank 0.",
                _places(action),
            )


def _needs_all(action: Action, setup: Setup) -> Answer:
    if action.name in ("save_model", "get_state_dict", "save_16bit_model"):
        return is_sharded(setup)
    if action.name in ("save_state", "load_state"):
        return on(setup, "deepspeed", "fsdp", "fsdp2")
    return True


@rule("error", "torch")
def save_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """A checkpoint call that gathers from all ranks, or waits for them, is reached by some only.

    DeepSpeed's, Lightning's and Fabric's checkpoints always need every rank. `save_model`,
    `get_state_dict` and FSDP's `state_dict` do when the parameters are sharded.
    """
    for action in _unmatched(setup.did("joint-save")):
        if holds(matches(setup.is_distributed), _needs_all(action, setup)):
            yield Violation(
                f"{_who(action)} {action.name}, in which every rank must take part. It waits for "
                f"ranks that never come, {_HANGS}",
                "call it on every rank; it sees to it that each file is written once.",
                [*_places(action), *label(setup.engine, "the engine")],
            )


@rule("error", "torch")
def sharded_forward_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """A sharded model is run on some ranks only, as for a sample or a validation on rank 0.

    Under FSDP and ZeRO-3, each layer's forward pass gathers its weights from all ranks.
    """
    actions = [a._replace(name="the model") for a in (*setup.did("forward"), *setup.did("method"))]
    for action in _unmatched(actions):
        if not any("summon" in name or "Gathered" in name for name in action.within) and holds(
            matches(setup.is_distributed), is_sharded(setup)
        ):
            yield Violation(
                f"{_who(action)} this call of the model, whose weights are gathered from all "
                f"ranks, {_HANGS}",
                "run the model on every rank, and use the result on rank 0.",
                [*_places(action), *label(setup.engine, "the engine")],
            )


@rule("error", "torch")
def loop_left_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """Only some ranks break out of the training loop, as when rank 0 alone stops early."""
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
                f"{_who(action)} this break. The other ranks go on to a step that waits for those "
                "who left, and hang or crash there.",
                "decide on one rank, broadcast the decision, and break on all.",
                [(action.at, "the break"), (guard.at, "the ranks part here")],
            )


@rule("warning", "torch")
def step_skipped_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """A rank skips a step, or stops, because of its own loss, while the others wait for it.

    A value that has been through a collective is the same on all ranks, and is not reported.
    """
    for action in (*setup.did("continue"), *setup.did("break")):
        guard, depth = _by_own_data(action, setup), len(action.loops)
        if guard is None or guard.depth < depth:
            continue
        index = setup.actions.index(action)
        passes = [
            n
            for n, a in enumerate(setup.actions)
            if a.kind == "backward" and a.loops[:depth] == action.loops
        ]
        if (
            passes
            and (action.kind == "break" or min(passes) > index)
            and holds(matches(setup.is_distributed))
        ):
            yield Violation(
                "Each rank decides from its own loss whether to go on to the next backward pass. "
                "When only some do, the ranks fall out of step, and the job hangs or averages "
                "the wrong gradients.",
                "all-reduce the decision so that every rank skips, or replace the loss by a zero.",
                [(action.at, "the skip"), (guard.at, "the test")],
            )


@rule("warning", "torch")
def collective_depends_on_data(setup: Setup) -> Iterator[Violation]:
    """A collective or a checkpoint is under a test of this rank's own batch or loss.

    Saving "when the loss improves" is the usual form. It works until the ranks disagree.
    """
    for action in (*setup.did("collective"), *setup.did("joint-save")):
        guard = _by_own_data(action, setup)
        is_matched = guard and any(
            a.name == action.name and a.at != action.at and any(g.at == guard.at for g in a.guards)
            for a in setup.actions
        )
        if (
            guard
            and not is_matched
            and holds(matches(setup.is_distributed), _needs_all(action, setup))
        ):
            yield Violation(
                f"Each rank decides from its own data whether to call {action.name}, in which all "
                "must take part. When they disagree, the job hangs.",
                "reduce the value over the ranks before testing it, or make the call "
                "unconditional.",
                [(action.at, "the call"), (guard.at, "the test")],
            )


@rule("warning", "torch")
def ddp_forward_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """A DDP model with buffers is run on some ranks only, as for a validation on rank 0.

    The wrapper's forward pass broadcasts buffers such as batch norm's statistics.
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
                f"{_who(action)} this call of the DDP wrapper, which broadcasts the model's "
                "buffers to all ranks. The ranks fall out of step, and hang or exchange the "
                "wrong data.",
                "call the bare model there: model.module(x).",
                [*_places(action), *label(buffers, "has buffers")],
            )


@rule("error", "torch")
def cpu_tensor_under_nccl(setup: Setup) -> Iterator[Violation]:
    """A collective is given a tensor on the CPU, and NCCL takes only GPU tensors."""
    groups = [action for action in setup.did("init-group") if action.details["backend"] == "nccl"]
    for action in (
        setup.did("collective") if groups and setup.framework in ("torch", "deepspeed") else ()
    ):
        if (at := action.details.get("cpu_tensor_at")) and not setup.mentions(
            r"set_default_(device|tensor_type)|with torch\.device"
        ):
            yield Violation(
                f"{action.name} is given a tensor that is on the CPU, in an NCCL group. It raises "
                "a RuntimeError.",
                "make the tensor on this rank's GPU.",
                [(action.at, "the call"), (at, "the tensor"), (groups[0].at, "the backend")],
            )


@rule("warning", "torch")
def read_before_written(setup: Setup) -> Iterator[Violation]:
    """All ranks read a file that rank 0 has just written, with no barrier in between."""
    if setup.mentions(r"while .*(exists|is_?file)"):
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
                "One rank writes this file, and the others read it without waiting. They "
                "find it missing, cut short or out of date.",
                "put a barrier between the two.",
                [
                    (action.at, "read here"),
                    (pending[action.details["path"]].at, "written here"),
                ],
            )
