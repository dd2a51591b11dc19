"""What came of really writing down the parts of a checkpoint."""

from __future__ import annotations

from typing import NamedTuple

# The holder of a hyperparameter that is an nn.Module.
HYPERPARAMETERS = "save_hyperparameters()"


class UnpicklableValue(NamedTuple):
    """As in "`path` is `what`, which `problem`"."""

    path: str
    what: str
    problem: str
    value: object
    fix: str | None = None


class SaveAttempt(NamedTuple):
    # What gives this part, such as "Averager.state_dict()", and the object that has that method.
    holder: str
    owner: object
    # False for a part that a checkpoint of the weights alone leaves out.
    is_always_saved: bool
    culprits: list[UnpicklableValue]
    # What it would take to try this part, if it could not be tried.
    needs: str | None = None
