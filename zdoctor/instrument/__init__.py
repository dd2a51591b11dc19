"""Code that runs inside a rank, shared by the trainer, the probe, Preflight and evidence replay."""
