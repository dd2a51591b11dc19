"""Hydra and OmegaConf: composing configs, resolving `${...}`, and `_target_`."""
