"""The outcome of serializing each part of a checkpoint as a test."""

from typing import NamedTuple

# The holder of a hyperparameter that is an nn.Module.
HYPERPARAMETERS = "save_hyperparameters()"


class UnpicklableValue(NamedTuple):
    """A value that cannot be saved. It is reported as "`path` is `what`, which `problem`"."""

    path: str
    what: str
    problem: str
    value: object
    fix: str | None = None


class SaveAttempt(NamedTuple):
    """The attempt to serialize one part of a checkpoint."""

    # The call that returns this part, such as "Averager.state_dict()", and its object.
    holder: str
    owner: object
    # False for a part that a weights-only checkpoint leaves out.
    is_always_saved: bool
    unsavable: list[UnpicklableValue]
    # What is missing, if this part could not be tested.
    needs: str | None = None
