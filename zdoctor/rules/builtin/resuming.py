"""Rules for a hand-written loop's code that resumes from checkpoints, or deletes old ones."""

from collections.abc import Iterator

from zdoctor.model.actions import Call
from zdoctor.model.setup import Setup
from zdoctor.model.values import known_or
from zdoctor.rules.base import Violation, absent, holds, matches, on, rule

# Each of these gives a new optimizer its state, or adds the missing keys while loading.
_PREPARES_OPTIMIZER = (
    *("get_optimizer_state_dict", "checkpoint.state_dict.get_state_dict", "_init_optim_state"),
    *("load_sharded_optimizer_state_dict", "optim_state_dict", "planner="),
)
_DELETES = ("shutil.rmtree", "os.remove", "os.unlink")


def _is_adam(name: object) -> bool:
    return "Adam" in str(name)


def _is_just_before(call: Call, later: Call) -> bool:
    """Return whether `call` comes first, under the same conditions and in the same loops."""
    return call.order < later.order and (call.guards, call.loops) == (later.guards, later.loops)


@rule("error", "torch")
def optimizer_state_not_loaded(setup: Setup) -> Iterator[Violation]:
    """`dcp.load` is given the state dict of a new optimizer, so Adam's moments are not restored.

    `torch.distributed.checkpoint.load` fills only the keys that it is given, and an optimizer has
    no state before its first step. The job resumes without an error, and Adam starts again.
    """
    for load in setup.calls("torch.distributed.checkpoint*.load"):
        taken = [
            call
            for call in setup.calls("torch.optim.*.state_dict")
            if _is_adam(call.name) and _is_just_before(call, load) and "parameters" in load.marks
        ]
        # An optimizer may also be passed as it is, and `load` then calls its `state_dict`.
        is_passed = any(
            _is_adam(known_or(each, ""))
            for key, each in load.arguments.values.items()
            if "." in key
        )
        steps = setup.calls("torch.optim.*.step", "GradScaler.step")
        has_stepped = load.loops or any(step.order < load.order for step in steps)
        if (
            (taken or is_passed)
            and steps
            and not has_stepped
            and holds(absent(setup.uses(*_PREPARES_OPTIMIZER)))
        ):
            yield Violation(
                "dcp.load fills only the keys that it is given, and the state dict of an optimizer "
                "that has not stepped has no moments. After a resume, Adam silently starts again.",
                "use get_optimizer_state_dict and set_optimizer_state_dict from "
                "torch.distributed.checkpoint.state_dict, to save as well as to load.",
                [(load.at, "the load"), *((call.at, "the empty state dict") for call in taken)],
            )


@rule("warning", "torch")
def resume_loads_into_wrapper(setup: Setup) -> Iterator[Violation]:
    """The job saves the weights of the model inside DDP, but resumes by loading into the wrapper.

    The wrapper expects keys that start with `module.`. Loading raises, or loads nothing with
    `strict=False`. A load counts as a resume if the optimizer's state is loaded along with it.
    """
    saves = setup.did("save-weights")
    if not saves or setup.calls("DistributedDataParallel.state_dict"):
        return
    for load in setup.calls("DistributedDataParallel.load_state_dict"):
        reads = [call for call in setup.calls("torch.load") if _is_just_before(call, load)]
        others = (call for call in setup.calls("load_state_dict") if call.guards == load.guards)
        if not (reads and any("parameters" in call.marks for call in others)):
            continue
        # Any call in between may add the prefix.
        between = [call for call in setup.calls("*") if reads[-1].order < call.order < load.order]
        if all(call.name.endswith(("load_state_dict", "print", "info")) for call in between) and (
            holds(on(setup, "ddp"))
        ):
            yield Violation(
                'The job saves weights whose keys have no "module." prefix, but resumes by loading '
                "into the DDP wrapper, which expects it. Loading raises, or loads nothing with "
                "strict=False.",
                "load into model.module instead.",
                [(load.at, "loaded here"), (saves[0].details["taken_at"], "saved from here")],
            )


@rule("warning", "torch")
def every_rank_deletes_checkpoint(setup: Setup) -> Iterator[Violation]:
    """Every rank deletes an old checkpoint after saving a new one, so the slower ranks crash.

    It is reported for a deletion that follows a save which all ranks make together, and that has no
    condition of its own, no error handling and no rank in its path.
    """
    saves = [
        a for a in setup.did("joint-save") if a.loops and "save" in a.name and not a.rank_guard
    ]
    for call in setup.calls(*_DELETES) if saves else ():
        handles_errors = {"try", "suppress"} & set(call.within) or (
            call.arguments.values.keys() - {"0", "path"}
        )
        together = [
            save
            for save in saves
            if call.loops[: len(save.loops)] == save.loops
            and all("modulo" in guard.marks and "rank" not in guard.marks for guard in call.guards)
            and call.guards == save.guards
        ]
        if (
            together
            and not handles_errors
            and not call.marks & {"rank", "chance"}
            and holds(matches(setup.is_distributed), absent(setup.uses("tempfile.*")))
        ):
            yield Violation(
                f"Every rank calls {call.name} on the same path. Only one can delete it, and the "
                "others raise a FileNotFoundError, unless each has a disk of its own.",
                "delete it on rank 0 only.",
                [(call.at, "the deletion"), (together[0].at, "every rank saves here")],
            )
