"""What all ranks must do together, and only some do."""

from collections.abc import Iterator

from zdoctor.model.actions import Action
from zdoctor.model.setup import Setup
from zdoctor.rules.base import (
    Answer,
    Fault,
    Spot,
    holds,
    is_sharded,
    on,
    rule,
    spot,
    test,
)

_SAME = {"wait_for_everyone": "barrier", "monitored_barrier": "barrier"}
_HANGS = "so the job hangs there until the process group times out."


def _unmatched(actions: list[Action]) -> Iterator[Action]:
    """Those that some ranks skip, unless those ranks make the same call somewhere else."""
    made = {(_SAME.get(a.name, a.name), a.rank_guard.ranks) for a in actions if a.rank_guard}
    for action in actions:
        if guard := action.rank_guard:
            others = "others" if guard.ranks == "first" else "first"
            if (_SAME.get(action.name, action.name), others) not in made:
                yield action


def _who(action: Action) -> str:
    assert action.rank_guard is not None
    return "Only rank 0 reaches" if action.rank_guard.ranks == "first" else "Rank 0 never reaches"


def _places(action: Action) -> list[Spot]:
    return [
        (action.at, "the call"),
        (action.rank_guard and action.rank_guard.at, "the ranks part here"),
    ]


@rule("error", "torch")
def collective_on_some_ranks(setup: Setup) -> Iterator[Fault]:
    """A collective is reached by some ranks only.

    This covers `torch.distributed`, `all_gather` and `log(sync_dist=True)` in Lightning, Fabric's
    and Accelerate's methods, a metric's `compute`, and a trainer's `fit` or `evaluate`. The rank may
    be tested anywhere on the way there, or by a decorator such as `rank_zero_only`. A call that
    the other ranks match with the same call elsewhere is fine, and one on a subgroup is not judged.
    """
    for action in _unmatched(setup.did("collective")):
        if holds(test(setup.is_distributed)):
            yield Fault(
                f"{_who(action)} {action.name}, which every rank must call. It waits for ranks that never come, {_HANGS}",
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
def save_on_some_ranks(setup: Setup) -> Iterator[Fault]:
    """A checkpoint call that gathers from all ranks, or waits for them, is reached by some only.

    DeepSpeed's, Lightning's and Fabric's checkpoints always need every rank. `save_model`,
    `get_state_dict` and FSDP's `state_dict` do when the parameters are sharded.
    """
    for action in _unmatched(setup.did("joint-save")):
        if holds(test(setup.is_distributed), _needs_all(action, setup)):
            yield Fault(
                f"{_who(action)} {action.name}, in which every rank must take part. It waits for ranks that never come, {_HANGS}",
                "call it on every rank; it sees to it that each file is written once.",
                [*_places(action), *spot(setup.engine, "the engine")],
            )


@rule("error", "torch")
def sharded_forward_on_some_ranks(setup: Setup) -> Iterator[Fault]:
    """A sharded model is run on some ranks only, as for a sample or a validation on rank 0.

    Under FSDP and ZeRO-3, each layer's forward pass gathers its weights from all ranks.
    """
    actions = [a._replace(name="the model") for a in (*setup.did("forward"), *setup.did("method"))]
    for action in _unmatched(actions):
        if not any("summon" in name or "Gathered" in name for name in action.within) and holds(
            test(setup.is_distributed), is_sharded(setup)
        ):
            yield Fault(
                f"{_who(action)} this call of the model, whose weights are gathered from all ranks, {_HANGS}",
                "run the model on every rank, and use the result on rank 0.",
                [*_places(action), *spot(setup.engine, "the engine")],
            )


@rule("error", "torch")
def loop_left_on_some_ranks(setup: Setup) -> Iterator[Fault]:
    """Only some ranks break out of the training loop, as when rank 0 alone decides to stop early."""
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
        if syncs and not is_matched and holds(test(setup.is_distributed)):
            yield Fault(
                f"{_who(action)} this break. The other ranks go on to a step that waits for those who left, and hang or crash there.",
                "decide on one rank, broadcast the decision, and break on all.",
                [(action.at, "the break"), (guard.at, "the ranks part here")],
            )


@rule("warning", "torch")
def step_skipped_on_some_ranks(setup: Setup) -> Iterator[Fault]:
    """A rank skips a step, or stops, because of its own loss, while the others wait for it.

    It is not reported where a collective comes first in the loop, which is how ranks agree to skip.
    """
    for action in (*setup.did("continue"), *setup.did("break")):
        guard = action.guards[-1]
        if "loss" not in guard.marks or guard.depth < len(action.loops):
            continue
        index = setup.actions.index(action)
        before, after = (
            [a for a in part if a.loops == action.loops]
            for part in (setup.actions[:index], setup.actions[index:])
        )
        is_agreed = any(a.kind == "collective" for a in before) or setup.mentions(
            r"all_reduce|\.gather\("
        )
        comes_first = not any(a.kind == "backward" for a in before) and any(
            a.kind == "backward" for a in after
        )
        if action.kind == "break":
            comes_first = any(a.kind == "backward" for a in (*before, *after))
        if comes_first and not is_agreed and holds(test(setup.is_distributed)):
            yield Fault(
                "Each rank decides from its own loss whether to go on to the next backward pass. When only some do, the "
                "ranks fall out of step, and the job hangs or averages the wrong gradients.",
                "all-reduce the decision so that every rank skips, or replace the loss by a zero.",
                [(action.at, "the skip"), (guard.at, "the test")],
            )
