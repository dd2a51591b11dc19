"""The Lightning frontend: builds a Setup from a Trainer, a Fabric or a LightningCLI config.

`stub`, `fabric` and `cli` are the entry points, which the abstract interpreter calls when a script
uses Lightning. `fit` describes one `trainer.fit(...)`, and each other module reads one aspect of
it, such as the strategy, the gradient clipping or the checkpoints.
"""
