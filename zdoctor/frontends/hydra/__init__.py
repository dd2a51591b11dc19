"""The Hydra and OmegaConf frontend: config composition, `${...}` and `_target_`."""
