"""Find what will break a distributed PyTorch job before it takes the GPUs."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from zdoctor._moved import MovedModuleFinder

if TYPE_CHECKING:
    from zdoctor.api.check import CheckReport, check
    from zdoctor.api.estimate import EstimateReport, estimate
    from zdoctor.api.probe import ProbeReport, probe
    from zdoctor.api.ranks import run_on_ranks
    from zdoctor.api.rehearse import RehearsalReport, rehearse
    from zdoctor.api.train import Trainer
    from zdoctor.api.triage import TriageReport, triage
    from zdoctor.model.callback import Callback, Run
    from zdoctor.model.errors import PreflightError, TrainingError, UsageError
    from zdoctor.model.training import Evaluation, TrainReport

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "CheckReport",
    "EstimateReport",
    "Evaluation",
    "PreflightError",
    "ProbeReport",
    "RehearsalReport",
    "Run",
    "TrainReport",
    "Trainer",
    "TrainingError",
    "TriageReport",
    "UsageError",
    "check",
    "estimate",
    "probe",
    "rehearse",
    "run_on_ranks",
    "triage",
]
_MODULES = {
    "check": "zdoctor.api.check",
    "CheckReport": "zdoctor.api.check",
    "rehearse": "zdoctor.api.rehearse",
    "RehearsalReport": "zdoctor.api.rehearse",
    "estimate": "zdoctor.api.estimate",
    "EstimateReport": "zdoctor.api.estimate",
    "probe": "zdoctor.api.probe",
    "ProbeReport": "zdoctor.api.probe",
    "run_on_ranks": "zdoctor.api.ranks",
    "triage": "zdoctor.api.triage",
    "TriageReport": "zdoctor.api.triage",
    "Trainer": "zdoctor.api.train",
    "Callback": "zdoctor.model.callback",
    "Run": "zdoctor.model.callback",
    "TrainReport": "zdoctor.model.training",
    "Evaluation": "zdoctor.model.training",
    "PreflightError": "zdoctor.model.errors",
    "TrainingError": "zdoctor.model.errors",
    "UsageError": "zdoctor.model.errors",
}

sys.meta_path.append(MovedModuleFinder())


def __getattr__(name: str) -> object:
    # Every pytest run and every rank imports this package, and most never call these.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'zdoctor' has no attribute {name!r}")
