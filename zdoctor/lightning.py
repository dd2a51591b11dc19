"""For a Trainer from `lightning`: `Trainer(callbacks=[Preflight()])`."""

from lightning.pytorch import Callback

from zdoctor.api.preflight import LightningPreflightBase

__all__ = ["Preflight"]


class Preflight(LightningPreflightBase, Callback):
    """Raises `zdoctor.PreflightError` on all ranks before step 1, if the job has a known fault."""
