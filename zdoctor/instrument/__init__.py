"""Code that runs inside a rank, shared by the trainer, the probe, Preflight and evidence replay.

- `world`: joins the process group, and exchanges small values between ranks.
- `cpu_patches`: lets Lightning, Accelerate, FSDP and DeepSpeed shard on CPU ranks.
- `randomness`: seeds, saves and restores the global random number generators.
- `write_guard`: blocks file writes and network access by the user's callbacks during a probe.
- `call_on_rank`: the task that runs a user's function on each rank.
- `pickle_check`: test-serializes the checkpoint of a live Trainer.
- `recorders`: observes the weights, batches and callback state of a running job.

These modules import torch, so code that must work without it imports them lazily. From the rest of
zdoctor they may import only `model` and `launch`, which an import contract enforces.
"""
