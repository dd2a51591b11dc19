"""Rules for ranks that stop at different times, and leave the others waiting."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.rules.base import Violation, holds, is_sharded, label, matches, rule


@rule("error", "lightning")
def stop_flag_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """A Trainer's stop flag is set on some ranks only, so the others hang in the next step.

    Neither Lightning's `trainer.should_stop` nor the Transformers Trainer's
    `control.should_training_stop` is shared between ranks. It is not reported if the job also sets
    the flag on every rank, as it does after a broadcast.
    """
    flags = setup.did("call", "set-stop-flag")
    sides = {action.rank_guard.ranks if action.rank_guard else "all" for action in flags}
    if len(sides) == 1 and (guard := flags[0].rank_guard) and holds(matches(setup.is_distributed)):
        name = flags[0].details["flag"]
        yield Violation(
            f"{name} is set on {'rank 0 only' if guard.ranks == 'first' else 'some ranks only'}, "
            "and the Trainer does not share it. The other ranks go on to the next step, and hang "
            "there until the process group times out.",
            f"broadcast the decision, and set {name} on every rank.",
            [(flags[0].at, "the flag"), (guard.at, "the condition on the rank")],
        )


@rule("warning", "torch")
def decoding_ends_on_some_ranks(setup: Setup) -> Iterator[Violation]:
    """Each rank leaves a loop that runs a sharded model when its own outputs are complete.

    Under FSDP and ZeRO-3 every forward pass gathers parameters from all ranks, so they must all run
    the same number of passes. A hand-written decoding loop that ends at the end-of-text token is
    the usual case. It is reported if the inputs differ by rank and the loop has no collective.
    """
    for action in setup.did("break"):
        depth = len(action.loops)
        guard = next((g for g in action.guards if "data" in g.marks and g.depth == depth), None)
        inside = [each for each in setup.actions if each.loops[:depth] == action.loops]
        passes = [each for each in inside if each.kind == "forward"]
        if (
            guard
            and passes
            and not guard.marks.isdisjoint({"rank", "batch"})
            and not any(each.kind in ("collective", "backward") for each in inside)
            and not any("summon" in name or "Gathered" in name for name in action.within)
            and holds(matches(setup.is_distributed), is_sharded(setup))
        ):
            yield Violation(
                "Each rank leaves this loop when its own outputs say so, but every call of the "
                "sharded model gathers parameters from all ranks. When one rank finishes first, "
                "the job hangs.",
                "all-reduce the decision, so that every rank runs until the last one has finished.",
                [
                    (action.at, "the break"),
                    (guard.at, "the condition"),
                    (passes[0].at, "the model runs here"),
                    *label(setup.engine, "the engine"),
                ],
            )
