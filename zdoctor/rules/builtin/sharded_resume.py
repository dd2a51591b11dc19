"""A rule on resuming from the sharded FSDP checkpoints that Accelerate writes."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, known_or
from zdoctor.rules.base import (
    Violation,
    absent,
    equals,
    holds,
    label,
    rule,
    version_at_least,
)
from zdoctor.rules.builtin.checkpoints import SETS_STATE_DICT_TYPE

_FSDP2_FIXED_IN = "1.13.0"
_FSDP1_BROKEN_IN = "1.7.0"


@rule("error", "accelerate")
def sharded_resume_drops_optimizer(setup: Setup) -> Iterator[Violation]:
    """Accelerate resumes a sharded FSDP checkpoint without the optimizer's state.

    It reads only the entries that the optimizer already has, and a new optimizer has none. This
    happens under FSDP1 from Accelerate 1.7, and under FSDP2 before 1.13, also in the Transformers
    Trainer. Nothing is raised, and Adam starts again from zero at the scheduled learning rate.
    """
    engine = known_or(setup.engine, None)
    if engine not in ("fsdp", "fsdp2") or setup.framework not in ("transformers", "accelerate"):
        return
    boundary = f"accelerate {_FSDP1_BROKEN_IN if engine == 'fsdp' else _FSDP2_FIXED_IN}"
    if version_at_least(setup, boundary) != (engine == "fsdp"):
        return
    resumes = setup.trait("resumes")
    places = [resumes.at] if isinstance(resumes, Known) else []
    places += [call.at for call in setup.calls("Accelerator.load_state")]
    if places and holds(
        equals(setup.fsdp_state_dict, "sharded"),
        absent(setup.uses(*SETS_STATE_DICT_TYPE)),
    ):
        yield Violation(
            f"The job resumes a sharded {'FSDP1' if engine == 'fsdp' else 'FSDP2'} checkpoint, but "
            "this release of Accelerate does not load the optimizer's state from it. Training "
            "silently goes on with a new optimizer.",
            f"save with FULL_STATE_DICT, or use FSDP2 on Accelerate {_FSDP2_FIXED_IN} or later."
            if engine == "fsdp"
            else f"upgrade to Accelerate {_FSDP2_FIXED_IN} or later.",
            [*label(setup.fsdp_state_dict, "a sharded state dict"), (places[0], "the job resumes")],
            since=boundary if engine == "fsdp" else None,
        )
