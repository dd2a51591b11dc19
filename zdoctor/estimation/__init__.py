"""Estimates a job's memory without a GPU or the model's weights.

A worker process runs the real model forward and backward on tensors that have no data, and records
each allocation. `engines` replays that trace with the allocations that DDP, FSDP or ZeRO would add,
on a model of torch's caching allocator.
"""
