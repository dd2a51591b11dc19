"""The library, on which the command line is a thin layer. Each part loads when it is first used."""

from importlib import import_module

_HOMES = {
    "check": "zdoctor.api.checking",
    "CheckReport": "zdoctor.api.checking",
    "probe": "zdoctor.api.probing",
    "ProbeReport": "zdoctor.api.probing",
    "run_on_ranks": "zdoctor.api.ranks",
    "triage": "zdoctor.api.triaging",
    "TriageReport": "zdoctor.api.triaging",
    "Trainer": "zdoctor.api.training",
    "Callback": "zdoctor.model.callback",
    "Run": "zdoctor.model.callback",
    "TrainReport": "zdoctor.model.training",
    "Evaluation": "zdoctor.model.training",
    "PreflightError": "zdoctor.model.errors",
    "TrainingError": "zdoctor.model.errors",
    "UsageError": "zdoctor.model.errors",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'zdoctor.api' has no attribute {name!r}")
