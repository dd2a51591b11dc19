"""The reference trainer: one config trains a model under DDP, FSDP or DeepSpeed ZeRO.

Start with `loop`, the training loop. `session` and `inference` run in the command's own process and
start the ranks through `launcher`. `worker` is the entry point inside each rank.
"""
