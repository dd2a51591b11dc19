"""Stubs for PyTorch itself, which apply with or without a training framework.

They track modules, DataLoaders, devices, ranks and the training loop while a script is interpreted,
and record what it does as actions for the rules. The other frontends register the models that they
wrap with `loop.LoopStub`.
"""
