"""Find what will break a distributed PyTorch job before it takes the GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zdoctor.api.checking import CheckReport, check
    from zdoctor.api.probing import ProbeReport, probe
    from zdoctor.api.ranks import run_on_ranks
    from zdoctor.api.training import Trainer
    from zdoctor.api.triaging import TriageReport, triage
    from zdoctor.model.callback import Callback, Run
    from zdoctor.model.errors import PreflightError, TrainingError, UsageError
    from zdoctor.model.training import Evaluation, TrainReport

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "CheckReport",
    "Evaluation",
    "PreflightError",
    "ProbeReport",
    "Run",
    "TrainReport",
    "Trainer",
    "TrainingError",
    "TriageReport",
    "UsageError",
    "check",
    "probe",
    "run_on_ranks",
    "triage",
]


def __getattr__(name: str) -> object:
    # Every pytest run and every rank imports this package, and most never call these.
    if name in __all__:
        return getattr(import_module("zdoctor.api"), name)
    raise AttributeError(f"module 'zdoctor' has no attribute {name!r}")
