"""Test-serializes a live Trainer's checkpoint part by part, without writing the checkpoint.

`lightning` and `transformers` each provide `attempts()`, which yields one SaveAttempt per part of
that framework's checkpoint. `unpicklable` searches a part for the values that fail. Tensor data is
never gathered or serialized.
"""
